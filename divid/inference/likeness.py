"""Scores for all frames from those of a few: a Gaussian process over how alike the coarse frames look."""

from collections.abc import Sequence

import torch
from torch import Tensor

_NOISE = 0.02  # The share of a score's variance that looks do not explain.
_OFFSET = 4  # The variance of a level that all frames share.


class Likeness:
    """Nothing here depends on a query, so all queries share the frames that are seen in full."""

    def __init__(self, looks: Tensor) -> None:
        """`looks` is [frames, width]."""
        distances = torch.cdist(looks.double(), looks.double(), compute_mode="donot_use_mm_for_euclid_dist").square()
        typical = distances[distances > 0].mean() if distances.any() else 1
        self._kernel = (-distances / typical).exp()

    def most_telling(self, count: int, first: Sequence[int] = ()) -> list[int]:
        """At most `count` frames: the `first`, then each that those before it say least about, like a brief event."""
        rest, chosen = self._kernel.clone(), list[int]()
        left = torch.ones(len(rest), dtype=torch.bool)
        while len(chosen) < count and left.any():
            least_known = int(rest.diagonal().masked_fill(~left, -1).argmax())
            chosen.append(frame := next((frame for frame in first if left[frame]), least_known))
            rest -= rest[frame].outer(rest[frame]) / (rest[frame, frame] + _NOISE)
            left &= self._kernel[frame] < 1
        return sorted(chosen)

    def spread(self, frames: Sequence[int], scores: Sequence[float]) -> list[float]:
        """Every frame's score, given those of `frames`. These, and frames that look the same, keep theirs."""
        known, rows = torch.tensor(scores, dtype=torch.float64), self._kernel[list(frames)]
        covariance = rows[:, list(frames)] + _OFFSET + _NOISE * torch.eye(len(known))
        inferred = known.mean() + torch.linalg.solve(covariance, known - known.mean()) @ (rows + _OFFSET)
        likeness, nearest = rows.max(0)
        return torch.where(likeness == 1, known[nearest], inferred).tolist()
