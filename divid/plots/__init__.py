"""Pictures of what a model did. They need the extra `plots`."""

from ._evidence import plot_evidence

__all__ = ["plot_evidence"]
