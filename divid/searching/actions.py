"""Actions that have a direction, such as sitting down.

A model that is asked about one frame says yes to "sits down" for anyone who sits. Shown three frames in their order,
the default model does no better, and cannot tell them from the same frames backwards. So the direction comes from the
order of the single frames' scores: they must rise.
"""

import re

import numpy as np

from divid.searching.likeness import Floats
from divid.video.types import Seconds

_WINDOW_S = 4.0  # The earlier state is looked for so long before the later one.
_CHANGE = re.compile(
    r"\b((sits?|sat|lies?|lays?|kneels?|bends?|crouch(es)?|squats?) (back )?(down|over)"
    r"|(stands?|stood|standing|gets?|getting|got|sits?|wakes?|waking) (back )?up"
    r"|(picks?|picking|puts?|putting|takes?|taking|turns?|turning|switch(es|ing)?) (\w+ ){0,2}(up|down|off|out|away)"
    r"|(puts?|putting|turns?|turning|switch(es|ing)?) on"
    r"|falls|fell|fall (down|over)|opens|closes|shuts|enters|raises|lowers|lifts)\b",
    re.IGNORECASE,
)


def is_a_change(query: str) -> bool:
    """Whether the query has one of the common English verbs that lead from one state to another."""
    return _CHANGE.search(query) is not None


def rise(odds: Floats, times: Seconds, frames: range) -> float:
    """The most that the log-odds gain from a frame to a later one of `frames`, within a short window."""
    firsts = np.minimum(np.searchsorted(times, times[frames] - _WINDOW_S), np.maximum(np.array(frames) - 1, 0))
    return max(float(odds[last] - odds[first : last + 1].min()) for first, last in zip(firsts, frames, strict=True))
