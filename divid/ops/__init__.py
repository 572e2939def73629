"""The three operators that text tokens run in every decoder layer, and the layout that they share."""

from divid.ops.layout import Layout, Segment
from divid.ops.operators import dual_attention, frame_scores, select_keyframes

__all__ = ["Layout", "Segment", "dual_attention", "frame_scores", "select_keyframes"]
