"""Rewards for saying when something happens. TRL gives each the completions, and the data set's columns by name."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any

from divid.data.prompts import Prompts
from divid.data.spans import parse_spans
from divid.evaluation.metrics import iou

Completion = str | Sequence[dict[str, Any]]
Rewards = list[float | None]

_TIME = r"\d+(?:\.\d+)?"


def iou_reward(completions: Sequence[Completion], spans: Sequence[Any], **columns: Any) -> Rewards:
    """The IoU, from 0 to 1, of each completion's first span with the true span that suits it best.

    Its mean is the mIoU of `divid score`. Text with no span gets 0, and a row with no true span gets None.
    """
    rewards: Rewards = []
    for completion, given in zip(completions, spans, strict=True):
        found = parse_spans(_text(completion))[:1]
        ious = [iou(first, true) for true in _true_spans(given) for first in found]
        rewards.append(max(ious, default=0.0) if given else None)
    return rewards


def format_reward(wording: Prompts | str) -> Callable[..., Rewards]:
    """A reward of 1 for a completion that has the right form, whatever its times, and else of 0.

    Args:
        wording: A regular expression for the whole completion, or the processor's `prompts`. With those, the form is
            the one in which Divid teaches spans, and a row with no true span gets None.
    """
    if not isinstance(wording, Prompts | str):
        raise TypeError(f"wording must be the processor's prompts or a regular expression, not {wording!r:.60}")
    if isinstance(wording, str):
        plain = after_answer = re.compile(wording, re.DOTALL)
    else:
        span = _pattern(wording.span, start=_TIME, end=_TIME)
        several = f"{span}(?:{re.escape(wording.span_separator)}{span})*"
        plain = re.compile(_pattern(wording.grounding_answer.strip(), spans=several))
        after_answer = re.compile(_pattern(wording.evidence_answer.strip(), answer=".+", spans=several))

    def format_reward(completions: Sequence[Completion], **columns: Any) -> Rewards:
        rewards: Rewards = []
        for row, completion in enumerate(completions):
            form = after_answer if "task" in columns and columns["task"][row] == "grounded_qa" else plain
            applies = isinstance(wording, str) or "spans" not in columns or columns["spans"][row]
            rewards.append(float(bool(form.fullmatch(_text(completion).strip()))) if applies else None)
        return rewards

    return format_reward


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def _true_spans(given: Any) -> Sequence[Sequence[float]]:
    spans = given or ()
    for span in spans:
        if not (isinstance(span, list | tuple) and len(span) == 2 and all(isinstance(t, int | float) for t in span)):
            raise ValueError(f"a row's spans are {given!r:.60}; they must be pairs of seconds, as in [[3.0, 7.5]]")
        if not span[0] < span[1]:
            raise ValueError(f"a row's span {list(span)} does not end after it starts")
    return spans


def _pattern(template: str, **blanks: str) -> str:
    parts = string.Formatter().parse(template)
    return "".join(re.escape(text) + (blanks[blank] if blank else "") for text, blank, _, _ in parts)
