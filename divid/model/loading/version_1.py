"""Converted VLMs as format version 1 had them, for the videos and runs that were stored with one."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from divid.hub.checkpoints import load_weights
from divid.model.backbones import keeps_aspect
from divid.model.config import SINCE_VERSION_2, DividConfig
from divid.model.loading.conversion import KEYFRAMES, OWN_WEIGHTS, PROJECTED_GATE
from divid.model.modeling import DividForConditionalGeneration
from divid.model.running import adapters

VERSION_1_SETTINGS: dict[str, Any] = {name: getattr(DividConfig, name) for name in SINCE_VERSION_2}
"""With these, a VLM converts as it did then."""


def as_version_1(model: DividForConditionalGeneration) -> Iterator[DividForConditionalGeneration]:
    """What the conversion that gave `model` may have given then, on the same weights: with its gate and k, or not."""
    if all(getattr(model.config, name) == value for name, value in VERSION_1_SETTINGS.items()):
        return
    if keeps_aspect(model.config.vision_config):  # No such VLM converted then.
        return
    if adapters(model.modules()):  # They were made for one conversion, and this is it.
        return
    weights = {name: weight for name, weight in model.state_dict().items() if not OWN_WEIGHTS.match(name)}
    if model.lm_head.weight is model.model.embed_tokens.weight:
        del weights["lm_head.weight"]
    choices = product([PROJECTED_GATE, model.config.spatial_gate], [KEYFRAMES, model.config.num_keyframes])
    for gate, k in dict.fromkeys(choices):
        config = DividConfig(
            **(model.config.to_dict() | VERSION_1_SETTINGS | {"spatial_gate": gate, "num_keyframes": k})
        )
        options = {"config": config, "state_dict": dict(weights), "dtype": model.dtype}
        earlier = load_weights(DividForConditionalGeneration, model.name_or_path, OWN_WEIGHTS.match, **options)[0]
        earlier.generation_config = model.generation_config
        yield earlier.to(model.device)
