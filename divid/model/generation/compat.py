"""What differs between the releases of transformers that Divid supports."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

_CACHE_NAMES = ("cache", "past_key_values")

CACHE_NAME = next(field.name for field in dataclasses.fields(CausalLMOutputWithPast) if field.name in _CACHE_NAMES)
"""The name under which `generate` passes the cache. 5.27 changed it, and the wrong one gives wrong text silently."""


def pop_cache(arguments: MutableMapping[str, Any]) -> Any:
    """Take the cache out of keyword arguments, under either name."""
    given = [cache for name in _CACHE_NAMES if (cache := arguments.pop(name, None)) is not None]
    if len(given) > 1:
        raise ValueError("pass the cache as `cache` or as `past_key_values`, not as both")
    return given[0] if given else None
