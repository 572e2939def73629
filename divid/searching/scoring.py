"""From the index's logit and the model's verdict to a score. `benchmarks.calibration` fits the weights."""

import math
from typing import NamedTuple


class _Weights(NamedTuple):
    logit: float
    verdict: float
    offset: float


_ALONE, _CHECKED = _Weights(1.5, 0, 8.0), _Weights(1.3, 2.4, 9.3)
# SmolVLM2-256M's verdicts hardly leave this range. One that is surer of itself must not outweigh the index.
_FIRMEST_NO, _FIRMEST_YES = -3.0, 0.0


def score(logit: float, verdict: float | None = None) -> float:
    """From 0 to 1. `verdict` is the model's logit of yes against no, if it was asked."""
    weights = _ALONE if verdict is None else _CHECKED
    odds = weights.logit * logit + weights.verdict * min(max(verdict or 0, _FIRMEST_NO), _FIRMEST_YES) + weights.offset
    return (1 + math.tanh(odds / 2)) / 2


def least_logit(wanted: float, *, checked: bool) -> float:
    """Below this, no verdict can give a candidate the score that is `wanted`."""
    if not 0 < wanted < 1:
        return math.copysign(math.inf, wanted - 0.5)
    weights = _CHECKED if checked else _ALONE
    return (math.log(wanted / (1 - wanted)) - weights.verdict * _FIRMEST_YES - weights.offset) / weights.logit
