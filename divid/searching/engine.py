"""Finding the moments at which a query happens. `search`, `ground` and a long video's choice of frames all use this.

An encoder's logit is cheap, and known for every frame. The model's verdict is far more reliable, but takes a second a
frame. So the model is asked about a few frames, one after the other, and the other verdicts are inferred from those.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from divid.searching.actions import is_a_change, rise
from divid.searching.calibration import Weights
from divid.searching.likeness import Belief, Floats, most_telling
from divid.video.types import Seconds

_CLIP_FRAMES = 32  # Weights are fitted on clips of so many frames.
# The best of more frames is more often a fluke, above all where the encoder doubts. So each e-fold of frames beyond a
# clip's costs this much of a verdict, for each logit by which the encoder's lies below that of a sure match.
_FLUKES, _SURE_LOGIT = 0.115, 0.5
_LANDMARKS = 10  # So many frames that differ most are preferred, so that queries share their work in the vision tower.
_TRIES, _LOOKS = 5, 5  # In a clip: frames that may be asked in vain whether it happens, and then to learn when.
_LEAD_S = 0.75
_NEVER = -20.0
_WHEN = re.compile(
    r"when (?:does|do|did|is|are|was|were|can)(?: there| (?:we|you|i) see)? (.+?)"
    r"(?: (?:first )?(?:appear|show up|happen|(?:be )?(?:seen|shown|visible)|in view|on (?:the )?screen))?"
    r"(?: in (?:the|this) (?:video|clip))?\s*\??",
    re.IGNORECASE,
)
_PLAIN_NOUN = re.compile(r"\s*((an?|the|some) )?[a-z-]+\W*", re.IGNORECASE)
_HOPE, _LAST_HOPE = 1.5, 3.0  # Standard deviations: the surprises that make a frame worth asking when, and whether.


@dataclass(frozen=True)
class Footage:
    """A video's frames, as the engine knows them.

    Attributes:
        edges: Frame i stands for the time from `edges[i]` to `edges[i + 1]`.
        looks: [frames, width]. Frames get alike verdicts where these rows are less than about 1 apart.
    """

    edges: Seconds
    looks: Floats

    @classmethod
    def of_frames(cls, times: list[float], start: float, end: float, looks: Floats) -> "Footage":
        """Each frame reaches halfway to its neighbours."""
        return cls(np.array([start, *(max((a + b) / 2, start) for a, b in pairwise(times)), end]), looks)

    @property
    def times(self) -> Seconds:
        return (self.edges[:-1] + self.edges[1:]) / 2


@dataclass(frozen=True, kw_only=True)
class Moment:
    """One occurrence: its frames, the best of them, and the log-odds that it shows the query."""

    frames: range
    peak: int
    odds: float

    @property
    def score(self) -> float:
        return (1 + math.tanh(self.odds / 2)) / 2

    def span(self, footage: Footage) -> tuple[float, float]:
        return float(footage.edges[self.frames.start]), float(footage.edges[self.frames.stop])


@dataclass(frozen=True, kw_only=True)
class Found:
    """What is known of one query in one video.

    Attributes:
        odds: For each frame, the log-odds that it shows the query.
        verdicts: The model's, by the frames that it was asked about.
        moments: Best first.
    """

    odds: Floats
    verdicts: dict[int, float]
    moments: list[Moment]

    @classmethod
    def nowhere(cls, frames: int) -> "Found":
        """For a query that can only be heard."""
        return cls(odds=np.full(frames, _NEVER, np.float32), verdicts={}, moments=[])


def described(query: str) -> str:
    """What a frame must show. That is the query itself, unless it is a question such as "When does a bird appear?"."""
    match = _WHEN.fullmatch(query.strip())
    return match[1] if match else query


def find(
    query: str,
    footage: Footage,
    logits: Floats | None,
    ask: Callable[[int], float] | None,
    weights: Weights,
    *,
    min_score: float = 0.5,
    top: int | None = None,
    best_guess: bool = False,
) -> Found:
    """Every occurrence of `query`, or none.

    Args:
        logits: The encoder's for each frame, if there is an encoder.
        ask: Gives the model's logit of yes against no on one frame, if there is a model.
        weights: For just those two.
        top: Stop once so many occurrences are certain.
        best_guess: Whether the query is known to occur, so that the likeliest moment counts however unlikely it is.
    """
    count = len(footage.looks)
    logits = np.zeros(count, np.float32) if logits is None else logits
    excess = max(math.log(count / _CLIP_FRAMES), 0)
    prior: Floats = np.float32(weights.logit) * logits + np.float32(weights.offset)
    discount = partial(_discounted, excess * _FLUKES * (weights.verdict or 1) * (_SURE_LOGIT - logits).clip(0))
    least = math.log(min_score / (1 - min_score)) if 0 < min_score < 1 else math.copysign(math.inf, min_score - 0.5)
    rule = Rule(query, footage, weights, least, best_guess)
    if ask is None:
        return Found(odds=(odds := discount(prior)), verdicts={}, moments=rule.moments(odds, odds)[:top])

    belief = Belief(footage.looks, weights.expected_verdict + weights.verdict_per_logit * logits)
    landmarks = most_telling(footage.looks, _LANDMARKS)
    tries, looks = _TRIES + round(1.5 * excess), _LOOKS + round(3 * excess)
    for frame in landmarks if not logits.any() else ():  # Nothing else tells where to begin.
        belief.learn(frame, ask(frame))
    while True:
        plain, doubt = prior + weights.verdict * belief.mean, abs(weights.verdict) * belief.deviation
        odds, certain = discount(plain), discount(np.where(belief.known, plain, -np.inf))
        moments, open_ = rule.moments(odds, certain, is_final=False), ~belief.known
        if top is not None and len(moments) >= top and count > _CLIP_FRAMES:
            break
        inside, sure = np.zeros(count, bool), [moment for moment in moments if moment.odds >= least]
        for moment in sure:
            inside[moment.frames] = True
        # Is there a further occurrence? With none so far, even a frame that might be one is worth a try.
        level = rule.level(float(certain.max()))
        hope = np.where(open_ & ~inside, odds if sure else discount(plain + _LAST_HOPE * doubt), -np.inf)
        if tries > 0 and (worth := hope > (max(level, least) if sure else level if best_guess else least)).any():
            promise = odds if sure or not belief.verdicts else discount(plain + doubt)
            belief.learn(frame := int(np.where(worth, promise, -np.inf).argmax()), ask(frame))
            tries -= discount(prior + weights.verdict * belief.mean)[frame] < max(level, least)
            continue
        # When does it begin and end? Ask where that is least certain.
        unsure = np.where(open_, _HOPE * doubt - np.abs(odds - rule.reach(level)), -np.inf)
        if excess < 1:
            unsure[~np.isin(np.arange(count), landmarks)] = -np.inf
        if not (moments and looks > 0 and unsure.max() > 0):
            break
        belief.learn(frame := int(unsure.argmax()), ask(frame))
        looks -= 1
    return Found(odds=odds, verdicts=belief.verdicts, moments=rule.moments(odds, certain)[:top])


def _discounted(cost: Floats, odds: Floats) -> Floats:
    """Each frame's log-odds less its `cost`, which is halved as far as a neighbouring frame bears it out."""
    around = np.pad(odds, 1, constant_values=-np.inf)
    return np.maximum(odds - cost, np.minimum(odds, np.maximum(around[:-2], around[2:])) - cost / 2)


@dataclass(frozen=True)
class Rule:
    """From each frame's log-odds to occurrences: the runs of frames that are nearly as good as the best."""

    query: str
    footage: Footage
    weights: Weights
    least: float = 0.0  # the log-odds that an occurrence needs
    best_guess: bool = False

    def level(self, best: float) -> float:
        """The log-odds from which a frame belongs to an occurrence, given the best frame's."""
        return min(best - self.weights.drop, self.weights.sure + self.least if self.least > -math.inf else math.inf)

    def reach(self, level: float) -> float:
        """The log-odds down to which an occurrence goes on, if it needs a frame at this level.

        A frame that shows only a part of a longer query gets a mild yes too. A plain noun has no parts.
        """
        return min(level, max(self.least, 0)) if _PLAIN_NOUN.fullmatch(self.query) else level

    def moments(self, odds: Floats, certain: Floats, *, is_final: bool = True) -> list[Moment]:
        """Best first. Each rests on the `certain` log-odds, which are -inf where a verdict is only inferred."""
        if certain.max() == -np.inf:
            return []
        reach, moments = self.reach(level := self.level(float(certain.max()))), []
        # A dip parts two occurrences only if it is deep.
        bounds = np.flatnonzero(np.diff(odds >= reach - self.weights.dip, prepend=False, append=False))
        for first, stop in bounds.reshape(-1, 2).tolist():
            peak = first + int(certain[first:stop].argmax())
            if certain[peak] >= level:
                high = first + np.flatnonzero(odds[first:stop] >= reach)
                moment = Moment(frames=range(int(high[0]), int(high[-1]) + 1), peak=peak, odds=float(certain[peak]))
                moments.append(self._in_its_direction(moment, odds, is_final) if is_a_change(self.query) else moment)
        moments.sort(key=lambda moment: -moment.odds)
        return [moment for moment in moments if moment.odds >= self.least] or moments[: self.best_guess]

    def _in_its_direction(self, moment: Moment, odds: Floats, is_final: bool) -> Moment:
        """A change is no likelier than the rise that leads to it, and begins a little before its result shows."""
        times = self.footage.times
        first = int(np.searchsorted(times, self.footage.edges[moment.frames.start] - _LEAD_S))
        most = rise(odds, times, moment.frames) - self.weights.drop / 2
        # With nothing before it, a steeper fall after it marks the opposite change. Early on, any moment may start so.
        if is_final and moment.frames.start == 0:
            mirrored = range(len(odds) - moment.frames.stop, len(odds))
            most = min(most, rise(odds, times, moment.frames) - rise(odds[::-1], -times[::-1], mirrored))
        return replace(moment, frames=range(first, moment.frames.stop), odds=min(moment.odds, most))
