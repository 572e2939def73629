"""How close a model is to its teacher on the held-out videos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.running import evaluating
from divid.progress import track
from divid.tables import markdown
from divid.training.distill.lesson import Lesson
from divid.training.distill.student import Attempt

Outcome = tuple[str, float, bool | None]  # a question's group, its divergence, and whether its frames were seen in full

_GROUPS = {"whole": "ordinary", "open": "ordinary", "detail": "brief events", "order": "order"}
FOUND = "brief events found (%)"


def outcomes(
    model: DividForConditionalGeneration, processor: DividProcessor, lessons: Sequence[Path], *, control: bool = False
) -> list[Outcome]:
    found = list[Outcome]()
    for lesson in map(Lesson.read, track(lessons, "Testing on held-out videos")):
        with evaluating(model):
            _, votes = (attempt := Attempt(model, processor, lesson)).vote()
            divergences = attempt.divergences(votes, control=control)
        for question, divergence, chosen in zip(lesson.questions, divergences, votes.shortlists, strict=True):
            seen = bool(set(chosen) & set(question.decisive[0])) if question.kind == "detail" else None
            found.append((_GROUPS[question.kind], float(divergence), seen))
    return found


def on_fewer_frames(lessons: Sequence[Path], count: int) -> list[Outcome]:
    """The teacher's own, which the lessons hold."""
    found = list[Outcome]()
    for lesson in map(Lesson.read, lessons):
        frames = len(lesson.full)
        chosen = {(2 * index + 1) * frames // (2 * min(count, frames)) for index in range(min(count, frames))}
        for question, divergence in zip(lesson.questions, lesson.fewer_frames, strict=True):
            seen = bool(chosen & set(question.decisive[0])) if question.kind == "detail" else None
            found.append((_GROUPS[question.kind], divergence, seen))
    return found


def figures(found: Sequence[Outcome]) -> dict[str, float]:
    """The mean divergence of each group of questions, and the share of brief events that reached a keyframe."""
    groups = {group: [value for own, value, _ in found if own == group] for group in _GROUPS.values()}
    groups[FOUND] = [100.0 * seen for _, _, seen in found if seen is not None]
    return {name: fmean(values) for name, values in groups.items() if values}


def as_text(report: Mapping[str, Any]) -> str:
    rows = [
        {"model": name} | {key: f"{value:.{0 if key == FOUND else 3}f}" for key, value in own.items()}
        for name, own in report["figures"].items()
    ]
    heading = f"KL divergence from the source on all frames, on {report['videos']} held-out videos:"
    return f"{heading}\n\n{markdown(rows)}\n\nThe model is in {report['model']}."
