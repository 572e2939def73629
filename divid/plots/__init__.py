"""Pictures of what a model did. They need the extra `plots`."""

from divid.plots.evidence import plot_evidence
from divid.plots.lgmr import plot_synopsis

__all__ = ["plot_evidence", "plot_synopsis"]
