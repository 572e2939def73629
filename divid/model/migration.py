"""Converted VLMs as earlier releases made them, for the videos and runs that were stored with one."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from divid.model.conversion import reconfigured
from divid.model.geometry import Geometry
from divid.model.methods import KEYFRAMES, PROJECTED_GATE
from divid.model.modeling import DividForConditionalGeneration
from divid.model.running import adapters

VERSION_1_SETTINGS: dict[str, Any] = {
    "contextual_keyframes": False,
    "shortlist": 0,
    "int8_tower": False,
    "change_threshold": 0.0,
}
"""With these, a VLM converts as it did then."""


def as_version_1(model: DividForConditionalGeneration) -> Iterator[DividForConditionalGeneration]:
    """What the conversion that gave `model` may have given then, on the same weights: with its gate and k, or not."""
    if all(getattr(model.config, name) == value for name, value in VERSION_1_SETTINGS.items()):
        return
    if type(model.tower.geometry) is not Geometry:  # No such VLM converted then.
        return
    if adapters(model.modules()):  # They were made for one conversion, and this is it.
        return
    choices = product([PROJECTED_GATE, model.config.spatial_gate], [KEYFRAMES, model.config.num_keyframes])
    for gate, k in dict.fromkeys(choices):
        yield reconfigured(model, fresh=True, **VERSION_1_SETTINGS, spatial_gate=gate, num_keyframes=k)
