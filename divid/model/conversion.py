"""Making a Divid model from pretrained parts: a whole VLM, or a language model and a vision tower."""

import os
import re
import warnings
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from divid.hub.checkpoints import load_weights, model_type, quiet_transformers, read_settings, summarise
from divid.hub.revisions import revision_of
from divid.model.backbones.language import check_language_model
from divid.model.backbones.parts import HALF_MEAN, Parts
from divid.model.backbones.qwen_vl import plain_language_model
from divid.model.config import SETTING_NAMES, DividConfig
from divid.model.distilled import add_distilled_weights
from divid.model.methods import Divid
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.prompt import PromptBuilder
from divid.model.registry import TOWERS, VLMS, method_class
from divid.storage.files import StrPath

Converted = tuple[DividForConditionalGeneration, DividProcessor]

LOADING_OPTIONS = ("device_map", "max_memory", "offload_folder", "attn_implementation", "quantization_config")
"""The arguments of transformers' `from_pretrained` that may stand among a model's settings."""
OWN_WEIGHTS = re.compile(
    r"(model\.layers\.\d+\.(keyframe_projector|router|temporal|spatial|selection)|model\.correction|vote)\."
)
_TOWER_OF = {"siglip": "siglip_vision_model", "clip": "clip_vision_model", "blip-2": "blip_2_vision_model"}


def from_vlm(name: StrPath, *, dtype: torch.dtype | str = "auto", **settings: Any) -> Converted:
    """Convert a SmolVLM2, LLaVA-OneVision, Qwen2-VL, Qwen2.5-VL or Qwen3-VL checkpoint. The result works untrained.

    Args:
        name: A folder or a hub id.
        dtype: By default the checkpoint's.
        settings: Any of `DividConfig`'s.
    """
    parts = take_vlm(name, dtype, settings)
    parts.config = conversion_settings(settings, parts.lazy_tower) | parts.config
    add_distilled_weights(parts)
    return assemble(parts, name, settings)


def take_vlm(name: StrPath, dtype: torch.dtype | str, given: dict[str, Any]) -> Parts:
    kind = model_type(name)
    if kind not in VLMS:
        raise ValueError(f"{name}: a {kind!r} model cannot be converted whole; these can: {vlm_names()}")
    parts = Parts(given=given, config=dict(HALF_MEAN))
    VLMS[kind].take(parts, name, dtype)
    parts.take_normalisation(name)
    return parts


def conversion_settings(given: dict[str, Any], lazy_tower: dict[str, Any] | None = None) -> dict[str, Any]:
    """What makes a VLM answer as it did, only faster. Table 5's baselines stay exact unless told otherwise."""
    usual = method_class(given.get("framework", "divid")).conversion_settings(given)
    settings = fitted(usual, given)
    return fitted(usual | (lazy_tower or {}), given) if (settings | given).get("joint_keyframes") else settings


def fitted(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`settings`, changed where they would not go with those that the user has `given`."""
    unfit = [*method_class(given.get("framework", "divid")).resets]
    unfit += ["budget", "prune_layers"] if given.get("framework") not in (None, settings.get("framework")) else []
    settings = {name: value for name, value in settings.items() if name not in unfit}
    # A rule that is asked for by name is to choose among all frames, not among a shortlist that another rule made.
    another_rule = given.get("selection", settings.get("selection")) != settings.get("selection")
    if settings.get("shortlist") and (another_rule or Divid.needs_every_frame(given)):
        settings["shortlist"] = 0
    if isinstance(shortlist := given.get("shortlist", settings.get("shortlist")), int) and shortlist > 0:
        settings["num_keyframes"] = min(settings.get("num_keyframes", DividConfig.num_keyframes), shortlist)
    both = settings | given
    if not (both.get("contextual_keyframes") and both.get("shortlist")):
        settings.pop("joint_keyframes", None)
    if not (settings | given).get("joint_keyframes"):
        settings.pop("distilled", None)
        settings.pop("filler_frames", None)
    return settings


def from_backbones(llm: StrPath, vision: StrPath, *, dtype: torch.dtype | str = "auto", **settings: Any) -> Converted:
    """Join a language model and a vision tower. The connector between them is random until Stage I has trained it.

    Args:
        llm: A Qwen2, Qwen2.5, Qwen3 or Llama checkpoint, or a Qwen2-VL one for the language model inside it.
        vision: A SigLIP or CLIP checkpoint, or a BLIP-2 one for the EVA-CLIP ViT-g/14 inside it.
        dtype: By default the language model's.
        settings: Any of `DividConfig`'s.
    """
    llm_kind, vision_kind = model_type(llm), model_type(vision)
    if llm_kind not in ("qwen2", "qwen3", "llama", "qwen2_vl"):
        raise ValueError(f"{llm}: a {llm_kind!r} language model is not supported; Qwen2, Qwen3, Llama and Qwen2-VL are")
    if (tower_kind := _TOWER_OF.get(vision_kind, vision_kind)) not in _TOWER_OF.values():
        raise ValueError(
            f"{vision}: a {vision_kind!r} tower is not supported; SigLIP and CLIP are, "
            "and EVA-CLIP ViT-g/14 from a BLIP-2 checkpoint such as Salesforce/blip2-opt-2.7b"
        )
    parts = Parts()
    (_take_qwen2_vl if llm_kind == "qwen2_vl" else _take_llm)(parts, llm, dtype)
    _take_tower(parts, vision, tower_kind, parts.weights["model.embed_tokens.weight"].dtype)
    return assemble(parts, llm, settings, untrained=("connector.",))


def reconfigured(
    model: DividForConditionalGeneration, *, fresh: bool = False, **settings: Any
) -> DividForConditionalGeneration:
    """A model with other settings, on the same weights. With `fresh`, Divid's own weights are initialised anew."""
    weights = {name: weight for name, weight in model.state_dict().items() if not (fresh and OWN_WEIGHTS.match(name))}
    if model.lm_head.weight is model.model.embed_tokens.weight:
        del weights["lm_head.weight"]
    settings, placing = split_settings(settings)
    options = {"config": DividConfig(**model.config.to_dict() | settings), "state_dict": weights, "dtype": model.dtype}
    other = load_weights(DividForConditionalGeneration, model.name_or_path, OWN_WEIGHTS.match, **options | placing)[0]
    other.name_or_path = other.config.name_or_path = model.name_or_path
    other.generation_config, other.own_processor = model.generation_config, model.own_processor
    return other if placing else other.to(model.device)


def vlm_names() -> str:
    """The VLMs that convert whole, for a message."""
    return ", ".join(sorted(vlm.name for vlm in VLMS.values()))


def split_settings(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of `DividConfig`, and the `LOADING_OPTIONS`. The config would keep any other without using it."""
    settings = {name: value for name, value in given.items() if name not in LOADING_OPTIONS}
    if unknown := sorted(set(settings) - set(SETTING_NAMES)):
        raise ValueError(f"unknown model setting {unknown[0]!r}; the settings are {', '.join(SETTING_NAMES)}")
    return settings, {name: given[name] for name in LOADING_OPTIONS if name in given}


def _frame_token(builder: PromptBuilder, eos_id: int | None, vocabulary: int) -> int:
    """A special token that has an embedding, and if possible not one that `generate` takes for padding or the end."""
    special = {text: token for text, token in builder.special.items() if token < vocabulary}
    taken = (builder.pad_id, builder.stop_id, eos_id)
    free = [token for token in special.values() if token not in taken]
    return special.get("<|video_pad|>", max(free, default=builder.pad_id))


def _generation_config(name: StrPath, processor: DividProcessor) -> GenerationConfig:
    """The source's own settings and stop tokens, and the tokens that end an answer by its template and tokenizer."""
    own = read_settings(name, "generation_config.json") or {}
    own = {key: value for key, value in own.items() if not key.startswith(("_", "cache_", "transformers_"))}
    stops = own.get("eos_token_id")
    stops = {
        *(stops if isinstance(stops, list) else [stops]),
        processor.builder.stop_id,
        processor.tokenizer.eos_token_id,
    }
    with quiet_transformers():
        return GenerationConfig(
            **own | {"eos_token_id": sorted(stops - {None}), "pad_token_id": processor.builder.pad_id}
        )


def assemble(parts: Parts, name: StrPath, settings: dict[str, Any], untrained: tuple[str, ...] = ()) -> Converted:
    settings, placing = split_settings(settings)
    with quiet_transformers():
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision_of(name))
    template = tokenizer.chat_template or (read_settings(name, "chat_template.json") or {}).get("chat_template")
    processor = DividProcessor(tokenizer, **{"chat_template": template, **parts.processor})
    builder, grid = processor.builder, settings.get("keyframe_grid", parts.config["keyframe_grid"])
    defaults = {
        "frame_token_id": _frame_token(builder, tokenizer.eos_token_id, parts.config["text_config"].vocab_size),
        "temporal_grid": min(DividConfig.temporal_grid, grid),
    }
    config = DividConfig(**(defaults | parts.config | processor.prompt_settings() | settings))
    processor.match(config)

    if config.tie_word_embeddings and torch.equal(
        parts.weights["lm_head.weight"], parts.weights["model.embed_tokens.weight"]
    ):
        del parts.weights["lm_head.weight"]
    options = {"config": config, "state_dict": parts.weights, "dtype": parts.weights["model.embed_tokens.weight"].dtype}
    model, lacking, spare = load_weights(
        DividForConditionalGeneration, name, lambda key: OWN_WEIGHTS.match(key) or key.startswith(untrained), **options
    )
    if random := [key for key in lacking if key.startswith(untrained)]:
        warnings.warn(f"these weights start at random, so train before use: {summarise(random)}", stacklevel=3)
    if unused := parts.unused + spare:
        warnings.warn(f"Divid has no use for these weights of the source: {summarise(unused)}", stacklevel=3)

    model.name_or_path = model.config.name_or_path = os.fspath(name)  # PEFT looks it up when it saves.
    model.generation_config = _generation_config(name, processor)
    model.own_processor = processor
    # transformers offloads only the weights that it loads, so the new ones must exist first.
    return reconfigured(model, **placing) if placing else model, processor


def _take_llm(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    check_language_model(AutoConfig.from_pretrained(name))
    parts.config["text_config"] = parts.take(AutoModelForCausalLM, name, {"": ""}, dtype=dtype).config


def _take_qwen2_vl(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    """On a single line of positions, Qwen2-VL's three-part RoPE is Qwen2's."""
    renames = {"model.language_model.": "model.", "lm_head.": "lm_head."}
    source = parts.take(transformers.Qwen2VLForConditionalGeneration, name, renames, dtype=dtype).config
    parts.config["text_config"] = plain_language_model(source)


def _take_tower(parts: Parts, name: StrPath, kind: str, dtype: torch.dtype) -> None:
    whole = AutoConfig.from_pretrained(name)
    options = {"config": getattr(whole, "vision_config", whole), "key_mapping": {r"^vision_model\.": ""}}
    tower = parts.take(TOWERS[kind].encoder, name, {"": "tower.vision."}, dtype=dtype, **options).config
    # CLIP's last norm is for its class token alone.
    parts.config |= {"vision_config": tower, "tower_final_norm": kind != "clip_vision_model"}
    parts.config["keyframe_grid"] = min(DividConfig.keyframe_grid, tower.image_size // tower.patch_size)
    parts.config |= HALF_MEAN if kind == "siglip_vision_model" else {}
    parts.take_normalisation(name)
