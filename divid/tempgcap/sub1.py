"""Sub1: spans that people marked in untrimmed videos, with their own words or a captioner's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from divid.tempgcap.candidates import Candidate, FilterLog, Measure, Window
from divid.tempgcap.models import ModelSpec
from divid.tempgcap.recipe import Sub1
from divid.tempgcap.runner import Runner, Step
from divid.tempgcap.videos import drop_damaged, drop_duplicates, unless_damaged
from divid.video.read import read_at
from divid.video.types import Clip, Size

if TYPE_CHECKING:
    from divid.tempgcap.networks import Captioner, Judge


def reannotate(
    candidates: Sequence[Candidate], settings: Sub1, models: dict[str, ModelSpec], runner: Runner, log: FilterLog
) -> list[Candidate]:
    """Caption what needs it, and filter those captions. The order of the candidates is kept."""
    order = {candidate.id: index for index, candidate in enumerate(candidates)}
    given = [each for each in candidates if not settings.by_name[each.source].recaptions]
    given = drop_duplicates(given, log, by_caption=True)
    written = drop_duplicates([each for each in candidates if settings.by_name[each.source].recaptions], log)
    if written:
        written = caption(written, settings, models["captioner"], runner, log)
    trusted, doubted = ([], given + written) if settings.filter_given_captions else (given, written)
    if doubted := apply_rules(doubted, settings, log):
        doubted = drop_static(doubted, settings, models["judge"], runner, log)
    return sorted(trusted + doubted, key=lambda candidate: order[candidate.id])


def caption(
    candidates: Sequence[Candidate], settings: Sub1, captioner: ModelSpec, runner: Runner, log: FilterLog
) -> list[Candidate]:
    """Give each candidate the captioner's description of its span."""
    step = Step("captioning", _caption, settings.model_dump(include={"frames", "prompt", "max_new_tokens"}), captioner)
    windows = [candidate.window for candidate in candidates]
    sound, captions = drop_damaged(candidates, runner.run(step, windows, [each.identity for each in windows]), log)
    described, unfinished = [], set()
    for candidate, (text, finished) in zip(sound, captions, strict=True):
        notes = candidate.notes | ({"label": candidate.caption} if candidate.caption else {})
        detailed = settings.by_name[candidate.source].detailed is not False
        described.append(
            replace(candidate, caption=text, detailed=detailed, notes=notes | {"captioner": captioner.name})
        )
        unfinished |= set() if finished else {candidate.id}
    cut_off = f"it is unfinished after {settings.max_new_tokens} tokens"
    kept = log.sieve("empty_caption", described, lambda each: None if each.caption else "the captioner wrote nothing")
    return log.sieve("long_caption", kept, lambda each: cut_off if each.id in unfinished else None)


def apply_rules(candidates: Sequence[Candidate], settings: Sub1, log: FilterLog) -> list[Candidate]:
    """Drop captions that are too long, or that tell of too many shot changes."""
    phrases = sorted(settings.shot_change_phrases, key=len, reverse=True)
    shot_change = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, phrases))})(?!\w)", re.IGNORECASE)

    def too_long(candidate: Candidate) -> str | None:
        words = len(candidate.caption.split())
        return f"it has {words} words, over {settings.max_words}" if words > settings.max_words else None

    def too_many_shots(candidate: Candidate) -> str | None:
        sentences = re.split(r"[.!?;] ", " ".join(candidate.caption.split()))  # "Cuts to a new scene" is one change.
        found = [phrase[0] for sentence in sentences if (phrase := shot_change.search(sentence))]
        return (
            f"it tells of {len(found)} shot changes: {', '.join(found)}"
            if len(found) > settings.max_shot_changes
            else None
        )

    return log.sieve("shot_changes", log.sieve("long_caption", candidates, too_long), too_many_shots)


def drop_static(
    candidates: Sequence[Candidate], settings: Sub1, judge: ModelSpec, runner: Runner, log: FilterLog
) -> list[Candidate]:
    """Drop the captions that the judge finds to be mostly static description."""
    step = Step("judging", _judge, {"prompt": settings.judge_prompt}, judge)
    scores, limit = runner.run(step, [candidate.caption for candidate in candidates]), settings.max_static_score
    log.measures.append(Measure("sub1.max_static_score", "captions", limit, np.array(scores)))
    outcomes = (
        f"the judge scores it {score} for static content, over {limit}"
        if score > limit
        else replace(candidate, notes=candidate.notes | {"static_score": score})
        for candidate, score in zip(candidates, scores, strict=True)
    )
    return log.sort("static_caption", candidates, outcomes)


def _caption(
    captioner: "Captioner", windows: Sequence[Window], *, frames: int, prompt: str, max_new_tokens: int
) -> list[Any]:
    clips = [unless_damaged(_cut, each.path, each.start, each.end, frames, captioner.size) for each in windows]
    sound = [clip for clip in clips if not isinstance(clip, str)]
    captions = iter(captioner(sound, prompt, max_new_tokens) if sound else [])
    return [clip if isinstance(clip, str) else list(next(captions)) for clip in clips]


def _cut(path: str, start: float, end: float, count: int, size: Size | Callable[[Size], Size] | None) -> Clip:
    """The span as a video of its own, so that a caption can cite no time of the whole one."""
    moments = (np.arange(count) + 0.5) / count * (end - start)
    return Clip(read_at(path, start + moments, size=size).frames, moments, end - start)


def _judge(judge: "Judge", captions: Sequence[str], *, prompt: str) -> list[int]:
    return judge([prompt.replace("{caption}", caption) for caption in captions])
