"""Choosing a long video's frames for one question: the passages that it finds, and an even spread."""

from itertools import islice

import numpy as np

from divid.searching.index import Profile
from divid.searching.passages import passages
from divid.video.sampling import within
from divid.video.types import Reel, Seconds

LONG_S, _FAR_APART_S = 300, 10
_MOST_PASSAGES, _FEWEST_FRAMES_A_PASSAGE = 4, 4
_NEAR_THE_BEST = 3  # in logits


def too_sparse(reel: Reel, start: float, end: float, count: int) -> str | None:
    """The complaint, if `count` evenly spread frames would miss most of what happens in this window."""
    shown, gap = within(reel.times, start, end), (end - start) / count
    if end - start > LONG_S and gap > _FAR_APART_S and shown.stop - shown.start > count:
        return f"{reel.name}: {count} frames would fall {gap:.0f} s apart"
    return None


def focused(profile: Profile, start: float, end: float, count: int) -> tuple[Seconds, Seconds]:
    """At most `count` rising moments from `start` to `end`, half of them in the best passages; and those peaks."""
    step, share = profile.step, (count + 1) // 2
    most = min(max(share // _FEWEST_FRAMES_A_PASSAGE, 1), _MOST_PASSAGES)
    found = list(islice(passages(profile), most))
    found = [passage for passage in found if passage.logit > found[0].logit - _NEAR_THE_BEST]
    peaks = np.array([passage.peak for passage in found])
    moments = [start + (np.arange(count - share) + 0.5) * (end - start) / max(count - share, 1)]
    for passage, peak, frames in zip(found, peaks, np.array_split(range(share), len(found)), strict=True):
        # The first and the last lie just outside, so that a span in the passage has near neighbours to end at.
        around = np.linspace(passage.start - step / 2, passage.end + step / 2, len(frames))
        inner = around[1:-1] if len(around) > 2 else around
        inner[np.abs(inner - peak).argmin()] = peak
        moments.append(around)
    return np.unique(np.concatenate(moments).clip(start, np.nextafter(end, start))), peaks
