"""The paper's analyses of a run: the router's words (Figure 3), the failures (Figure 4), the keyframes (Figure 5)."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import regex

from divid.data.prompts import Prompts
from divid.data.samples import Sample
from divid.data.tasks import to_messages
from divid.evaluation.benchmark import Benchmark
from divid.evaluation.report import Report
from divid.evaluation.results import Result, VideoResults
from divid.evaluation.scoring import wants_spans

_VERSION = 1
_TOP_WORDS = 100  # As in the paper.
_ENOUGH_USES = 5
_SAME_GATE = 1e-5
_FOUND_IOU = 50
_THUMBNAIL = (96, 96)
_WORD = regex.compile(r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*")  # Unlike `re`, it keeps a letter's marks.
_OPTION_LETTER = re.compile(r"\(?[A-Z][).]")


class Case(NamedTuple):
    """One question with all that is known of it."""

    sample: Sample
    result: Result
    video: VideoResults
    has_file: bool = True

    @property
    def window(self) -> tuple[float, float]:
        """The part of the video that the model saw."""
        return self.sample.start or 0.0, min(self.sample.end or math.inf, self.video.duration or math.inf)

    @property
    def has_other_length(self) -> bool:
        """Whether the file is clearly not as long as the annotations say, so that their times may not be its times."""
        stated, real = self.sample.duration, self.video.duration
        return stated is not None and real is not None and not math.isclose(stated, real, rel_tol=0.05, abs_tol=2)


def analyse(
    benchmark: Benchmark, cases: Mapping[str, Case], report: Report, failures: int, plots: Path | None
) -> dict[str, Any]:
    """The stored form of all three. They are also drawn, into the folder `plots`."""
    words, keyframes = router_words(case.result for case in cases.values()), keyframes_in_spans(cases.values())
    worst = worst_failures(benchmark, cases, report)[:failures]
    if plots is not None:
        from divid.plots.analysis import draw_keyframe_shares, draw_router_words

        if words is not None and words["spatial"]:
            draw_router_words(words["temporal"], words["spatial"], plots / "router_words.png")
        elif words is not None:
            warnings.warn("the router gives all words one weight, as before training, so none is ranked", stacklevel=1)
        if keyframes is not None:
            draw_keyframe_shares(keyframes["by_layer"], keyframes["chance"], keyframes["best"], plots / "keyframes.png")
        for place, failure in enumerate(worst, 1):
            if (case := cases[failure["id"]]).has_file and case.video.times:
                _draw_failure(case, failure["true_text"], path := plots / f"failure_{place:02}.png")
                failure["plot"] = f"{plots.name}/{path.name}"
    return {"version": _VERSION, "router_words": words, "keyframes": keyframes, "failures": worst}


def router_words(results: Iterable[Result]) -> dict[str, Any] | None:
    """The words with the greatest weight for each branch, averaged over layers and uses. None with no router.

    A router that gives all words one weight, as an untrained one does, gets empty lists: their order would be noise.
    """
    uses = defaultdict(list)
    for result in results:
        for text, gate in result.gates:
            for word in () if _OPTION_LETTER.fullmatch(text) else _WORD.findall(text.casefold()):
                uses[word].append(gate)
    if not uses:
        return None
    # A mean of one use varies most, so rare words would fill both lists. They rank only where others are too few.
    least = min(_ENOUGH_USES, *sorted(map(len, uses.values()))[-2 * _TOP_WORDS :])
    gates = {word: fmean(own) for word, own in sorted(uses.items()) if len(own) >= least}
    ranked = sorted(gates, key=gates.__getitem__)
    count = min(_TOP_WORDS, len(ranked) // 2) if gates[ranked[-1]] - gates[ranked[0]] > _SAME_GATE else 0
    return {
        "words": len(ranked),
        "least_uses": least,
        "mean_spatial_gate": fmean(gate for own in uses.values() for gate in own),
        "temporal": [{"word": word, "weight": 1 - gates[word], "uses": len(uses[word])} for word in ranked[:count]],
        "spatial": [{"word": word, "weight": gates[word], "uses": len(uses[word])} for word in ranked[::-1][:count]],
    }


def keyframes_in_spans(cases: Iterable[Case]) -> dict[str, Any] | None:
    """Each layer's percentage of keyframes inside a true span, beside what a random and a perfect choice would get."""
    by_layer, chance, best = [], [], []
    for sample, result, video, _ in cases:
        if wants_spans(sample) and any(result.keyframes):
            times = np.array(video.times)
            inside = np.any([(start <= times) & (times <= end) for start, end in sample.spans], axis=0)
            by_layer.append(inside[np.array(result.keyframes)].mean(axis=1))
            chance.append(inside.mean())
            best.append(min(1.0, inside.sum() / len(result.keyframes[0])))
    if not by_layer:
        return None
    shares = {"by_layer": np.mean(by_layer, axis=0), "chance": np.mean(chance), "best": np.mean(best)}
    return {"questions": len(by_layer)} | {name: (100 * share).tolist() for name, share in shares.items()}


def worst_failures(benchmark: Benchmark, cases: Mapping[str, Case], report: Report) -> list[dict[str, Any]]:
    """Every question with a wrong answer or an IoU under 0.5, from the least credit to the most.

    Many have no overlap at all. Among those, the one whose span lies farthest off comes first.
    """
    ranked = []
    for index, sample in enumerate(benchmark.samples):
        own = {name: float(values[index]) for name, values in report.by_question.items() if not np.isnan(values[index])}
        iou, right = own.get("mIoU"), own.get("StrictAcc", own.get("Acc", own.get("ExactMatch")))
        if sample.id not in cases or (right != 0 and (iou is None or iou >= _FOUND_IOU)):
            continue
        case = cases[sample.id]
        failure = {"id": sample.id, "question": case.result.question, "text": case.result.text}
        entry: dict[str, Any] = failure | {"true_text": to_messages(sample, Prompts())[-1]["content"]}
        if iou is not None:
            entry |= {"spans": case.result.spans, "true_spans": sample.spans, "IoU": iou}
        if right is not None:
            entry["right"] = right > 0
        credit = fmean(part for part in (iou, right) if part is not None)
        ranked.append(((credit, own.get("Score", 0), 0 if iou is None else -_miss(case), index), entry))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]


def _miss(case: Case) -> float:
    """The gap between the predicted span and the nearest true one, as a share of the time that the model saw."""
    if not case.result.spans:
        return 0.0
    (start, end), (first, last) = case.result.spans[0], case.window
    return min(max(0.0, true[0] - end, start - true[1]) for true in case.sample.spans) / (last - first)


def _draw_failure(case: Case, true_text: str, path: Path) -> None:
    from divid.inference.answer import Answer
    from divid.plots.evidence import draw_evidence
    from divid.video.read import read_at

    sample, result, times = case.sample, case.result, case.video.times
    assert sample.source is not None
    shown: dict[str, Any] = {"times": times, "keyframes": [[times[i] for i in layer] for layer in result.keyframes]}
    shown |= {"text": f"Model: {result.text:.120}  |  True: {true_text}"}
    if sample.question is not None:  # A benchmark's own prompt may begin with pages of subtitles.
        shown["question"] = result.question[max(result.question.rfind(sample.question), 0) :]
    if not wants_spans(sample):
        shown["spans"] = []
    answer = Answer(**result.model_dump(exclude={"id", "problem"}) | shown)
    draw_evidence([read_at(sample.source, times, size=_THUMBNAIL).frames], case.window, [answer], path, [sample.spans])
