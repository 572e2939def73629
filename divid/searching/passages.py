"""From a profile to the stretches of time in which a text matches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from divid.searching.encoder import Floats
from divid.searching.index import Profile
from divid.video.types import Seconds

_SURE = -3.0  # A logit that a wrong frame hardly ever reaches. Moments above it are never parted.
_LIKELY = -5.3  # From here on the index alone would say yes.
_SURROUNDINGS_S, _BACKGROUND = 60, 0.1  # The background is this quantile of the moments so near.
_BRIDGED_S = 2  # A short video has denser frames, which must not part what a long one's would join.
_SHARP_S = 0.5
_PEAKS_TRIED, _WORTH_TRYING = 4, 2.0  # A lower peak is tried if those before it fell this far below its logit.


@dataclass(frozen=True, kw_only=True)
class Passage:
    """The moments around a peak that match better than `level`."""

    start: float
    end: float
    peak: float  # when it matches best
    logit: float  # how well it matches then
    level: float


def passages(profile: Profile, floor: float = -math.inf) -> Iterator[Passage]:
    """Those that peak at `floor` or higher, best first. Each ends halfway from its peak down to its background."""
    logits, step = profile.logits, profile.step
    reach, taken = math.ceil(_SURROUNDINGS_S / step), np.zeros(len(logits), bool)
    dip = max(int(_BRIDGED_S / step), 1)
    high = np.flatnonzero(logits >= floor)
    for peak in high[np.argsort(-logits[high], kind="stable")].tolist():
        if taken[max(peak - 1, 0) : peak + 2].any():
            taken[peak] = True
            continue
        around = logits[max(peak - reach, 0) : peak + reach + 1]
        level = min(float(logits[peak] + np.quantile(around, _BACKGROUND)) / 2, _SURE)
        if len(around) > reach and np.median(around) > _LIKELY:  # It lasts so long that it is its own background.
            level = min(level, _LIKELY - 1)
        first, last = peak - _run(logits[peak::-1], level, dip), peak + _run(logits[peak:], level, dip)
        if taken[first : last + 1].any():  # It is a shoulder of a better passage.
            taken[peak] = True
            continue
        taken[first : last + 1] = True
        start, middle, end = (profile.start + steps * step for steps in (first, peak + 0.5, last + 1))
        yield Passage(start=start, end=min(end, profile.end), peak=middle, logit=float(logits[peak]), level=level)


def _run(logits: Floats, level: float, dip: int) -> int:
    """How many moments after the first reach `level`. Up to `dip` in a row that do not are bridged."""
    last = 0
    for index in range(1, len(logits)):
        if logits[index] >= level:
            last = index
        elif index - last > dip:
            break
    return last


def confirmed(passage: Passage, profile: Profile, logits_at: Callable[[Seconds], Floats]) -> Passage:
    """With the peak that a frame just before or after it bears out best. The best of many frames is often a fluke."""
    gap, own = min(profile.step / 4, _SHARP_S), profile.within(passage.start + 1e-6, passage.end - 1e-6)
    best = replace(passage, logit=-math.inf)
    for index in np.argsort(-own.logits, kind="stable")[:_PEAKS_TRIED]:
        if (logit := float(own.logits[index])) > best.logit + _WORTH_TRYING:
            peak = float(own.moments[index])
            logit = min(logit, float(logits_at(peak + np.array([-gap, gap])).max()))
            best = replace(passage, peak=peak, logit=logit) if logit > best.logit else best
    return best


def sharpened(passage: Passage, profile: Profile, logits_at: Callable[[Seconds], Floats]) -> Passage:
    """Each end lies between a moment that matches and one that does not. Halve that gap until it is small."""
    ends, half = np.array([passage.start, passage.end]), np.array([profile.step, -profile.step]) / 2
    inside, outside = ends + half, (ends - half).clip(profile.start, profile.end)
    if (at_edge := abs(outside - ends) < profile.step / 4).any():  # Nobody has looked at the video's edges yet.
        inside = np.where(at_edge & (logits_at(outside) >= passage.level), outside, inside)
    while (open_ := abs(inside - outside) > _SHARP_S).any():
        matches = logits_at(middle := (inside + outside) / 2) >= passage.level
        inside, outside = np.where(open_ & matches, middle, inside), np.where(open_ & ~matches, middle, outside)
    start, end = ((inside + outside) / 2).tolist()
    return replace(passage, start=start, end=end)
