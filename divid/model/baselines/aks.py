"""AKS (Tang et al., 2025): frames are chosen before the language model, for their relevance and to cover the video."""

import numpy as np
from numpy.typing import ArrayLike

from divid.model.baselines.budget import Budgeted
from divid.model.batch import Sequence

_STANDS_OUT = 0.8  # Both are the authors' values.
_DEEPEST = 5


class AKS(Budgeted):
    """The language model is Full's. `inference/chosen_video.py` scores the frames, and gives it the chosen ones."""

    chooses_frames = True

    def frames_read(self) -> int:
        return max(round(self.share * super().frames_read()), 1)

    def check_call(self, sequences: list[Sequence], *, learning: bool) -> None:
        super().check_call(sequences, learning=learning)
        if (given := max(len(sequence.frames) for sequence in sequences)) > (most := self.frames_read()):
            raise ValueError(
                f"framework 'aks' runs on the {most} frames that it chooses for a question, and was given {given}; "
                "ask through divid.load(...).open(video), or give it only so many"
            )


def choose_frames(relevance: ArrayLike, count: int) -> list[int]:
    """`count` frames in time order. A stretch takes its best if they stand out, and else gives each half a half.

    The authors' code rounds each stretch's share down, which can leave none. Here no place is lost: a stretch with
    one place is not split, and an odd place goes to the half with the better frame.
    """
    scores = np.asarray(relevance, np.float64)
    scores = (scores - scores.min()) / (np.ptp(scores) or 1)

    def choose(first: int, stop: int, places: int, depth: int) -> list[int]:
        own, middle = scores[first:stop], (first + stop) // 2
        best = np.argsort(-own, kind="stable")
        if not 1 < places < len(own) or depth == _DEEPEST or own[best[:count]].mean() - own.mean() > _STANDS_OUT:
            return sorted((first + best[:places]).tolist())
        early = places // 2 + int(places % 2 and first + best[0] < middle)
        return choose(first, middle, early, depth + 1) + choose(middle, stop, places - early, depth + 1)

    return choose(0, len(scores), count, 0)
