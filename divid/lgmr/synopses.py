"""Synopses: a video's paragraphs in the order of their story, from files of annotations or from plain text."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from divid.data.datasets.catalogue import read_dataset
from divid.data.datasets.records import reading
from divid.data.datasets.video_folder import VideoFolder
from divid.data.json_files import Row, read_rows
from divid.data.samples import SLACK_S, Sample, read_samples
from divid.data.text_files import read_text
from divid.data.values import Span, choose, to_seconds, to_spans, to_text
from divid.progress import track
from divid.storage.files import StrPath
from divid.video.read import probe
from divid.video.types import Source

FORMATS = ("samples", "synopground", "activitynet_captions")
MAX_PARAGRAPHS = 256
_MAX_SYNOPSIS_BYTES = 4 << 20
_DURATION_TOLERANCE = 0.05  # Published durations are rounded, and copies of a video differ a little.


@dataclass(frozen=True)
class Paragraph:
    """One query. It has no text where only its features were published."""

    id: str
    text: str | None
    spans: tuple[Span, ...]
    where: str


@dataclass(frozen=True)
class Synopsis:
    """The paragraphs of one video, or of its window from `start` to `end`. `name` is the stem of its feature files."""

    name: str
    source: Source
    paragraphs: tuple[Paragraph, ...]
    duration: float | None = None
    start: float = 0.0
    end: float = math.inf

    def __post_init__(self) -> None:
        check_paragraph_count(len(self.paragraphs), self.where)

    @property
    def where(self) -> str:
        """`file:line`, to begin a message with."""
        return self.paragraphs[0].where

    @contextmanager
    def blamed(self, cause: str = "") -> Iterator[None]:
        """Put this synopsis's line before the message of an error about one of its files."""
        try:
            yield
        except (ValueError, OSError) as error:
            kind = type(error) if isinstance(error, OSError) else ValueError
            raise kind(f"{self.where}: {cause}{error}") from None


def check_paragraph_count(count: int, where: str) -> None:
    """Refuse a synopsis with no paragraph, or with absurdly many."""
    if not 1 <= count <= MAX_PARAGRAPHS:
        raise ValueError(f"{where}: has {count:,} paragraphs; a video takes 1 to {MAX_PARAGRAPHS}")


def read_paragraphs(path: StrPath) -> list[str]:
    """The paragraphs of a text file. Blank lines divide them; in a file with none, each line is a paragraph."""
    text = read_text(path, limit_bytes=_MAX_SYNOPSIS_BYTES).replace("\ufeff", "").replace("\x1a", "").strip()
    blocks = re.split(r"\n\s*\n", text)
    paragraphs = [" ".join(block.split()) for block in (blocks if len(blocks) > 1 else text.splitlines())]
    check_paragraph_count(len(paragraphs), str(path))
    return paragraphs


def read_synopses(path: StrPath, format: str = "samples", videos: StrPath | None = None) -> list[Synopsis]:
    """The synopses of a file, with their spans as written. With `videos`, each video is looked up in that folder."""
    if choose(format, FORMATS, "format") == "samples":
        return list(_by_video(read_samples(path, videos), None))
    samples = _synopground(Path(path)) if format == "synopground" else read_dataset(format, path)
    return list(_by_video(samples, None if videos is None else VideoFolder(videos)))


def with_durations(synopses: Iterable[Synopsis], *, measure_all: bool) -> list[Synopsis]:
    """Measure the videos that have no stated duration, or all of them, and warn of spans that do not fit."""
    synopses = [_measured(s) if measure_all or s.duration is None else s for s in track(synopses, "Measuring")]
    outside = [
        paragraph.where
        for synopsis in synopses
        for paragraph in synopsis.paragraphs
        for span in paragraph.spans
        if min(span) < 0 or max(span) > (synopsis.duration or math.inf) + SLACK_S
    ]
    if outside:
        warnings.warn(f"{outside[0]}: a span reaches outside its video (1 of {len(outside):,})", stacklevel=2)
    return synopses


def without_empty_spans(synopses: Iterable[Synopsis]) -> list[Synopsis]:
    """The synopses as training needs them. Each span that holds none of its video is named in a warning."""
    kept = []
    for synopsis in synopses:
        last = min(synopsis.end, synopsis.duration or math.inf)
        paragraphs = []
        for paragraph in synopsis.paragraphs:
            spans = tuple(span for span in paragraph.spans if max(span[0], synopsis.start) < min(span[1], last))
            for span in sorted(set(paragraph.spans) - set(spans)):
                cause = f"span {list(span)} of {paragraph.id!r} is empty, reversed or outside the video"
                warnings.warn(f"{paragraph.where}: {cause}; left out", stacklevel=2)
            paragraphs += [replace(paragraph, spans=spans)] if spans else []
        kept += [replace(synopsis, paragraphs=tuple(paragraphs))] if paragraphs else []
    return kept


def _measured(synopsis: Synopsis) -> Synopsis:
    stated, where = synopsis.duration, synopsis.where
    with synopsis.blamed('has no "duration", and its video cannot be measured: ' * (stated is None)):
        duration = probe(synopsis.source).duration
    if synopsis.start >= duration:
        raise ValueError(f"{where}: the window starts at {synopsis.start} s, but the video ends at {duration:.2f} s")
    if stated is not None and abs(stated - duration) > max(SLACK_S, _DURATION_TOLERANCE * duration):
        cause = f"the duration is given as {stated}, but the video lasts {duration:.2f} s"
        warnings.warn(f"{where}: {cause}; its spans are taken as seconds of this video", stacklevel=2)
    return replace(synopsis, duration=duration)


def _by_video(samples: Iterable[Sample], folder: VideoFolder | None) -> Iterator[Synopsis]:
    """Paragraphs keep the file's order. Sorting them by their spans would hand the model a part of the answer."""
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        if sample.question or sample.messages:
            raise ValueError(f'{sample.where}: a paragraph is a sample with "query" or "caption", and "spans"')
        groups.setdefault(sample.video_key, []).append(sample)
    for group in groups.values():
        first = group[0]
        source = (first if folder is None else folder.locate(first)).source
        assert source is not None
        yield Synopsis(
            name=Path(first.video).stem if isinstance(first.video, str) else first.id,
            source=source,
            paragraphs=tuple(Paragraph(s.id, s.query or s.caption, s.spans, s.where) for s in group),
            duration=_one_duration(group),
            start=first.start or 0.0,
            end=first.end or math.inf,
        )


def _one_duration(samples: Sequence[Sample]) -> float | None:
    given = [(sample.duration, sample.where) for sample in samples if sample.duration is not None]
    for duration, where in given:
        if abs(duration - given[0][0]) > SLACK_S:
            raise ValueError(f"{where}: the duration is {duration}, but {given[0][0]} for this video at {given[0][1]}")
    return given[0][0] if given else None


def _synopground(path: Path) -> list[Sample]:
    """One row a paragraph. `qid` names the video, as DRAMA-EPISODE, and its files are DRAMA_EPISODE."""
    videos: dict[object, dict[int, Sample]] = {}
    for line, row in read_rows(path):
        with reading(path, line):
            number, sample = _synopground_row(row, file=str(path), line=line)
            if (first := videos.setdefault(sample.video, {}).setdefault(number, sample)) is not sample:
                raise ValueError(f"paragraph {number} of {row['qid']!r} comes twice, first at {first.where}")
    if not videos:
        raise ValueError(f"{path}: holds no paragraphs")
    return [samples[number] for samples in videos.values() for number in sorted(samples)]


def _synopground_row(row: Row, **fields: Any) -> tuple[int, Sample]:
    """It has no query where only the text's features were published, so the sample's own checks do not fit it."""
    qid, number = to_text(row["qid"]), to_text(row["paragraph_number"])
    spans, duration = to_spans(row["relevant_windows"]), to_seconds(row["duration"])
    text = None if row.get("query") is None else to_text(row["query"])
    if not qid or Path(qid).name != qid:
        raise ValueError(f"qid is {qid!r:.60}; it must name a video, with no folder")
    if not number.isdecimal():
        raise ValueError(f"paragraph_number is {number!r:.60}; it must be a whole number")
    if duration <= 0:
        raise ValueError(f"duration is {duration}; it must be above 0")
    if not spans:
        raise ValueError("relevant_windows is empty; write [[start, end]]")
    if text == "":
        raise ValueError("the paragraph is empty; write its query, or remove the row")
    fields |= {"id": f"{qid}_{int(number)}", "video": f"{qid.replace('-', '_')}.mp4", "duration": duration}
    return int(number), Sample.model_construct(**fields, query=text, spans=spans)
