"""Samples, predictions, prompts and spans. Nothing here needs torch."""

from typing import TYPE_CHECKING

from .._lazy import lazy_exports

if TYPE_CHECKING:
    from ._predictions import Prediction, read_predictions, write_predictions
    from ._prompts import Prompts
    from ._samples import Sample, read_samples, write_samples
    from ._spans import parse_spans
    from ._tasks import recast, to_messages

__all__ = [
    "Prediction",
    "Prompts",
    "Sample",
    "parse_spans",
    "read_predictions",
    "read_samples",
    "recast",
    "to_messages",
    "write_predictions",
    "write_samples",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Prediction": "._predictions",
        "Prompts": "._prompts",
        "Sample": "._samples",
        "parse_spans": "._spans",
        "read_predictions": "._predictions",
        "read_samples": "._samples",
        "recast": "._tasks",
        "to_messages": "._tasks",
        "write_predictions": "._predictions",
        "write_samples": "._samples",
    },
)
