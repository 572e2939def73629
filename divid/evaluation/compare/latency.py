"""Rivals that take as long as Divid does: the source on fewer frames, and AKS."""

from collections.abc import Callable
from functools import partial

from divid.evaluation.candidate import seeded
from divid.inference.model import VideoModel
from divid.timing import model_clock
from divid.video.types import Clip


class Timer:
    """The latency of one question on one clip, which is what the rivals are matched on."""

    def __init__(self, clip: Clip, question: str, max_new_tokens: int, encoder: str | None) -> None:
        self._clip, self._question, self._most, self._encoder = clip, question, max_new_tokens, encoder

    def frames_within(self, ours: VideoModel, full: VideoModel, aks: Callable[[int], VideoModel] | None) -> list[int]:
        """How many frames `full` can read in the time that `ours` takes; and how many AKS can keep, if it is given.

        Latency is close to a straight line in the number of frames, so two measurements give it.
        """
        most = full.model.method.frames_read()
        few, more = max(most // 8, 1), max(most // 3, min(2, most))
        target, at_few, at_more = self._latency(ours), self._latency(full, few), self._latency(full, more)
        slope = max(at_more - at_few, 1e-9) / max(more - few, 1)
        counts = [more + (target - at_more) / slope]
        if aks is not None:
            counts.append(more + (target - self._latency(aks(more))) / slope)
        return [min(max(round(count), 1), most) for count in counts]

    def _latency(self, loaded: VideoModel, frames: int | None = None) -> float:
        reader = loaded.processor.reader
        clip = reader.read(self._clip, frames * reader.geometry.pictures if frames else len(self._clip.times))
        with seeded(loaded.model.device):
            self._ask(loaded, Clip(clip.frames[:1], clip.times[:1], clip.duration))  # What is done once is not timed.
            return model_clock(loaded.model.device)(partial(self._ask, loaded, clip))

    def _ask(self, loaded: VideoModel, clip: Clip) -> None:
        loaded.open_clip(clip, encoder=self._encoder).ask(self._question, max_new_tokens=self._most)
