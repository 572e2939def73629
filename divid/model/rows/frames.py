"""A video's frames as the language model gets them, and which rows stand for them in the sequence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divid.model.rows.grids import Framing, rows_used

Indices = NDArray[np.int64]


class Frames:
    """The one supplier of a batch's frames, to the embeddings and to every layer.

    Attributes:
        features: [frames, patches, hidden], which the video's rows are pooled from. A backbone that adds more to a
            frame's rows after each of its first layers has those beside them, so it is several times as wide.
    """

    def __init__(self, features: Tensor) -> None:
        self.features = features

    def __len__(self) -> int:
        return len(self.features)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def for_layer(self, index: int) -> Tensor:
        """What one layer takes its keyframes from."""
        return self.features


class FrameTables:
    """Tensors [frames, ...] that are filled a frame at a time, on demand. The rest of them holds anything.

    Attributes:
        tables: Empty until the first frame is there.
        done: The frames that are there.
    """

    def __init__(self, frames: int) -> None:
        self.tables: list[Tensor] = []
        self.done: set[int] = set()
        self._frames = frames

    def missing(self, frames: Iterable[int]) -> list[int]:
        return sorted(set(frames) - self.done)

    def put(self, frames: Sequence[int], values: Sequence[Tensor]) -> None:
        """Fill in `frames` from the first rows of one tensor for each table."""
        with torch.inference_mode(False):  # They outlive the caller's mode.
            self.tables = self.tables or [value.new_empty(self._frames, *value.shape[1:]) for value in values]
        index = torch.tensor(frames).to(values[0].device, non_blocking=True)
        for table, value in zip(self.tables, values, strict=True):
            table.index_copy_(0, index.to(table.device), value[: len(frames)].to(table))
        self.done.update(frames)

    def fill(self, frames: Iterable[int], make: Callable[[list[int]], Sequence[Tensor]], count: int) -> None:
        """Make the missing frames, always `count` at a time: a product's rounding may depend on its shape."""
        missing = self.missing(frames)
        for first in range(0, len(missing), count):
            chunk = missing[first : first + count]
            self.put(chunk, make(chunk + chunk[-1:] * (count - len(chunk))))


@dataclass(frozen=True, kw_only=True)
class VideoRows:
    """Each frame's rows follow its timestamp. After the last may come some frames again, whole, and an end row.

    A video with a `Framing` may use fewer rows for a frame than these.
    """

    per_frame: int
    slow_frames: int = 0
    per_slow_frame: int = 0
    end_rows: int = 0

    def trailing(self, frames: int, framing: Framing | None = None) -> int:
        """How many rows follow the last of so many frames."""
        return min(self.slow_frames, frames) * rows_used(framing, self.per_slow_frame) + self.end_rows

    def slow(self, frames: range) -> Indices:
        """Those of a video's frames that come again."""
        count = min(self.slow_frames, len(frames))
        return frames.start + (2 * np.arange(count) + 1) * len(frames) // max(2 * count, 1)

    def sources(self, frames: range, all_frames: int, framing: Framing | None) -> Indices:
        """For one video's rows, their places in the table [pooled frames, end row, whole frames] of all videos."""
        slow, end = self.slow(frames), all_frames * self.per_frame
        whole = slow[:, None] * self.per_slow_frame + np.arange(rows_used(framing, self.per_slow_frame))
        pooled = np.array(frames)[:, None] * self.per_frame + np.arange(rows_used(framing, self.per_frame))
        return np.concatenate([pooled.ravel(), end + self.end_rows + whole.ravel(), end + np.arange(self.end_rows)])
