"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whole. They differ in their towers and in how they tell time."""

import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from divid.data.prompts import Prompts
from divid.model.backbones.parts import Parts, Vlm
from divid.model.backbones.qwen_geometry import QwenGeometry
from divid.model.backbones.qwen_tower import QwenTower
from divid.model.tower import TowerKind
from divid.storage.files import StrPath

_KEYFRAME_GRID = 16  # At most 256 tokens a keyframe: 448 pixels squared, or 512 for Qwen3-VL.
_START, _END = "<|vision_start|>", "<|vision_end|>"
_CLIP_MEAN = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

_TIME_IN_POSITIONS = {"video_intro": _START, "frame_template": "{frame}", "video_suffix": _END}
_TIME_IN_TEXT = {"frame_template": f"{{timestamp}}{_START}{{frame}}{_END}", "video_suffix": ""}

_QWEN3_VL = Prompts(
    timestamp="<{time:.1f} seconds>",
    grounding=(
        "Give you a textual query: {query}\nWhen does the described content occur in the video?\n"
        "Please return the timestamp in seconds."
    ),
)
_QWEN2_5_VL = Prompts(
    grounding=(
        "Give the query: '{query}', when does the described content occur in the video?\nUse seconds for time format."
    )
)
# Models that were tuned to ground. Nothing in their configs says so, so they are known by their names.
_TUNED = {
    "time-r1": {
        "grounding": (
            'To accurately pinpoint the event "{query}" in the video, determine the precise time period of the event.'
            "\n\nOutput your thought process within the <think> </think> tags, including analysis with either specific "
            "time ranges (xx.xx to xx.xx) in <timestep> </timestep> tags.\n\nThen, provide the start and end times (in "
            'seconds, precise to two decimal places) in the format "start time to end time" within the <answer> '
            '</answer> tags. For example: "12.54 to 17.83".'
        ),
        "span": "{start:.2f} to {end:.2f}",
        "grounding_answer": "<answer>{spans}</answer>",
    },
    "timelens": {
        "grounding": (
            "Please find the visual event described by the sentence '{query}', determining its starting and ending "
            "times. The format should be: 'The event happens in <start time> - <end time> seconds'."
        ),
        "span": "{start:.1f} - {end:.1f} seconds",
        "grounding_answer": "The event happens in {spans}.",
    },
}


def _take_qwen2_vl(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    """Its positions give only the frames' order. To learn to write seconds, it must read them."""
    _take(parts, transformers.Qwen2VLForConditionalGeneration, name, dtype)
    parts.config |= _CLIP_MEAN
    parts.processor |= _TIME_IN_TEXT if parts.given.get("writes_timestamps") else _TIME_IN_POSITIONS


def _take_qwen2_5_vl(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    _take(parts, transformers.Qwen2_5_VLForConditionalGeneration, name, dtype)
    parts.config |= _CLIP_MEAN | {"writes_timestamps": True}
    parts.processor |= _TIME_IN_POSITIONS | {"prompts": _own_wording(name, _QWEN2_5_VL)}
    if "timelens" in _short(name):
        warnings.warn(
            f"{name}: its own processor writes a timestamp before each frame, which Divid does not reproduce; "
            "it gets Qwen2.5-VL's positions in time, so prefer the TimeLens that is built on Qwen3-VL",
            stacklevel=3,
        )


def _take_qwen3_vl(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    _take(parts, transformers.Qwen3VLForConditionalGeneration, name, dtype)
    parts.config["writes_timestamps"] = True
    parts.processor |= _TIME_IN_TEXT | {"prompts": _own_wording(name, _QWEN3_VL)}


def _take(parts: Parts, model_class: Any, name: StrPath, dtype: torch.dtype | str) -> None:
    renames = {
        "model.visual.merger.": "connector.merger.",
        "model.visual.deepstack_merger_list.": "connector.deepstack.",
        "model.visual.": "tower.vision.",
        "model.language_model.": "model.",
        "lm_head.": "lm_head.",
    }
    source = parts.take(model_class, name, renames, dtype=dtype).config
    text, interleaved = plain_language_model(source), source.model_type == "qwen3_vl"
    usual = [24, 20, 20] if interleaved else [16, 24, 24]
    text.mrope_section = list(source.text_config.rope_parameters.get("mrope_section", usual))
    text.mrope_interleaved = interleaved
    grid = parts.given.get("keyframe_grid", _KEYFRAME_GRID)
    parts.config |= {"text_config": text, "vision_config": source.vision_config, "num_frames": 64}
    parts.config |= {"frame_token_id": source.video_token_id, "pixel_shuffle": source.vision_config.spatial_merge_size}
    parts.config |= {"keyframe_grid": grid, "temporal_grid": -(-grid // 2) if isinstance(grid, int) else 1}
    parts.take_chat_template(name)


def plain_language_model(source: Any) -> Any:
    """The config of the Qwen2 or Qwen3 inside. Where the three axes agree, as in text, the RoPE is theirs."""
    plain = transformers.Qwen3Config if source.model_type == "qwen3_vl" else transformers.Qwen2Config
    known = {item.name for item in fields(plain)} - {"architectures"}
    text = {key: value for key, value in source.text_config.to_dict().items() if key in known}
    rope = {key: value for key, value in text["rope_parameters"].items() if not key.startswith(("mrope_", "type"))}
    return plain(**text | {"rope_parameters": rope, "tie_word_embeddings": source.tie_word_embeddings})


def _own_wording(name: StrPath, family: Prompts) -> Prompts:
    return next((replace(family, **own) for tuned, own in _TUNED.items() if tuned in _short(name)), family)


def _short(name: StrPath) -> str:
    """A hub id's or a folder's last part. In the hub's cache, that is the one above `snapshots`."""
    path = Path(name).absolute()
    return (path.parents[1] if path.parent.name == "snapshots" else path).name.lower().replace("_", "-")


VLMS = {
    "qwen2_vl": Vlm("Qwen2-VL", _take_qwen2_vl),
    "qwen2_5_vl": Vlm("Qwen2.5-VL", _take_qwen2_5_vl),
    "qwen3_vl": Vlm("Qwen3-VL", _take_qwen3_vl),
}
_ANY_ASPECT: dict[str, Any] = {"geometry": QwenGeometry, "tower": QwenTower}
TOWERS = {
    "qwen2_vl_vision": TowerKind("qwen2_vl", "Qwen2VisionTransformerPretrainedModel", **_ANY_ASPECT),
    "qwen2_5_vl_vision": TowerKind("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", **_ANY_ASPECT),
    "qwen3_vl_vision": TowerKind("qwen3_vl", "Qwen3VLVisionModel", **_ANY_ASPECT),
}
