"""Which frames a question sees in full, from how it attends to the coarse ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_STANDS_OUT = 0.4  # Of the attention on an average frame. Questions about a whole video seldom add more to one.


def shortlist(
    votes: NDArray[np.float32], neutral: NDArray[np.float32], same_as: Sequence[int], count: int
) -> list[int]:
    """At most `count` frames: those that the question singles out, then others as far as can be from all chosen.

    Attention favours frames by their place, so only what a question adds to a neutral one's counts. A question about
    the whole video adds little to any one frame, and its shortlist spreads out.

    Args:
        votes: [layers, frames]: the question's attention on each frame.
        neutral: The same for the neutral question.
        same_as: Frames with the same value look the same, so a second of them is taken only for want of others.
    """
    frames, total = np.arange(len(same_as)), neutral.sum(0).mean()
    excess = (votes - neutral).sum(0) / total
    excess -= np.median(excess)
    chosen, looks = list[int](), np.asarray(same_as)
    while len(chosen) < min(count, len(frames)):
        unseen = ~np.isin(looks, looks[chosen])
        free = frames[unseen if unseen.any() else ~np.isin(frames, chosen)]
        if excess[free].max() > _STANDS_OUT:
            chosen.append(int(free[excess[free].argmax()]))
        else:
            # The video's ends count as mirrors, so that the choice falls in the middle of a stretch.
            distances = [2 * free + 1, 2 * (len(frames) - free) - 1, *(abs(free - frame) for frame in chosen)]
            chosen.append(int(free[np.min(distances, axis=0).argmax()]))
    return sorted(chosen)
