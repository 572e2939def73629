"""Sub2: captioned clips, put back in their untrimmed videos, with boundaries where the picture is steady."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from divid.tempgcap.candidates import Candidate, FilterLog, Measure, Window
from divid.tempgcap.models import ModelSpec
from divid.tempgcap.recipe import Sub2
from divid.tempgcap.runner import Runner, Step
from divid.tempgcap.videos import drop_damaged, drop_duplicates, unless_damaged
from divid.video.read import frame_times, probe, read_at
from divid.video.sampling import TOLERANCE_S, within
from divid.video.types import Seconds

if TYPE_CHECKING:
    from divid.hub.encoders import ImageEncoder

_CUT_NAME = re.compile(r"(.+)_(\d+(?:\.\d+)?)_(\d+(?:\.\d+)?)")  # Kinetics and VATEX: ID_000074_000084.
_YOUTUBE_ID = re.compile(r"(?:v_)?[\w-]{11}")
_STRIDE = 8  # Frames to embed at a time once a boundary moves. Most do not, and need two.


class Boundary(NamedTuple):
    """Where one end of a span settled (None if it never did), and the similarity that it met first."""

    time: float | None
    similarity: float | None


def restore(candidate: Candidate, *, span_is_in_clip: bool) -> Candidate | str:
    """The candidate in its untrimmed video. A clip that is a file of its own says in its name where it was cut."""
    path = PurePosixPath(candidate.video)
    cut = _CUT_NAME.fullmatch(path.stem)
    if candidate.span is not None and not (span_is_in_clip and cut and _YOUTUBE_ID.fullmatch(cut[1])):
        return candidate
    if cut is None:
        return "neither its annotation nor a name such as ID_START_END.mp4 says where it lies in its video"
    first, last = float(cut[2]), float(cut[3])
    start, end = candidate.span or (0.0, math.inf)
    return replace(candidate, video=cut[1] + path.suffix, span=(first + start, min(first + end, last)))


def recover(
    candidates: Sequence[Candidate], settings: Sub2, models: dict[str, ModelSpec], runner: Runner, log: FilterLog
) -> list[Candidate]:
    """Drop short and duplicate videos, and refine the boundaries of the rest."""

    def too_short(candidate: Candidate) -> str | None:
        short = candidate.duration < settings.min_video_s - TOLERANCE_S
        return f"its video lasts {candidate.duration:g} s, under {settings.min_video_s:g}" if short else None

    def moved(candidate: Candidate, ends: Sequence[Sequence[float | None]]) -> Candidate | str:
        (start, _), (end, _) = ends
        if start is None or end is None:
            return (
                f"within {settings.max_shift_s:g} s of its {'start' if start is None else 'end'}, "
                f"no neighbouring frames reach a similarity of {settings.min_similarity:g}"
            )
        if (start, end) == candidate.span:
            return candidate
        return replace(
            candidate, span=(start, end), notes={"annotated": list(candidate.window[1:3]), **candidate.notes}
        )

    kept = drop_duplicates(log.sieve("short_video", candidates, too_short), log)
    rule = settings.model_dump(include={"min_similarity", "max_shift_s", "step_s"})
    step, windows = Step("refining_boundaries", _refine, rule, models["visual_encoder"]), [each.window for each in kept]
    kept, found = drop_damaged(kept, runner.run(step, windows, [window.identity for window in windows]), log)
    met = np.array([similarity for ends in found for _, similarity in ends if similarity is not None])
    what = "pairs of frames at boundaries"
    log.measures.append(Measure("sub2.min_similarity", what, settings.min_similarity, met, rejects_above=False))
    return log.sort("unsettled_boundary", kept, map(moved, kept, found))


def settle(
    times: Seconds,
    duration: float,
    span: tuple[float, float],
    embed: Callable[[Seconds], np.ndarray],
    *,
    min_similarity: float,
    max_shift_s: float,
    step_s: float,
) -> tuple[Boundary, Boundary]:
    """Move each end of `span` outward until its last frame inside is like its first frame outside.

    `times` are those of all the video's frames, and `embed` gives unit rows for the frames at some of them.
    """
    inside, ends = within(times, *span), np.append(times[1:], duration)

    def walk(edge: float, frame: int, direction: int, edges: Seconds) -> Boundary:
        """`edges[f]` is where the span would stop if frame f were its outermost."""
        path, rim = [frame], 0 if direction < 0 else len(times) - 1
        while path[-1] != rim and (len(path) == 1 or abs(edges[path[-1]] - edge) <= max_shift_s + TOLERANCE_S):
            frame += direction
            if frame == rim or abs(times[frame] - times[path[-1]]) >= step_s - TOLERANCE_S:
                path.append(frame)
        if len(path) == 1:
            return Boundary(edge, None)
        rows = embed(times[path[:2]])
        first = float(rows[0] @ rows[1])
        for index in range(len(path) - 1):
            if index + 1 == len(rows):
                rows = np.concatenate([rows, embed(times[path[len(rows) : len(rows) + _STRIDE]])])
            if rows[index] @ rows[index + 1] >= min_similarity:
                return Boundary(float(edges[path[index]]) if index else edge, first)
        at_rim = path[-1] == rim and abs(edges[rim] - edge) <= max_shift_s + TOLERANCE_S  # Nothing lies beyond it.
        return Boundary(float(edges[rim]) if at_rim else None, first)

    return walk(span[0], inside.start, -1, times), walk(span[1], inside.stop - 1, 1, ends)


def _refine(encoder: "ImageEncoder", windows: Sequence[Window], **rule: float) -> list[Any]:
    def embed(path: str, moments: Seconds) -> np.ndarray:
        return encoder.embed(read_at(path, moments, size=encoder.size).frames)

    def refine(path: str, span: tuple[float, float]) -> list[list[float | None]]:
        return [
            list(end) for end in settle(frame_times(path), probe(path).duration, span, partial(embed, path), **rule)
        ]

    return [unless_damaged(refine, window.path, (window.start, window.end)) for window in windows]
