"""Verdicts on all frames from those on a few: a Gaussian process over how alike the frames look."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Variances of a verdict: of a level that all of a video's frames share, of what a frame's look adds, and of the rest.
_LEVEL, _LOOK, _NOISE = 2.5, 2.0, 0.03
_MISLEADING = 0.5  # The standard deviation of how far the expected differences between frames come true.


class Belief:
    """What is known and inferred of one query's verdicts.

    Attributes:
        verdicts: By the frames that were asked.
        known: Whether each frame was asked, or looks just like one that was.
    """

    def __init__(self, looks: Floats, expected: Floats) -> None:
        self._looks, self._factors = looks, list[Floats]()
        self._inferred = expected.astype(np.float32)
        self._slope = _MISLEADING * (self._inferred - np.median(self._inferred))
        self._variance = _LEVEL + _LOOK + self._slope**2
        self._exact = np.zeros(len(looks), np.float32)
        self.verdicts: dict[int, float] = {}
        self.known = np.zeros(len(looks), bool)

    @property
    def mean(self) -> Floats:
        return np.where(self.known, self._exact, self._inferred)

    @property
    def deviation(self) -> Floats:
        return np.where(self.known, 0, np.sqrt(self._variance.clip(0)))

    def learn(self, frame: int, verdict: float) -> None:
        """One more step of a Cholesky factorisation, so its cost is linear in the number of frames."""
        distances = _distances(self._looks, frame)
        shared = _LEVEL + _LOOK * np.exp(-distances) + self._slope * self._slope[frame]
        shared -= sum(factor * factor[frame] for factor in self._factors)
        deviation = np.sqrt(max(shared[frame], 0) + _NOISE)
        self._factors.append(factor := (shared / deviation).astype(np.float32))
        self._inferred += factor * (verdict - self._inferred[frame]) / deviation
        self._variance -= factor**2
        self._exact[distances == 0], self.known[distances == 0], self.verdicts[frame] = verdict, True, verdict


def most_telling(looks: Floats, count: int) -> list[int]:
    """At most `count` frames: the most typical, and then each that those before it say least about."""
    belief = Belief(looks, np.zeros(len(looks), np.float32))
    belief.learn(int(np.square(looks - looks.mean(0)).sum(1).argmin()), 0)
    while len(belief.verdicts) < count and not belief.known.all():
        belief.learn(int(np.where(belief.known, -1, belief.deviation).argmax()), 0)
    return list(belief.verdicts)


def _distances(looks: Floats, frame: int) -> Floats:
    """Squared, and exactly 0 for a frame that repeats this one."""
    return np.concatenate(
        [np.square(part - looks[frame]).sum(1) for part in np.array_split(looks, 1 + len(looks) // 512)]
    )
