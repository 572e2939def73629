"""From each method's outcomes to its row of results."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from divid.evaluation.compare.asking import Outcome
from divid.evaluation.compare.cases import Case
from divid.evaluation.compare.methods import Contender
from divid.evaluation.report import intervals
from divid.tables import Row, markdown

_Z = 1.959964  # for 95%


def summarise(method: Contender, cases: Sequence[Case], own: Sequence[Outcome], source: Sequence[Outcome]) -> Row:
    """Each figure is [value, low, high]. A percentage has its 95% interval, and the latency its least and most."""
    right, same, shares = list[bool](), list[bool](), list[float]()
    asked_on, compared_on = list[str](), list[str]()
    for case, ours, theirs in zip(cases, own, source, strict=True):
        for question, reply, sources in zip(case.questions, ours.replies, theirs.replies, strict=True):
            right.append(question.is_right(reply))
            same.append(question.reading(reply) == question.reading(sources))
        shares += [100 * np.equal(*pair).mean().item() for pair in zip(ours.tokens, theirs.tokens, strict=True)]
        asked_on += [case.content] * len(case.questions)
        compared_on += [case.content] * len(ours.tokens)
    latencies = [outcome.wait_s for outcome in own if outcome.wait_s is not None]
    return {
        "method": method.name,
        "settings": method.settings,
        "llm_flops": method.flops,
        "right": percentage(right, asked_on),
        "same_answer": percentage(same, asked_on),
        "same_token": _mean(shares, compared_on),
        "wait_s": [fmean(latencies), min(latencies), max(latencies)],
        "questions": len(right),
        "plain_questions": len(shares),
        "videos": len(latencies),
    }


def percentage(hits: Sequence[bool], videos: Sequence[str]) -> list[float]:
    """Questions on one video rise and fall together, so they count as fewer independent ones (Kish)."""
    share, groups = fmean(hits), np.unique(videos, return_inverse=True)[1]
    spread = np.square(np.bincount(groups, np.array(hits) - share)).sum() * (groups.max() + 1) / max(groups.max(), 1)
    worth = len(hits) / max(spread / (len(hits) * share * (1 - share) or 1), 1)
    return [100 * share, *wilson(float(share * worth), float(worth))[1:]]


def _mean(values: Sequence[float], videos: Sequence[str]) -> list[float]:
    """With the wider of the intervals that resampling the values, and whole videos, gives."""
    draws = range(len(values)), np.unique(videos, return_inverse=True)[1].tolist()
    ends = [end for units in draws for end in intervals({"": np.array(values)}, units).get("", ())]
    return [fmean(values), min(ends), max(ends)]


def wilson(hits: float, count: float) -> list[float]:
    """A percentage and its interval. Unlike a bootstrap's, that has a width where all answers are right."""
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return [100 * hits / count, 100 * max(middle - reach, 0), 100 * min(middle + reach, 1)]


def as_text(rows: Sequence[Row]) -> str:
    """The rows as a table for people, under a line that says what they rest on."""

    def ranged(figure: Sequence[float], digits: int = 0) -> str:
        return "{:.{digits}f} ({:.{digits}f} to {:.{digits}f})".format(*figure, digits=digits)

    table = [
        {
            "method": row["method"],
            "budget": row["settings"].get("budget"),
            "frames": row["settings"].get("num_frames"),
            "LLM GFLOP": row["llm_flops"] / 1e9,
            "right (%)": ranged(row["right"]),
            "same answer (%)": ranged(row["same_answer"]),
            "same token (%)": ranged(row["same_token"]),
            "latency (s)": ranged(row["wait_s"], 1 if row["wait_s"][0] >= 10 else 2),
        }
        for row in rows
    ]
    counts = "Videos: {videos:,}. Questions: {questions:,}, and {plain_questions:,} plain ones".format(**rows[0])
    return f"{counts}. In brackets are 95% intervals, and the range of the latencies.\n\n{markdown(table)}"
