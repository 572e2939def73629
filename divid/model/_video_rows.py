"""Which rows stand for a video's frames in the sequence. The processor and the model both count on this."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ._config import DividConfig

Indices = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class VideoRows:
    """Each frame's rows follow its timestamp. After the last come Slow-Fast's slow frames and the end row."""

    per_frame: int
    slow_frames: int = 0
    per_slow_frame: int = 0
    end_rows: int = 0

    @classmethod
    def of(cls, config: DividConfig) -> Self:
        slow = config.framework == "slow_fast"
        return cls(
            per_frame=(config.keyframe_grid if config.framework == "full" else config.temporal_grid) ** 2,
            slow_frames=config.num_keyframes * slow,
            per_slow_frame=config.keyframe_grid**2 * slow,
            end_rows=int(config.video_end_row),
        )

    @classmethod
    def whole(cls, config: DividConfig) -> Self:
        """Frames in high resolution and nothing else, as a plain VLM has them."""
        return cls(per_frame=config.keyframe_grid**2, end_rows=int(config.video_end_row))

    def trailing(self, frames: int) -> int:
        """How many rows follow the last of so many frames."""
        return min(self.slow_frames, frames) * self.per_slow_frame + self.end_rows

    def sources(self, frames: range, all_frames: int) -> Indices:
        """For one video's rows, their places in the table [pooled frames, end row, whole frames] of all videos."""
        count = min(self.slow_frames, len(frames))
        slow = frames.start + (2 * np.arange(count) + 1) * len(frames) // max(2 * count, 1)
        end = all_frames * self.per_frame
        whole = end + self.end_rows + slow[:, None] * self.per_slow_frame + np.arange(self.per_slow_frame)
        pooled = np.arange(frames.start * self.per_frame, frames.stop * self.per_frame)
        return np.concatenate([pooled, whole.ravel(), end + np.arange(self.end_rows)])
