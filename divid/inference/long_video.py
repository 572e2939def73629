"""A video that is too long for one set of frames, or for its whole transcript. Each question gets its own part."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from divid.hub.errors import ModelError
from divid.inference.answer import Answer
from divid.inference.encoded_video import EncodedVideo, thumbnail
from divid.inference.grounding import Finders
from divid.inference.per_question import PerQuestionVideo
from divid.inference.speech import Speech
from divid.inference.video import Video
from divid.model.loading import Loaded
from divid.model.running import unwrapped
from divid.progress import progress
from divid.searching.index import Index
from divid.searching.searcher import Result, Searcher
from divid.storage.files import StrPath
from divid.video.sampling import within
from divid.video.types import Clip, Reel, Seconds

LONG_S, _FAR_APART_S = 300, 10
_MOST_PASSAGES, _FEWEST_FRAMES_A_PASSAGE = 4, 4
_REPEAT_S = 1e-5  # Between a picture and its repeat. Times must rise.


class LongVideo(PerQuestionVideo):
    """`times`, `thumbnails` and `save` are those of the even spread, which is encoded only for the last two.

    With no `index`, every question sees that spread, and only the passages of the transcript are its own.
    """

    def __init__(
        self,
        owner: Loaded,
        finders: Finders,
        index: Index | None,
        window: tuple[float, float],
        even: Clip,
        speech: Speech,
        encode: Callable[[Clip, str], EncodedVideo],
    ) -> None:
        self._belong_to(owner, finders)
        self._index, self._window, self._even, self._speech, self._encode = index, window, even, speech, encode
        self._reel = index and index.reel  # It is opened now, so that a later change to the file is noticed.
        self._pictures: dict[float, NDArray[np.uint8]] = {}  # The thumbnail of each frame that an answer has seen.

    @cached_property
    def _encoded(self) -> EncodedVideo:  # type: ignore[override]
        with self._running():
            return replace(self._encode(self._even, self._speech.text_for()), transcript=self._speech.transcript)

    @property
    def times(self) -> list[float]:
        return list(self._owner.processor.reader.times_of(self._even))

    @property
    def duration(self) -> float:
        return self._even.duration

    @property
    def window(self) -> tuple[float, float]:
        return self._window

    @property
    def nbytes(self) -> int:
        pictures = sum(picture.nbytes for picture in list(self._pictures.values()))
        return self._even.frames.nbytes + pictures + (super().nbytes if "_encoded" in vars(self) else 0)

    def thumbnails_of(self, answer: Answer) -> NDArray[np.uint8]:
        known = all(time in self._pictures for time in answer.times)
        return np.stack([self._pictures[time] for time in answer.times]) if known else self.thumbnails

    def save(self, path: StrPath) -> None:
        lost = "so questions about the reopened video will not get frames and passages of their own"
        warnings.warn(
            f"{path}: holds only an even spread, {lost}; open the video with cache=True instead", stacklevel=2
        )
        super().save(path)

    def _seen_for(self, text: str, before: str | None = None) -> Video:
        texts, clip = [text] if before is None else [text, before], self._even
        with self._running():
            try:
                if self._index is not None:
                    clip = self._frames_for(self._index, *self._find(self._index, texts, None, True))
            except ModelError:
                raise
            except (OSError, ValueError) as error:
                advice = "keep the file as it is while you ask"
                warnings.warn(f"this question sees only an even spread ({error}); {advice}", stacklevel=1)
            video = Video(self._owner, self._encode(clip, self._speech.text_for(" ".join(texts))), self._finders)
        self._pictures.update(zip(video.times, video.thumbnails, strict=True))
        return video

    def _score_frames(self, query: str, best_guess: bool) -> Answer:
        """The whole index is searched. The answer's frames are those that a question would get."""
        if self._index is None:
            return Video._score_frames(self, query, best_guess)
        (result,) = self._find(self._index, [query], self._owner, best_guess)
        checked = result.footage.times[list(result.found.verdicts)]
        moments = np.union1d(focused(result, *self._window, len(self._even.times)), checked)
        clip = self._index.frames_at(moments, (self._even.frames.shape[1], self._even.frames.shape[2]))
        times, first = np.unique(clip.times, return_index=True)
        for time, picture in zip(times.tolist(), clip.frames[first], strict=True):
            self._pictures[time] = thumbnail(torch.tensor(picture).permute(2, 0, 1)).numpy()
        odds = np.interp(moments[first], result.footage.times, result.found.odds).tolist()
        checked_times = np.unique(clip.times[np.isin(moments, checked)]).tolist()
        return self._scored(query, result.spans, times.tolist(), odds, checked_times)

    def _find(self, index: Index, texts: list[str], checker: Loaded | None, best_guess: bool) -> list[Result]:
        searcher = Searcher(index.matcher, checker, self._finders.calibrations)
        with progress("Indexing", 1) as advance:
            top = None if checker else _MOST_PASSAGES
            return searcher.find(index, texts, window=self._window, advance=advance, top=top, best_guess=best_guess)

    def _frames_for(self, index: Index, result: Result, before: Result | None = None) -> Clip:
        """Where a frame is two pictures, each is shown twice: its neighbour may be minutes away."""
        repeats = unwrapped(self._owner.model).tower.geometry.pictures
        _, height, width, _ = self._even.frames.shape
        moments = focused(result, *self._window, max(len(self._even.times) // repeats, 1), before)
        clip = index.frames_at(moments, (height, width))
        times, each_once = np.unique(clip.times, return_index=True)
        later = _REPEAT_S * np.arange(repeats)
        return Clip(clip.frames[each_once.repeat(repeats)], (times[:, None] + later).ravel(), clip.duration)


def too_sparse(reel: Reel, start: float, end: float, count: int) -> str | None:
    """The complaint, if `count` evenly spread frames would miss most of what happens in this window."""
    shown = within(reel.times, start, end)
    if are_far_apart(count, end - start) and shown.stop - shown.start > count:
        return f"{reel.name}: {count} frames would fall {(end - start) / count:.0f} s apart"
    return None


def are_far_apart(count: int, seconds: float) -> bool:
    """Whether a window this long gets other frames for each question."""
    return seconds > LONG_S and seconds / count > _FAR_APART_S


def focused(result: Result, start: float, end: float, count: int, before: Result | None = None) -> Seconds:
    """At most `count` rising moments from `start` to `end`, half of them in the passages that were found.

    The best passage of the question `before` stays among them, since a follow-up may only call its subject "it".
    """
    footage, share = result.footage, (count + 1) // 2 if result.found.moments else 0
    most = min(max(share // _FEWEST_FRAMES_A_PASSAGE, 1), _MOST_PASSAGES)
    found = result.found.moments[:most]
    if before is not None and share >= 2 * _FEWEST_FRAMES_A_PASSAGE:
        kept = before.found.moments[0]
        found = found if any(kept.peak in one.frames for one in found) else [*found[: most - 1], kept]
    moments = [start + (np.arange(count - share) + 0.5) * (end - start) / max(count - share, 1)]
    for one, frames in zip(found, np.array_split(range(share), len(found) or 1), strict=False):
        # The first and the last lie just outside, so that the model sees what comes before and after.
        outside = footage.times[[max(one.frames.start - 1, 0), min(one.frames.stop, len(footage.times) - 1)]]
        around, peak = np.linspace(outside[0], outside[1], len(frames)), footage.times[one.peak]
        inner = around[1:-1] if len(around) > 2 else around
        inner[np.abs(inner - peak).argmin()] = peak
        moments.append(around)
    return np.unique(np.concatenate(moments).clip(start, np.nextafter(end, start)))
