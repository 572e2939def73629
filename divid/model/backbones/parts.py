"""What a conversion gathers from its source models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config, PreTrainedModel

from divid.hub.checkpoints import load_weights, read_settings
from divid.hub.encoders import picture_settings
from divid.storage.files import StrPath

HALF_MEAN = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass
class Parts:
    """What the sources give: weights under Divid's names, and settings for the config and the processor."""

    given: Mapping[str, Any] = field(default_factory=dict)  # the user's settings, which will override these
    weights: dict[str, Tensor] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    lazy_tower: dict[str, Any] = field(default_factory=dict)  # what has measured best with joint keyframes, if anything

    def take(
        self, model_class: type[PreTrainedModel], name: StrPath, renames: dict[str, str], **options: Any
    ) -> PreTrainedModel:
        """Load a source with its own class, and keep the weights under the prefixes in `renames`."""
        source, _, spare = load_weights(model_class, name, **options, **_dequantising(name))
        self.unused += spare
        for key, weight in source.state_dict().items():
            old = next((old for old in renames if key.startswith(old)), None)
            if old is None:
                self.unused.append(key)
            else:
                self.weights[renames[old] + key.removeprefix(old)] = weight
        return source

    def take_chat_template(self, name: StrPath) -> None:
        """The processor's own, since the tokenizer's may be that of the language model alone."""
        if template := (read_settings(name, "chat_template.json") or {}).get("chat_template"):
            self.processor["chat_template"] = template

    def take_normalisation(self, name: StrPath) -> None:
        settings = picture_settings(name)
        self.config |= {key: settings[key] for key in HALF_MEAN if settings.get(key)}


def _dequantising(name: StrPath) -> dict[str, Any]:
    """Weights leave their source as bare tensors, which must be the true values and not codes that need scales."""
    if (scheme := (read_settings(name, "config.json") or {}).get("quantization_config")) is None:
        return {}
    if (kind := scheme.get("quant_method")) != "fp8":
        raise ValueError(
            f"{name}: it is quantised with {kind}, which does not convert; give the checkpoint that it was made from, "
            "and pass quantization_config to divid.load to quantise that"
        )
    return {"quantization_config": FineGrainedFP8Config(**scheme | {"dequantize": True})}


class Vlm(NamedTuple):
    """A kind of VLM that converts whole."""

    name: str
    take: Callable[[Parts, StrPath, torch.dtype | str], None]  # fills the parts from a checkpoint
