"""Making a Divid model from pretrained parts: a whole VLM, or a language model and a vision tower."""

import os
import re
import warnings
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from divid.hub.checkpoints import load_weights, model_type, quiet_transformers, read_settings, summarise
from divid.hub.revisions import revision_of
from divid.model.backbones import VLMS, vlm_names
from divid.model.backbones.parts import HALF_MEAN, Parts
from divid.model.config import BUDGETED, SINCE_VERSION_2, DividConfig, needs_every_frame, setting_names
from divid.model.loading.separate import take_llm, take_qwen2_vl, take_tower
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing.processor import DividProcessor
from divid.model.processing.script import Script
from divid.storage.files import StrPath

Converted = tuple[DividForConditionalGeneration, DividProcessor]

PROJECTED_GATE = 0.1
"""An untrained layer cannot use projected keyframes, so with those a low gate keeps the VLM's habits."""
KEYFRAMES = 8
"""A converted VLM's k, unless its shortlist is shorter."""
OWN_WEIGHTS = re.compile(r"model\.layers\.\d+\.(keyframe_projector|router|temporal|spatial|selection)\.")
_TOWER_OF = {"siglip": "siglip_vision_model", "clip": "clip_vision_model", "blip-2": "blip_2_vision_model"}


def from_vlm(name: StrPath, *, dtype: torch.dtype | str = "auto", **settings: Any) -> Converted:
    """Convert a SmolVLM2, LLaVA-OneVision, Qwen2-VL, Qwen2.5-VL or Qwen3-VL checkpoint. The result works untrained.

    Args:
        name: A folder or a hub id.
        dtype: By default the checkpoint's.
        settings: Any of `DividConfig`'s.
    """
    kind = model_type(name)
    if kind not in VLMS:
        raise ValueError(f"{name}: a {kind!r} model cannot be converted whole; these can: {vlm_names()}")
    parts = Parts(given=settings, config=_untrained_settings(settings) | HALF_MEAN)
    VLMS[kind].take(parts, name, dtype)
    parts.take_normalisation(name)
    return _assemble(parts, name, settings)


def _untrained_settings(given: dict[str, Any]) -> dict[str, Any]:
    """What makes a VLM answer as it did, and sooner. Table 5's rivals stay exact unless told otherwise."""
    settings: dict[str, Any] = {"num_frames": 32, "num_keyframes": KEYFRAMES, "spatial_gate": PROJECTED_GATE}
    settings |= {"int8_tower": True, "change_threshold": 12.0}
    if given.get("framework", "divid") == "divid":
        settings["selection"] = "debiased"  # Untrained attention favours frames by their place alone.
        settings |= {"contextual_keyframes": True, "shortlist": 4}
        if given.get("contextual_keyframes", True):
            settings["spatial_gate"] = 0.5
    return fitted(settings, given)


def fitted(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`settings`, changed where they would not go with those that the user has `given`."""
    settings = dict(settings)
    unfit = ["budget", "prune_layers"] if given.get("framework") not in (None, settings.get("framework")) else []
    if (framework := given.get("framework", "divid")) != "divid":
        unfit += ["selection", *(("contextual_keyframes", "shortlist") if framework in BUDGETED else SINCE_VERSION_2)]
    for name in unfit:
        settings.pop(name, None)
    # A rule that is asked for by name is to choose among all frames, not among a shortlist that another rule made.
    another_rule = given.get("selection", settings.get("selection")) != settings.get("selection")
    if settings.get("shortlist") and (another_rule or needs_every_frame(given)):
        settings["shortlist"] = 0
    if isinstance(shortlist := given.get("shortlist", settings.get("shortlist")), int) and shortlist > 0:
        settings["num_keyframes"] = min(settings.get("num_keyframes", DividConfig.num_keyframes), shortlist)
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
    (take_qwen2_vl if llm_kind == "qwen2_vl" else take_llm)(parts, llm, dtype)
    take_tower(parts, vision, tower_kind, parts.weights["model.embed_tokens.weight"].dtype)
    return _assemble(parts, llm, settings, untrained=("connector.",))


def check_settings(settings: dict[str, Any]) -> None:
    """Refuse a setting that `DividConfig` would keep without using."""
    known = setting_names()
    if unknown := sorted(set(settings) - set(known)):
        raise ValueError(f"unknown model setting {unknown[0]!r}; the settings are {', '.join(known)}")


def _frame_token(script: Script, eos_id: int | None, vocabulary: int) -> int:
    """A special token that has an embedding, and if possible not one that `generate` takes for padding or the end."""
    special = {text: token for text, token in script.special.items() if token < vocabulary}
    taken = (script.pad_id, script.stop_id, eos_id)
    free = [token for token in special.values() if token not in taken]
    return special.get("<|video_pad|>", max(free, default=script.pad_id))


def _assemble(parts: Parts, name: StrPath, settings: dict[str, Any], untrained: tuple[str, ...] = ()) -> Converted:
    check_settings(settings)
    with quiet_transformers():
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision_of(name))
    template = tokenizer.chat_template or (read_settings(name, "chat_template.json") or {}).get("chat_template")
    processor = DividProcessor(tokenizer, **{"chat_template": template, **parts.processor})
    script, grid = Script(processor), settings.get("keyframe_grid", parts.config["keyframe_grid"])
    defaults = {
        "frame_token_id": _frame_token(script, tokenizer.eos_token_id, parts.config["text_config"].vocab_size),
        "temporal_grid": min(DividConfig.temporal_grid, grid),
    }
    config = DividConfig(**(defaults | parts.config | settings))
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
    stops = {script.stop_id, *([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])}
    model.generation_config = GenerationConfig(eos_token_id=sorted(stops), pad_token_id=script.pad_id)
    return model, processor
