"""Choosing each target's distractors and position from embeddings alone, in time linear in the number of clips."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from divid.tempgcap.recipe import Sub3

_AT_A_TIME = 8  # Clips to compare in one go. The first go of each target is also the report's sample of random pairs.


class Plan(NamedTuple):
    """What `plan_stitches` chose."""

    orders: list[list[int] | str]  # For each clip, the clips of its video in playing order, or why it has none.
    similarities: np.ndarray  # [random pairs, 2]: of their captions, and of their frames.


def plan_stitches(
    text: np.ndarray,
    visual: np.ndarray,
    captions: Sequence[Hashable],
    videos: Sequence[Hashable],
    settings: Sub3,
    random: np.random.Generator,
) -> Plan:
    """Make each clip the target of one video. `text` and `visual` hold a unit row for each clip.

    A target is compared with at most `max_draws` random clips. It never gets one with its caption or from its video.
    """
    pool = _Pool(captions, settings.max_distractor_uses)
    decks: dict[int, list[int]] = {}
    orders: list[list[int] | str] = [""] * len(captions)
    met, pairs = np.empty((len(captions) * _AT_A_TIME, 2), np.float32), 0

    def position(parts: int) -> int:
        """Deal from a shuffled deck of the positions, so that their counts differ by one at most."""
        decks[parts] = decks.get(parts) or random.permutation(parts).tolist()
        return decks[parts].pop()

    for target in random.permutation(len(captions)).tolist():
        wanted = int(random.integers(settings.min_distractors, settings.max_distractors + 1))
        own_text, own_visual = text[target].astype(np.float32), visual[target].astype(np.float32)
        chosen: dict[Hashable, int] = {}
        compared = like_in_text = like_in_frames = 0
        for drawn in pool.draw(settings.max_draws, random):
            others = [each for each in drawn if captions[each] != captions[target] and videos[each] != videos[target]]
            cosines = np.stack([text[others] @ own_text, visual[others] @ own_visual], axis=1)
            if not compared:
                met[pairs : pairs + len(others)], pairs = cosines, pairs + len(others)
            compared += len(others)
            for other, (in_text, in_frames) in zip(others, cosines.tolist(), strict=True):
                if in_text > settings.max_text_similarity:
                    like_in_text += 1
                elif in_frames > settings.max_visual_similarity:
                    like_in_frames += 1
                elif len(chosen) < wanted:
                    chosen.setdefault(captions[other], other)
            if len(chosen) == wanted:
                break
        if len(chosen) < settings.min_distractors:
            orders[target] = (
                f"it found {len(chosen)} of {settings.min_distractors} distractors among {compared} unused clips: "
                f"{like_in_text} had too similar a caption, and {like_in_frames} too similar frames"
            )
            continue
        order = list(chosen.values())
        pool.use(order)
        order.insert(position(len(order) + 1), target)
        orders[target] = order
    return Plan(orders, met[:pairs])


class _Pool:
    """The clips whose captions may still be used. A clip leaves in constant time, by trading places with the last."""

    def __init__(self, captions: Sequence[Hashable], max_uses: int) -> None:
        self.captions, self.size = captions, len(captions)
        self.clips, self.places = np.arange(self.size), np.arange(self.size)
        self.uses_left = dict.fromkeys(captions, max_uses)
        self.clips_of: dict[Hashable, list[int]] = defaultdict(list)
        for clip, caption in enumerate(captions):
            self.clips_of[caption].append(clip)

    def draw(self, limit: int, random: np.random.Generator) -> Iterator[list[int]]:
        """Up to `limit` different clips in random order, a few at a time."""
        drawn = self.clips[random.choice(self.size, min(limit, self.size), replace=False)]
        return (drawn[first : first + _AT_A_TIME].tolist() for first in range(0, len(drawn), _AT_A_TIME))

    def use(self, clips: Sequence[int]) -> None:
        """Count a use of each clip's caption."""
        for caption in (self.captions[clip] for clip in clips):
            self.uses_left[caption] -= 1
            for spent in () if self.uses_left[caption] else self.clips_of[caption]:
                self.size -= 1
                place, last = self.places[spent], self.clips[self.size]
                self.clips[place], self.places[last] = last, place
