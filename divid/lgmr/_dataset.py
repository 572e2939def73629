"""From synopses to examples: each kind of feature comes from the user's files or from an encoder."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from .._files import StrPath
from ..data._samples import SLACK_S
from ..video import probe
from ..video._fingerprint import fingerprint
from ._extraction import TextEncoder, VideoEncoder
from ._feature_files import read_stream, read_texts
from ._features import Example, Text, join_streams
from ._synopses import Synopsis

_STATED_DURATION_SLACK = 0.05  # Published durations are rounded, and copies of a video differ a little.


@dataclass(frozen=True)
class Sources:
    """Where features come from, and how wide they must be. A width of None accepts any."""

    video: Sequence[StrPath] | VideoEncoder
    text: StrPath | TextEncoder
    steps_per_second: float
    video_widths: Sequence[int] | None = None
    text_width: int | None = None


class Examples:
    """The examples of some synopses, made on demand. An error names the line of its synopsis."""

    def __init__(self, synopses: Sequence[Synopsis], sources: Sources) -> None:
        self.synopses, self.sources = synopses, sources
        self._measured: dict[int, tuple[str, float]] = {}
        streams = 1 if isinstance(sources.video, VideoEncoder) else len(sources.video)
        if sources.video_widths is not None and len(sources.video_widths) != streams:
            raise ValueError(
                f"the model takes {len(sources.video_widths)} streams of video features, of widths "
                f"{list(sources.video_widths)}, but {streams} were given; give one folder for each, in that order"
            )
        if not (isinstance(sources.video, VideoEncoder) and isinstance(sources.text, TextEncoder)):
            _check_names(synopses)

    def __len__(self) -> int:
        return len(self.synopses)

    def __getitem__(self, index: int) -> Example:
        synopsis = self.synopses[index]
        streams, start, end = self._video(index)
        video = join_streams(streams)
        if not isinstance(self.sources.video, VideoEncoder):
            video, start, end = _window(video, end, synopsis)
        return Example(video, start, end, self._texts(synopsis), tuple(p.spans for p in synopsis.paragraphs))

    def widths(self) -> tuple[list[int], int]:
        """The widths of the first example's streams, and of its text."""
        return [stream.shape[1] for stream in self._video(0)[0]], self._texts(self.synopses[0])[0].features.shape[1]

    def _video(self, index: int) -> tuple[list[Tensor], float, float]:
        """The streams, and the times between which they lie."""
        synopsis, video, widths = self.synopses[index], self.sources.video, self.sources.video_widths
        with _at(synopsis.where):
            if not isinstance(video, VideoEncoder):
                pairs = zip(video, widths or [None] * len(video), strict=True)
                return [read_stream(folder, synopsis.name, width) for folder, width in pairs], 0.0, _duration(synopsis)
            if index not in self._measured:  # Both read the whole file, which is too slow to do in every epoch.
                self._measured[index] = fingerprint(synopsis.source), _true_duration(synopsis)
            content, duration = self._measured[index]
            start, end = synopsis.start, min(synopsis.end, duration)
            rate, width = self.sources.steps_per_second, widths[0] if widths else None
            return [video.encode(synopsis.source, content, start, end, rate, width)], start, end

    def _texts(self, synopsis: Synopsis) -> tuple[Text, ...]:
        text, width = self.sources.text, self.sources.text_width
        if not isinstance(text, TextEncoder):
            with _at(synopsis.where):
                return read_texts(text, synopsis.name, [paragraph.id for paragraph in synopsis.paragraphs], width)
        for paragraph in synopsis.paragraphs:
            if paragraph.text is None:
                raise ValueError(f'{paragraph.where}: has no "query"; add it, or give a folder of text features')
        return tuple(text.encode(paragraph.text or "", width, paragraph.where) for paragraph in synopsis.paragraphs)


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise (type(error) if isinstance(error, OSError) else ValueError)(f"{where}: {error}") from None


def _check_names(synopses: Sequence[Synopsis]) -> None:
    seen: dict[str, Synopsis] = {}
    for synopsis in synopses:
        if (first := seen.setdefault(synopsis.name, synopsis)).source != synopsis.source:
            raise ValueError(
                f"{synopsis.where}: this video and the one at {first.where} would share the feature files "
                f"named {synopsis.name}; rename one"
            )


def _duration(synopsis: Synopsis) -> float:
    """The time that a file of features covers."""
    try:
        return synopsis.duration or _true_duration(synopsis)
    except FileNotFoundError:
        raise ValueError('has no "duration", and its video is not there to be measured; add one') from None


def _true_duration(synopsis: Synopsis) -> float:
    duration, stated = probe(synopsis.source).duration, synopsis.duration
    latest = max(min(span) for paragraph in synopsis.paragraphs for span in paragraph.spans)
    if synopsis.start >= duration or (stated is None and latest >= duration):
        raise ValueError(f"a span starts at {latest} s, but the video ends at {duration:.2f} s")
    if stated is not None and abs(stated - duration) > max(SLACK_S, _STATED_DURATION_SLACK * duration):
        warnings.warn(
            f"{synopsis.where}: the duration is given as {stated}, but the video lasts {duration:.2f} s; "
            "its spans are taken as seconds of this video",
            stacklevel=2,
        )
    return duration


def _window(video: Tensor, duration: float, synopsis: Synopsis) -> tuple[Tensor, float, float]:
    """The steps of a whole video's features that touch the synopsis's window, and the window."""
    start, end = synopsis.start, min(synopsis.end, duration)
    return video[math.floor(start / duration * len(video)) : math.ceil(end / duration * len(video))], start, end
