"""Reading a source's annotations as candidates. No video is opened."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from divid.data.datasets.catalogue import dataset_file, read_dataset
from divid.data.datasets.records import reading
from divid.data.json_files import read_rows
from divid.data.samples import from_row
from divid.data.values import to_seconds, to_spans, to_text
from divid.tempgcap.candidates import Candidate, FilterLog
from divid.tempgcap.recipe import Source

_Make = Callable[..., list[Candidate]]

_BY_FRAME_NUMBER = ("start_frame", "end_frame", "frame_indices", "time_indices", "image_file")


def read_source(subset: str, source: Source, log: FilterLog) -> list[Candidate]:
    """One candidate for each span. A published record that makes none is dropped; a bad row of a user's is an error."""
    candidates: list[Candidate] = []
    for number, path in enumerate(source.annotations):
        prefix = "/".join([subset, source.name, *[str(number)] * (len(source.annotations) > 1)])
        make = partial(_make, prefix, subset=subset, source=source.name)
        before = len(candidates) + len(log.dropped)
        if source.format == "samples":
            candidates += _own(path, make, needs_caption=not source.recaptions, needs_spans=subset == "sub1")
        elif source.format == "tarsier":
            candidates += _tarsier(path, make, log)
        else:
            candidates += _published(source.format, path, make, log)
        if len(candidates) + len(log.dropped) == before:
            raise ValueError(f"{path}: holds no samples")
    seen: set[str] = set()
    for candidate in candidates:
        if candidate.id in seen:
            raise ValueError(f"{candidate.where}: the id {candidate.id} comes twice; give each row its own")
        seen.add(candidate.id)
    changes: dict[str, Any] = {} if source.detailed is None else {"detailed": source.detailed}
    if source.split != "train":
        changes["split"] = source.split
    return [replace(candidate, **changes) for candidate in candidates] if changes else candidates


def _make(prefix: str, name: str, spans: Any, **fields: Any) -> list[Candidate]:
    if len(spans) > 1:
        return [Candidate(id=f"{prefix}/{name}#{index}", span=span, **fields) for index, span in enumerate(spans)]
    return [Candidate(id=f"{prefix}/{name}", span=spans[0] if spans else None, **fields)]


def _published(dataset: str, path: Path, make: _Make, log: FilterLog) -> Iterator[Candidate]:
    def drop(error: ValueError) -> None:
        where, _, cause = str(error).partition(": ")
        log.drop(make(Path(where).name, (), where=where, video="")[0], "bad_record", cause)

    split = dataset_file(dataset, path, None)[1]
    for sample in read_dataset(dataset, path, on_error=drop):
        fields = {"where": sample.where, "video": sample.video, "end": sample.end}
        yield from make(sample.id, sample.spans, caption=sample.query, split=split, **fields)


def _own(path: Path, make: _Make, *, needs_caption: bool, needs_spans: bool) -> Iterator[Candidate]:
    """Our samples, except that a row may lack its text (to be captioned) or its spans (a whole clip)."""
    for index, (line, given) in enumerate(read_rows(path)):
        row = {key: value for key, value in given.items() if value is not None}
        has_text, has_spans = bool({"caption", "query"} & row.keys()), bool(row.get("spans"))
        stand_ins = ({} if has_text else {"caption": "-"}) | ({} if has_spans else {"spans": [0, 1]})
        sample = from_row(row | stand_ins, path, line, index)
        with reading(path, line):
            if not isinstance(sample.video, str) or sample.task not in ("captioning", "grounding"):
                raise ValueError('TempGCap needs "video" to be one file, and the text to be a "caption" or a "query"')
            if needs_caption and not has_text:
                raise ValueError('this row has no "caption" or "query"; in sub1, set recaption to have one written')
            has_window = sample.start is not None or sample.end is not None
            if has_spans and has_window:
                raise ValueError('give either "spans", or "start" and "end"')
            if needs_spans and not (has_spans or has_window):
                raise ValueError('a row of sub1 needs "spans"')
            window = [(sample.start or 0.0, sample.end or math.inf)] if has_window else []
            yield from make(
                sample.id,
                sample.spans if has_spans else window,
                where=sample.where,
                video=sample.video,
                caption=(sample.caption or sample.query) if has_text else "",
                detailed=sample.detailed,
                dataset=to_text(sample.meta.get("source") or ""),
                split=to_text(sample.meta.get("split") or "train"),
            )


def _tarsier(path: Path, make: _Make, log: FilterLog) -> Iterator[Candidate]:
    """Tarsier2-Recap: a chat whose user shows a `video_file`, or a stretch of it, and whose assistant describes it."""
    for index, (line, row) in enumerate(read_rows(path / "metadata.json" if path.is_dir() else path)):
        with reading(path, line):
            shown = [part["video"] for part in _parts(row, "user") if part["type"] == "video"]
            if len(shown) != 1:
                raise ValueError(f"the user must show one video, not {len(shown)}")
            video = shown[0]
            start, end = (to_seconds(video.get(key) or 0) for key in ("start_time", "end_time"))
            (candidate,) = make(
                str(index),
                to_spans([start, end]) if end > 0 else [(start, math.inf)] * (start > 0),
                where=f"{path}:{line}",
                video=to_text(video.get("video_file", "") if "image_file" in video else video["video_file"]),
                caption=" ".join(to_text(part.get("text") or "") for part in _parts(row, "assistant")).strip(),
                detailed=True,
                dataset=to_text(row.get("dataset") or ""),
                split=to_text(row.get("split") or "train"),
            )
        if key := next((key for key in _BY_FRAME_NUMBER if video.get(key) is not None), None):
            log.drop(candidate, "bad_record", f"it picks frames by {key}, and not by start_time and end_time")
        elif not candidate.caption:
            log.drop(candidate, "bad_record", "its caption is empty")
        else:
            yield candidate


def _parts(row: dict[str, Any], role: str) -> Iterator[dict[str, Any]]:
    for content in (message["content"] for message in row["messages"] if message["role"] == role):
        if isinstance(content, str):
            content = {"type": "text", "text": content}
        yield from [content] if isinstance(content, dict) else content
