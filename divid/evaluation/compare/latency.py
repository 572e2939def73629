"""Rivals that take as long as Divid does: the source on fewer frames, and AKS."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

from divid.evaluation.candidate import seeded
from divid.evaluation.compare.methods import Workload
from divid.inference.model import VideoModel
from divid.timing import model_clock
from divid.video.types import Clip

_TRIES, _NEAR_ENOUGH = 4, 0.04


class Timer:
    """The mean latency of some questions, which is what the rivals are matched on."""

    def __init__(self, asked: Sequence[Workload], max_new_tokens: int, encoder: str | None) -> None:
        self._asked, self._most, self._encoder = asked, max_new_tokens, encoder

    def frames_within(self, ours: VideoModel, full: VideoModel, aks: Callable[[int], VideoModel] | None) -> list[int]:
        """How many frames `full` reads in the time that `ours` takes; and how many AKS keeps, if it is given."""
        most, target = full.model.method.frames_read(), self._latency(ours)
        counts = [nearest_count(partial(self._latency, full), target, most)]
        if aks is not None:
            counts.append(nearest_count(lambda frames: self._latency(aks(frames)), target, most))
        return counts

    def _latency(self, loaded: VideoModel, frames: int | None = None) -> float:
        reader, seconds = loaded.processor.reader, list[float]()
        for whole, question in self._asked:
            clip = reader.read(whole, frames * reader.geometry.pictures if frames else len(whole.times))
            with seeded(loaded.model.device):
                if not seconds:  # What is done once is not timed.
                    self._ask(loaded, Clip(clip.frames[:1], clip.times[:1], clip.duration), question)
                seconds.append(model_clock(loaded.model.device)(partial(self._ask, loaded, clip, question)))
        return mean(seconds)

    def _ask(self, loaded: VideoModel, clip: Clip, question: str) -> None:
        loaded.open_clip(clip, encoder=self._encoder).ask(question, max_new_tokens=self._most)


def nearest_count(latency: Callable[[int], float], target: float, most: int) -> int:
    """Of the frame counts that a short search tries, the one whose `latency` comes nearest to `target`.

    It gives only a count that it has timed, because a tower that skips unchanged frames follows no straight line.
    """
    timed, count = dict[int, float](), max(most // 3, 1)
    while count not in timed and len(timed) < _TRIES:
        timed[count] = latency(count)
        if abs(timed[count] - target) <= _NEAR_ENOUGH * target:
            break
        (a, at_a), (b, at_b), *_ = *sorted(timed.items(), key=lambda pair: abs(pair[1] - target)), (0, 0.0)
        slope = max((at_b - at_a) / (b - a), 1e-9)
        count = min(max(round(a + (target - at_a) / slope), 1), most)
    return min(timed, key=lambda count: abs(timed[count] - target))
