"""A language model and a vision tower from separate checkpoints."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from divid.model.backbones import TOWERS
from divid.model.backbones.language import check_language_model
from divid.model.backbones.parts import HALF_MEAN, Parts
from divid.model.backbones.qwen_vl import plain_language_model
from divid.model.config import DividConfig
from divid.storage.files import StrPath


def take_llm(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    check_language_model(AutoConfig.from_pretrained(name))
    parts.config["text_config"] = parts.take(AutoModelForCausalLM, name, {"": ""}, dtype=dtype).config


def take_qwen2_vl(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    """On a single line of positions, Qwen2-VL's three-part RoPE is Qwen2's."""
    renames = {"model.language_model.": "model.", "lm_head.": "lm_head."}
    source = parts.take(transformers.Qwen2VLForConditionalGeneration, name, renames, dtype=dtype).config
    parts.config["text_config"] = plain_language_model(source)


def take_tower(parts: Parts, name: StrPath, kind: str, dtype: torch.dtype) -> None:
    whole = AutoConfig.from_pretrained(name)
    options = {"config": getattr(whole, "vision_config", whole), "key_mapping": {r"^vision_model\.": ""}}
    tower = parts.take(TOWERS[kind].encoder, name, {"": "tower.vision."}, dtype=dtype, **options).config
    # CLIP's last norm is for its class token alone.
    parts.config |= {"vision_config": tower, "tower_final_norm": kind != "clip_vision_model"}
    parts.config["keyframe_grid"] = min(DividConfig.keyframe_grid, tower.image_size // tower.patch_size)
    parts.config |= HALF_MEAN if kind == "siglip_vision_model" else {}
    parts.take_normalisation(name)
