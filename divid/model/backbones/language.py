"""The language models whose layers Divid reuses, and their limits."""

import importlib
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

_LANGUAGE_MODELS = {"qwen2": "Qwen2", "qwen3": "Qwen3", "llama": "Llama"}


def backbone_module(text_config: PreTrainedConfig, part: str, *arguments: Any, **keywords: Any) -> nn.Module:
    """The backbone's own `DecoderLayer`, `RMSNorm` or `RotaryEmbedding`."""
    kind = text_config.model_type
    source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    return getattr(source, _LANGUAGE_MODELS[kind] + part)(*arguments, **keywords)


def check_language_model(text_config: PreTrainedConfig) -> None:
    """Refuse a language model that Divid's layer would compute wrongly."""
    if text_config.model_type not in _LANGUAGE_MODELS:
        raise ValueError(f"a {text_config.model_type!r} language model is not supported; use Qwen2, Qwen3 or Llama")
    if (rope := text_config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ValueError(f"rope_type {rope!r} depends on the text's length, so a video could not be encoded once")
    if text_config.attention_dropout:
        raise ValueError(f"attention_dropout is {text_config.attention_dropout}; the kernels have none, so set it to 0")
    position_axes(text_config)


def length_limit(text_config: PreTrainedConfig) -> tuple[int, str]:
    """The longest sequence that the backbone attends to in full, and what sets that limit."""
    rope = text_config.rope_parameters
    positions = text_config.max_position_embeddings
    if rope["rope_type"] == "yarn":
        positions = max(positions, int(rope.get("original_max_position_embeddings", positions) * rope["factor"]))
    if "sliding_attention" in (getattr(text_config, "layer_types", None) or ()):
        return min((text_config.sliding_window, "sliding window"), (positions, "max_position_embeddings"))
    return positions, "max_position_embeddings"


def check_length(text_config: PreTrainedConfig, length: int, *, at_least: bool = False) -> None:
    """Refuse a sequence that the backbone would not attend to in full."""
    limit, source = length_limit(text_config)
    if length > limit:
        tokens = f"at least {length}" if at_least else length
        raise ValueError(f"a sequence of {tokens} tokens is over the model's {source} of {limit}; use fewer frames")


def head_dim(text_config: PreTrainedConfig) -> int:
    """The width of one attention head."""
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def position_axes(text_config: PreTrainedConfig) -> list[int]:
    """For each of a head's features, the axis whose position turns it: 0 is time, 1 height and 2 width."""
    half = head_dim(text_config) // 2
    sections = list(getattr(text_config, "mrope_section", None) or (half, 0, 0))
    if getattr(text_config, "mrope_interleaved", False):
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(half)] * 2
    if sum(sections) != half:
        raise ValueError(f"mrope_section is {sections}; it must add up to half of a head's width, {half}")
    return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)] * 2
