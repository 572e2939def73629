"""A video that is too long for one set of frames. Each question gets its own."""

import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from divid.hub.errors import ModelError
from divid.inference.answer import Answer
from divid.inference.encoded.encoding import Encoded
from divid.inference.focus import focused
from divid.inference.per_question import PerQuestionVideo
from divid.inference.video import Owner, Video
from divid.model.running import unwrapped
from divid.progress import progress
from divid.searching.index import Index
from divid.video.read import frames_at
from divid.video.types import Clip, Seconds

_REPEAT_S = 1e-5  # Between a picture and its repeat. Times must rise.


class LongVideo(PerQuestionVideo):
    """`times`, `thumbnails` and `save` are those of the even spread, which is encoded only if they are used."""

    def __init__(
        self, owner: Owner, index: Index, window: tuple[float, float], even: Clip, encode: Callable[[Clip], Encoded]
    ) -> None:
        self._belong_to(owner)
        self._index, self._window, self._even, self._encode = index, window, even, encode
        self._reel = index.reel
        self._pictures: dict[float, NDArray[np.uint8]] = {}  # The thumbnail of each frame that an answer has seen.

    @cached_property
    def _encoded(self) -> Encoded:  # type: ignore[override]
        with self._running():
            return self._encode(self._even)

    @property
    def duration(self) -> float:
        return self._even.duration

    @property
    def window(self) -> tuple[float, float]:
        return self._window

    def thumbnails_of(self, answer: Answer) -> NDArray[np.uint8]:
        return np.stack([self._pictures[time] for time in answer.times])

    def _seen_for(self, text: str) -> Video:
        with self._running():
            try:
                clip, peaks = self._choose(text)
            except ModelError:
                raise
            except (OSError, ValueError) as error:
                advice = "keep the file as it is while you ask"
                warnings.warn(f"this question sees only an even spread ({error}); {advice}", stacklevel=1)
                clip, peaks = self._even, np.zeros(0)
            video = Video(self._owner, self._encode(clip))
        video._likely = sorted({max(int(np.searchsorted(video.times, peak, "right")) - 1, 0) for peak in peaks})
        self._pictures.update(zip(video.times, video.thumbnails, strict=True))
        return video

    def _choose(self, text: str) -> tuple[Clip, Seconds]:
        """Where a frame is two pictures, each is shown twice: its neighbour may be minutes away."""
        repeats = unwrapped(self._owner.model).tower.pictures
        index, (_, height, width, _) = self._index, self._even.frames.shape
        with progress("Indexing", 1) as advance:
            (profile,) = index.profiles(index.matcher.embed_texts([text]), advance, self._window)
        moments, peaks = focused(profile, *self._window, max(len(self._even.times) // repeats, 1))
        clip = frames_at(self._reel, moments, (height, width))
        times, each_once = np.unique(clip.times, return_index=True)
        later = _REPEAT_S * np.arange(repeats)
        return Clip(
            clip.frames[each_once.repeat(repeats)], (times[:, None] + later).ravel(), clip.duration
        ), peaks + later[-1]
