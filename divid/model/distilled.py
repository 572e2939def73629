"""The file of what `divid distill` has trained, and finding the one that ships with Divid for a source model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from divid.hub.identity import source_ids
from divid.model.backbones.parts import Parts
from divid.model.config import DividConfig
from divid.storage.files import atomic_file
from divid.storage.versions import check_version

SHIPPED = Path(__file__).with_name("weights")
TRAINED = re.compile(r"(model\.layers\.\d+\.router|model\.correction|vote)\.")

_VERSION = 1
_HEADER = "divid_distilled"
# The weights fit only a model that has these settings as they were in training.
_SETTINGS = ("framework", "joint_keyframes", "temporal_grid", "keyframe_grid", "coarse_size", "router", "fusion")


def sources_of(weights: Mapping[str, Tensor]) -> list[str]:
    """The `source_ids` of a model's weights, other than those that distillation trains."""
    return source_ids({name: weight for name, weight in weights.items() if not TRAINED.match(name)})


def write_distilled(path: Path, weights: Mapping[str, Tensor], config: DividConfig, sources: list[str]) -> None:
    """Write the trained ones among a model's `weights`. `sources` are from `sources_of`."""
    header = {"version": _VERSION, "sources": sources, "settings": {name: getattr(config, name) for name in _SETTINGS}}
    trained = {name: weight.detach().cpu().half() for name, weight in weights.items() if TRAINED.match(name)}
    with atomic_file(path) as partial:
        save_file(trained, partial, {_HEADER: json.dumps(header)})


def add_distilled_weights(parts: Parts) -> None:
    """Add the shipped weights that were trained for this very source under these settings, if there are any."""
    settings = parts.config | dict(parts.given)
    if not settings.get("joint_keyframes") or settings.get("distilled") is False or "spatial_gate" in parts.given:
        return
    source = sources_of(parts.weights)[0]
    for path in sorted(SHIPPED.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_HEADER])
        check_version(header["version"], _VERSION, "file of distilled weights")
        fits = all(settings.get(name, getattr(DividConfig, name)) == own for name, own in header["settings"].items())
        if fits and source in header["sources"]:
            parts.weights |= load_file(path)
            parts.config["distilled"] = True
