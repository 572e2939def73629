"""How well predicted spans match true ones."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # The span metrics load no other library.
    import numpy as np
    from numpy.typing import NDArray

Spans = Sequence[Sequence[float]]
Values: TypeAlias = "NDArray[np.float64]"  # One a question.


def overlap(first: Sequence[float], second: Sequence[float]) -> float:
    """The seconds that two spans share."""
    return max(0.0, min(first[1], second[1]) - max(first[0], second[0]))


def iou(predicted: Sequence[float], true: Sequence[float]) -> float:
    """Intersection over union of two `(start, end)` spans, from 0 to 1. An empty or reversed span gives 0."""
    shared = overlap(predicted, true)
    return shared / (max(predicted[1], true[1]) - min(predicted[0], true[0])) if shared else 0.0


def iop(predicted: Sequence[float], true: Sequence[float]) -> float:
    """The share of the predicted span that lies in the true one. An instant on or inside the true span gives 1."""
    if predicted[0] == predicted[1]:
        return float(true[0] <= predicted[0] <= true[1])
    shared = overlap(predicted, true)
    return shared / (predicted[1] - predicted[0]) if shared else 0.0


def best_iou(predicted: Spans, true: Spans) -> float:
    """The IoU of the first predicted span with the true span that suits it best, or 0 with no prediction."""
    return max(iou(predicted[0], span) for span in true) if len(predicted) else 0.0


def best_iop(predicted: Spans, true: Spans) -> float:
    """Like `best_iou`. The best true span may be another one."""
    return max(iop(predicted[0], span) for span in true) if len(predicted) else 0.0


def set_iou(predicted: Spans, true: Spans) -> float:
    """The IoU of all the time that the predicted spans cover with all that the true ones do."""
    predicted, true = _merged(predicted), _merged(true)
    shared = sum(overlap(first, second) for first in predicted for second in true)
    union = sum(end - start for start, end in predicted) + sum(end - start for start, end in true) - shared
    return shared / union if shared else 0.0


def _merged(spans: Spans) -> Spans:
    merged: list[list[float]] = []
    for start, end in sorted(map(tuple, spans)):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        elif start < end:
            merged.append([start, end])
    return merged


def grounding_metrics(
    predicted: Sequence[Spans], true: Sequence[Spans], thresholds: Sequence[float] = (0.3, 0.5, 0.7)
) -> dict[str, float]:
    """`R@t` for each threshold, and `mIoU`, in percent. Both arguments hold one list of spans a query."""
    if len(predicted) != len(true) or not len(true):
        raise ValueError(f"need one prediction for each of at least one query; got {len(predicted)} for {len(true)}")
    ious = [best_iou(*pair) for pair in zip(predicted, true, strict=True)]
    recalls = {f"R@{t:g}": 100 * sum(bool(value >= t) for value in ious) / len(ious) for t in thresholds}
    return recalls | {"mIoU": 100 * math.fsum(ious) / len(ious)}
