"""What `load` takes, from the text that a command line gives."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

from divid.data.values import choose
from divid.inference.model import VideoModel, load
from divid.model.config import SETTING_NAMES, DividConfig
from divid.storage.files import StrPath

MODEL_SETTINGS: dict[str, Any] = {
    item.name: item.type
    for item in fields(DividConfig)
    if item.name in SETTING_NAMES and not item.name.endswith("_config")
}
_OPTIONS = ["device", "dtype", "device_map", "offload_folder", "attn_implementation"]


def load_with(model: StrPath | None, settings: Mapping[str, Any], **options: Any) -> VideoModel:
    """`load`, with `settings` that may be text. They may also hold its `options`, such as dtype."""
    typed = {name: typed_setting(name, value) for name, value in settings.items()}
    for name, value in options.items():
        if value is not None and typed.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, as {value!r} and as {typed[name]!r}; leave one out")
    return load(model, **typed)


def typed_setting(name: str, value: Any) -> Any:
    """The text "false" would count as true."""
    from pydantic import TypeAdapter  # A command with no --set starts faster without it.

    if choose(name, [*_OPTIONS, *MODEL_SETTINGS], "model setting") in _OPTIONS:
        return value
    kind = MODEL_SETTINGS[name]
    if isinstance(value, str) and value.lower() in ("none", "null") and type(None) in get_args(kind):
        return None
    try:
        is_json = isinstance(value, str) and value.startswith(("[", "{"))
        return TypeAdapter(kind).validate_python(json.loads(value) if is_json else value)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; it must be of the type {getattr(kind, '__name__', kind)}") from None
