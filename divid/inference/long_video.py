"""A video that is too long for one set of frames. Each question gets its own."""

import warnings
from collections.abc import Callable
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from divid.hub.errors import ModelError
from divid.inference.answer import Answer
from divid.inference.encoded_video import EncodedVideo
from divid.inference.per_question import PerQuestionVideo
from divid.inference.video import Video
from divid.model.loading import Loaded
from divid.model.running import unwrapped
from divid.progress import progress
from divid.searching.index import Index, Profile
from divid.searching.passages import passages
from divid.storage.files import StrPath
from divid.video.read import frames_at
from divid.video.sampling import within
from divid.video.types import Clip, Reel, Seconds

LONG_S, _FAR_APART_S = 300, 10
_MOST_PASSAGES, _FEWEST_FRAMES_A_PASSAGE = 4, 4
_NEAR_THE_BEST = 3  # in logits
_REPEAT_S = 1e-5  # Between a picture and its repeat. Times must rise.


class LongVideo(PerQuestionVideo):
    """`times`, `thumbnails` and `save` are those of the even spread, which is encoded only if they are used."""

    def __init__(
        self,
        owner: Loaded,
        index: Index,
        window: tuple[float, float],
        even: Clip,
        encode: Callable[[Clip], EncodedVideo],
    ) -> None:
        self._belong_to(owner)
        self._index, self._window, self._even, self._encode = index, window, even, encode
        self._reel = index.reel
        self._pictures: dict[float, NDArray[np.uint8]] = {}  # The thumbnail of each frame that an answer has seen.

    @cached_property
    def _encoded(self) -> EncodedVideo:  # type: ignore[override]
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

    def save(self, path: StrPath) -> None:
        lost = "so questions about the reopened video will not get frames of their own"
        warnings.warn(
            f"{path}: holds only an even spread, {lost}; open the video with cache=True instead", stacklevel=2
        )
        super().save(path)

    def _seen_for(self, text: str, before: str | None = None) -> Video:
        with self._running():
            try:
                clip, peaks = self._choose([text] if before is None else [text, before])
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

    def _choose(self, texts: list[str]) -> tuple[Clip, Seconds]:
        """Where a frame is two pictures, each is shown twice: its neighbour may be minutes away."""
        repeats = unwrapped(self._owner.model).tower.geometry.pictures
        index, (_, height, width, _) = self._index, self._even.frames.shape
        with progress("Indexing", 1) as advance:
            profile, *before = index.profiles(index.matcher.embed_texts(texts), advance, self._window)
        moments, peaks = focused(profile, *self._window, max(len(self._even.times) // repeats, 1), *before)
        clip = frames_at(self._reel, moments, (height, width))
        index.check_unchanged()
        times, each_once = np.unique(clip.times, return_index=True)
        later = _REPEAT_S * np.arange(repeats)
        return Clip(
            clip.frames[each_once.repeat(repeats)], (times[:, None] + later).ravel(), clip.duration
        ), peaks + later[-1]


def too_sparse(reel: Reel, start: float, end: float, count: int) -> str | None:
    """The complaint, if `count` evenly spread frames would miss most of what happens in this window."""
    shown = within(reel.times, start, end)
    if are_far_apart(count, end - start) and shown.stop - shown.start > count:
        return f"{reel.name}: {count} frames would fall {(end - start) / count:.0f} s apart"
    return None


def are_far_apart(count: int, seconds: float) -> bool:
    """Whether a window this long gets other frames for each question."""
    return seconds > LONG_S and seconds / count > _FAR_APART_S


def focused(
    profile: Profile, start: float, end: float, count: int, before: Profile | None = None
) -> tuple[Seconds, Seconds]:
    """At most `count` rising moments from `start` to `end`, half of them in the best passages; and those peaks.

    The best passage of the question `before` stays among them, since a follow-up may only call its subject "it".
    """
    step, share = profile.step, (count + 1) // 2
    most = min(max(share // _FEWEST_FRAMES_A_PASSAGE, 1), _MOST_PASSAGES)
    found = list(islice(passages(profile), most))
    found = [passage for passage in found if passage.logit > found[0].logit - _NEAR_THE_BEST]
    if before is not None and share >= 2 * _FEWEST_FRAMES_A_PASSAGE:
        kept = next(passages(before))
        found = found if any(one.start <= kept.peak <= one.end for one in found) else [*found[: most - 1], kept]
    peaks = np.array([passage.peak for passage in found])
    moments = [start + (np.arange(count - share) + 0.5) * (end - start) / max(count - share, 1)]
    for passage, peak, frames in zip(found, peaks, np.array_split(range(share), len(found)), strict=True):
        # The first and the last lie just outside, so that a span in the passage has near neighbours to end at.
        around = np.linspace(passage.start - step / 2, passage.end + step / 2, len(frames))
        inner = around[1:-1] if len(around) > 2 else around
        inner[np.abs(inner - peak).argmin()] = peak
        moments.append(around)
    return np.unique(np.concatenate(moments).clip(start, np.nextafter(end, start))), peaks
