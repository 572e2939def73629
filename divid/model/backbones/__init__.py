"""Internal: the language models, vision towers and whole VLMs whose modules Divid reuses.

A backbone is one file here. Its `VLMS` and `TOWERS`, each by the checkpoint's `model_type`, join the tables below.
"""

import importlib
import pkgutil
from typing import Any

from divid.model.backbones.language import (
    backbone_module,
    check_language_model,
    check_length,
    head_dim,
    length_limit,
    position_axes,
)
from divid.model.backbones.parts import HALF_MEAN, Parts, TowerKind, Vlm
from divid.model.backbones.qwen_vl import plain_language_model

__all__ = [
    "HALF_MEAN",
    "TOWERS",
    "VLMS",
    "Parts",
    "backbone_module",
    "check_language_model",
    "check_length",
    "check_tower",
    "head_dim",
    "keeps_aspect",
    "length_limit",
    "plain_language_model",
    "position_axes",
    "vlm_names",
]

_FILES = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
VLMS: dict[str, Vlm] = {kind: vlm for file in _FILES for kind, vlm in getattr(file, "VLMS", {}).items()}
TOWERS: dict[str, TowerKind] = {kind: tower for file in _FILES for kind, tower in getattr(file, "TOWERS", {}).items()}


def vlm_names() -> str:
    """The VLMs that convert whole, for a message."""
    return ", ".join(sorted(vlm.name for vlm in VLMS.values()))


def check_tower(vision_config: Any) -> None:
    """Refuse a tower that Divid does not know."""
    if vision_config.model_type not in TOWERS:
        raise ValueError(
            f"a {vision_config.model_type!r} tower is not supported; use SigLIP, CLIP or BLIP-2's EVA-CLIP"
        )


def keeps_aspect(vision_config: Any) -> bool:
    """Whether the tower takes frames of any shape, so that each video has a grid of its own."""
    return TOWERS[vision_config.model_type].keeps_aspect
