"""The filters that look at the files: missing, corrupt and duplicate videos, and spans that do not fit."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from divid.data.datasets.video_folder import VideoFolder
from divid.hub.errors import ModelError
from divid.storage.files import disk_state
from divid.tempgcap.candidates import Candidate, FilterLog
from divid.tempgcap.recipe import Source
from divid.tempgcap.runner import Runner, Step
from divid.video.fingerprint import fingerprint
from divid.video.read import read_frames

T = TypeVar("T")

MIN_SPAN_S = 0.1  # Prompts give times to a tenth of a second.
_GLANCE = (32, 32)


def unless_damaged(read: Callable[..., T], source: Any, *arguments: Any, **options: Any) -> T | str:
    """`read(source, ...)`, or what is wrong with the video. Times that the reader warns about make no labels."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=UserWarning, module=r"divid\.video\.")
            return read(source, *arguments, **options)
    except ModelError:
        raise
    except (ValueError, UserWarning) as error:
        return str(error).removeprefix(f"{source}: ")


def drop_damaged(
    candidates: Sequence[Candidate], results: Sequence[Any], log: FilterLog
) -> tuple[list[Candidate], list[Any]]:
    """The candidates and their results, but for those whose result is what `unless_damaged` found wrong."""
    outcomes = (result if isinstance(result, str) else each for each, result in zip(candidates, results, strict=True))
    return log.sort("corrupt_video", candidates, outcomes), [each for each in results if not isinstance(each, str)]


def find(candidates: Sequence[Candidate], source: Source, log: FilterLog) -> list[Candidate]:
    """The candidates whose videos are there, with their absolute paths."""
    folder = VideoFolder(source.folder, source.format)

    def found(candidate: Candidate) -> Candidate | str:
        try:
            return replace(candidate, video=str(folder.find(candidate.video, candidate.where)))
        except FileNotFoundError:
            return f"it is not in {source.folder}"

    return log.sort("missing_video", candidates, map(found, candidates))


def inspect(candidates: Sequence[Candidate], frames: int, runner: Runner, log: FilterLog) -> list[Candidate]:
    """The candidates whose videos decode, with their true durations, and with their spans clipped to them."""
    paths = [candidate.video for candidate in candidates]
    stamps = {path: disk_state(Path(path)) for path in set(paths)}
    step = Step("checking_videos", _inspect, {"frames": frames})
    sound, facts = drop_damaged(candidates, runner.run(step, paths, [stamps[path] for path in paths]), log)
    return log.sort("bad_span", sound, (_fit(replace(each, **fact)) for each, fact in zip(sound, facts, strict=True)))


def drop_duplicates(candidates: Sequence[Candidate], log: FilterLog, *, by_caption: bool = False) -> list[Candidate]:
    """Drop a copy of a video under another name, and a span that came before: `by_caption`, with the same words."""
    files: dict[str, str] = {}
    spans: dict[object, str] = {}

    def why(candidate: Candidate) -> str | None:
        first = files.setdefault(candidate.content, candidate.video)
        if len({Path(path).stem.removeprefix("v_") for path in (first, candidate.video)}) > 1:
            return f"its video is a copy of {first}"
        first = spans.setdefault((candidate.window.identity, by_caption and candidate.caption), candidate.id)
        return None if first == candidate.id else f"it repeats {first}"

    return log.sieve("duplicate", candidates, why)


def _inspect(paths: Sequence[str], *, frames: int) -> list[dict[str, Any] | str]:
    clips = (unless_damaged(read_frames, path, frames, size=_GLANCE) for path in paths)
    return [
        clip if isinstance(clip, str) else {"duration": float(clip.duration), "content": fingerprint(path)}
        for path, clip in zip(paths, clips, strict=True)
    ]


def _fit(candidate: Candidate) -> Candidate | str:
    start, end = candidate.span or (0.0, candidate.duration)
    if end <= start:
        return f"span [{start}, {end}] {'is empty' if end == start else 'ends before it starts'}"
    inside = max(start, 0.0), min(end, candidate.duration)
    if round(inside[1] - inside[0], 6) < MIN_SPAN_S:
        return f"under {MIN_SPAN_S} s of span [{start}, {end}] lies in the video, which lasts {candidate.duration:g} s"
    clipped = inside != (start, end) and end != float("inf")
    return replace(candidate, span=inside, notes={"annotated": [start, end]} if clipped else {})
