"""VLMs as earlier releases converted them, for the videos, adapters and training runs that were stored with one.

Conversion 1 had projected keyframes and no savings. Conversion 2 had contextual keyframes, each alone, and a lazy
tower. Both had prompts of their own for some families, no trained weights, and SmolVLM2-256M as the default.
"""

from collections.abc import Iterator
from typing import Any

import torch

from divid.data.prompts import Prompts
from divid.hub.checkpoints import model_type
from divid.model.conversion import Converted, assemble, fitted, take_vlm
from divid.model.registry import VLMS
from divid.storage.files import StrPath

CONVERSION = 3
EARLIER_DEFAULT, EARLIER_DEFAULT_WIDTH = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 576

_EARLIER_PROMPTS: dict[str, dict[str, Any]] = {
    "smolvlm": {
        "video_intro": "",
        "video_suffix": "\n\n",
        "prompts": Prompts(timestamp="Frame from {time:.1f} second:"),
    },
    "llava_onevision": {"frame_template": "{timestamp}{frame}", "video_mark": "", "chat_template": None},
}
NO_SAVINGS = {"contextual_keyframes": False, "shortlist": 0, "int8_tower": False, "change_threshold": 0.0}


def from_vlm_as(conversion: int, name: StrPath, dtype: torch.dtype | str, given: dict[str, Any]) -> Converted:
    """`from_vlm` as it was at `conversion` 1 or 2."""
    given = NO_SAVINGS | given if conversion == 1 else given
    parts = take_vlm(name, dtype, given)
    parts.config = {"num_frames": 32} | _earlier_settings(given) | parts.config
    parts.processor |= _EARLIER_PROMPTS.get(model_type(name), {})
    if parts.processor.get("video_intro"):  # Qwen-VL's came once, before all videos.
        parts.processor["video_prefix"] = parts.processor.pop("video_intro")
    return assemble(parts, name, given)


def earlier_conversions(name: StrPath, dtype: torch.dtype, given: dict[str, Any]) -> Iterator[Converted]:
    """What loading `name` with these settings may have given in an earlier release, the latest first."""
    if model_type(name) in VLMS:
        yield from (from_vlm_as(conversion, name, dtype, given) for conversion in (2, 1))


def _earlier_settings(given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"num_keyframes": 8, "spatial_gate": 0.1, "int8_tower": True, "change_threshold": 12.0}
    if given.get("framework", "divid") == "divid":
        settings |= {"selection": "debiased", "contextual_keyframes": True, "shortlist": 4}
        settings |= {"spatial_gate": 0.5} if given.get("contextual_keyframes", True) else {}
    return fitted(settings, given)
