"""Slow-Fast (Table 5): every frame in low resolution, then k evenly spaced ones in full, in one sequence."""

from dataclasses import replace

from divid.model.geometry import FrameTokens
from divid.model.methods import Method


class SlowFast(Method):
    """With a `shortlist`, its tower sees only those k frames in full. They are known before any question."""

    takes = ("shortlist",)

    def tokens_per_frame(self) -> int:
        return self.config.temporal_grid**2

    def frame_tokens(self) -> FrameTokens:
        slow = {"slow_frames": self.config.num_keyframes, "per_slow_frame": self.config.keyframe_grid**2}
        return replace(super().frame_tokens(), **slow)
