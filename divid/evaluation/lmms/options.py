"""A task's `generation_kwargs` as options of `generate`."""

import warnings
from collections.abc import Mapping
from typing import Any

_ALWAYS = ("max_new_tokens", "min_new_tokens", "num_beams", "repetition_penalty", "no_repeat_ngram_size")
_SAMPLING = ("temperature", "top_p", "top_k")
_MAX_NEW_TOKENS = 1024


def generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, unless the task gives a temperature over 0 or asks to sample."""
    if unused := sorted(set(given) - {*_ALWAYS, *_SAMPLING, "do_sample", "until"}):
        warnings.warn(f"Divid does not use these generation_kwargs: {', '.join(unused)}", stacklevel=1)
    temperature = given.get("temperature")
    sampling = bool(given.get("do_sample", temperature)) and temperature != 0
    options = {name: given[name] for name in _ALWAYS + _SAMPLING * sampling if given.get(name) is not None}
    return {"max_new_tokens": _MAX_NEW_TOKENS, "do_sample": sampling, **options}


def cut(text: str, until: str | list[str] | None) -> str:
    """Up to the first stop. lmms-eval gives tasks that name none a blank line, which its Qwen models ignore too."""
    for stop in [until] if isinstance(until, str) else until or ():
        text = text if stop in ("", "\n\n") else text.partition(stop)[0]
    return text
