"""`divid.search`."""

import math
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divid.searching.exports import check_places, write
from divid.searching.files import video_files
from divid.searching.findings import Findings, Hit
from divid.speech.subtitles import read_subtitles, subtitles_beside
from divid.storage.files import StrPath, as_path, check_not_an_input

if TYPE_CHECKING:
    from divid.model.loading import Loaded


def search(
    videos: StrPath | Iterable[StrPath],
    query: str | Sequence[str],
    *,
    top: int | None = None,
    min_score: float = 0.5,
    out: StrPath | Sequence[StrPath] | None = None,
    clips: StrPath | None = None,
    every: float = 2.0,
    encoder: StrPath | None = None,
    model: "StrPath | Loaded | None" = None,
    check: bool = True,
    device: str | None = None,
    cache: bool = True,
    calibration: StrPath | None = None,
    speech: bool = True,
    subtitles: StrPath | None = None,
    speech_model: StrPath | None = None,
) -> list[Hit]:
    """Find every occurrence of a thing, best first. The list is empty if there is none.

    A file that cannot be read is named in a warning, and the rest are searched.

    Args:
        videos: Files, and folders whose videos are searched to any depth.
        query: What to look for, or several such texts.
        top: The most hits for each query.
        min_score: The least score of a hit.
        out: Also write the hits to this .csv, .srt, .vtt or .html file, or to several.
        clips: Also cut each hit to a file in this folder.
        every: The seconds between the index's frames. Anything briefer may be missed.
        encoder: The SigLIP model that indexes, as a folder or a hub id; by default SigLIP2-base at 224 px.
        model: The model that checks the candidates: what `divid.load` takes, or what it returned.
        check: Whether it does. If not, the index alone decides.
        device: By default a GPU if there is one.
        cache: Whether to keep the index on disk, and to look there first.
        calibration: A file that `divid calibrate` wrote for this model and encoder.
        speech: Whether to find the queries in what is said too, from subtitles or else from the sound.
        subtitles: A file to take that from, if one video is searched.
        speech_model: The Whisper that transcribes the sound.
    """
    options: dict[str, Any] = {
        "encoder": encoder,
        "model": model,
        "check": check,
        "device": device,
        "calibration": calibration,
    }
    options |= {"speech": speech, "subtitles": subtitles, "speech_model": speech_model}
    outs = [] if out is None else [out] if isinstance(out, str | PathLike) else out
    findings = run(
        videos, query, top=top, min_score=min_score, outs=outs, clips=clips, every=every, cache=cache, **options
    )
    write(findings, outs, clips)
    return findings.hits


def run(
    videos: StrPath | Iterable[StrPath],
    query: str | Sequence[str],
    *,
    top: int | None,
    min_score: float,
    outs: Sequence[StrPath],
    clips: StrPath | None,
    every: float,
    cache: bool,
    speech: bool,
    subtitles: StrPath | None,
    speech_model: StrPath | None,
    **options: Any,
) -> Findings:
    """All but the writing. What can be refused is refused before PyTorch takes its seconds to load."""
    queries = [query] if isinstance(query, str) else list(dict.fromkeys(query))
    if not all(isinstance(text, str) for text in queries):
        raise TypeError(f"a query must be text; got {queries!r:.80}")
    if not queries or not all(text.strip() for text in queries):
        raise ValueError("a query is empty")
    if top is not None and (not isinstance(top, int) or top < 1):
        raise ValueError(f"top is {top!r}; it must be a whole number of at least 1")
    if not 0 <= min_score <= 1:
        raise ValueError(f"min_score is {min_score!r}; it must be from 0 to 1")
    if not 0.04 <= every < math.inf:
        raise ValueError(f"every is {every!r}; it must be a number of seconds, at least 0.04")
    clips = None if clips is None else as_path(clips)
    check_places(list(map(as_path, outs)), clips)
    findings = Findings(queries=queries)
    paths = [videos] if isinstance(videos, str | PathLike) else videos
    files = video_files(paths, findings.failures, but=clips)
    for out in outs:
        check_not_an_input(out, files if subtitles is None else [*files, subtitles])
        if speech and (found := [file for file in files if _is_beside(as_path(out), Path(file))]):
            raise ValueError(f"{out}: holds the subtitles of {found[0]}, which would be lost; write to another file")
    if subtitles is not None:
        if not speech or len(files) > 1:
            raise ValueError(f"{subtitles}: subtitles go with one video, and with speech turned on")
        read_subtitles(subtitles)
    from divid.searching.searcher import Searcher
    from divid.speech.listener import Listener

    searcher = Searcher.load(**options)
    hear = partial(Listener(speech_model, searcher.matcher.device).transcript, subtitles=subtitles, cache=cache)
    searcher.search(files, findings, top, min_score, float(every), cache, hear if speech else None)
    findings.rank(top)
    if not findings.profiles:
        raise ValueError("\n".join(findings.failures))
    for failure in findings.failures:
        warnings.warn(f"not searched: {failure}", stacklevel=3)
    return findings


def _is_beside(out: Path, video: Path) -> bool:
    return out.exists() and any(map(out.samefile, subtitles_beside(video)))
