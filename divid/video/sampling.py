"""Choosing frames by their times."""

import numpy as np

from divid.video.types import Indices, Seconds

TOLERANCE_S = 1e-6  # Far above the error of float64 seconds, far below any frame's length.
_STILL_S = 0.5  # A frame that stays this long is a still.
_SLIVER_S = 0.001  # What rounding a time can leave of a frame.


def on_screen(times: Seconds, moments: Seconds) -> Indices:
    """The frame that a player shows at each moment; before the first frame, the first."""
    return np.maximum(np.searchsorted(times, moments + TOLERANCE_S, side="right") - 1, 0)


def within(times: Seconds, start_s: float, end_s: float, tolerance_s: float = TOLERANCE_S) -> slice:
    """The frames that are on screen at some moment from `start_s` up to `end_s`; at least one."""
    first = max(int(np.searchsorted(times, start_s + tolerance_s, side="right")) - 1, 0)
    return slice(first, max(int(np.searchsorted(times, end_s - tolerance_s)), first + 1))


def spread_evenly(times: Seconds, count: int, start_s: float, end_s: float, *, presampled: bool = False) -> Indices:
    """Cut the window into `count` equal slots and take the frame on screen in the middle of each, none twice."""
    window = within(times, start_s, end_s)
    first, starts = window.start, times[window]
    lengths = np.diff(np.maximum(starts, start_s), append=end_s)
    # A frame that began before the window is left out, unless it is a still or outlasts all the others.
    early = len(starts) > 1 and starts[0] < start_s - TOLERANCE_S
    still = early and starts[1] - starts[0] > _STILL_S - TOLERANCE_S and lengths[0] > _SLIVER_S
    if early and not still and lengths[0] <= lengths[1:].max():
        first, starts, lengths = first + 1, starts[1:], lengths[1:]

    if presampled and len(starts) > 1:  # A clip from a window stops long before its video does.
        end_s = min(end_s, starts[-1] + lengths[:-1].max())
    begin_s = max(start_s, starts[0])
    slot_s = (end_s - begin_s) / count
    if len(starts) <= count and (presampled or (lengths[:-1] >= slot_s / 2).all()):
        return first + np.arange(len(starts))

    middles = begin_s + (np.arange(count) + 0.5) * slot_s
    chosen: list[int] = []
    for middle_s, frame in zip(middles, on_screen(starts, middles), strict=True):
        if not chosen or frame > chosen[-1]:
            chosen.append(frame)
        elif chosen[-1] + 1 < len(starts) and starts[chosen[-1] + 1] < middle_s + slot_s / 2:
            chosen.append(chosen[-1] + 1)  # The middle is taken, but another frame begins in this slot.
    if still and chosen[0] and len(chosen) < count:
        chosen.insert(0, 0)
    return first + np.array(chosen)
