"""Span metrics, and the benchmarks with their official rules."""

from typing import TYPE_CHECKING

from .._lazy import lazy_exports

if TYPE_CHECKING:
    from ._metrics import grounding_metrics, iop, iou

__all__ = ["grounding_metrics", "iop", "iou"]

__getattr__ = lazy_exports(__name__, {"grounding_metrics": "._metrics", "iop": "._metrics", "iou": "._metrics"})
