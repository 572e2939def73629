"""Each benchmark's official rules, and the figures that the paper reports on it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from divid.data.predictions import Prediction
from divid.data.samples import Sample
from divid.evaluation.answers import cgbench_letters, mvbench_letters, videomme_letters
from divid.evaluation.highlights import ranking_metrics
from divid.evaluation.metrics import Spans, Values, best_iou, set_iou


class Outcomes(NamedTuple):
    """One value a question. NaN where the question has no such value, and is left out of the metrics that need it."""

    iou: Values
    iop: Values
    right: Values  # The right option, or the judge's yes.
    exact: Values  # A free answer that equals the true one.
    score: Values  # The judge's, from 0 to 5.
    named: Values  # How many options the benchmark's own scorer reads in the text.


Metric = Callable[[Outcomes], Values]  # Every metric is the mean of one value a question.


def _reaches(values: Values, *thresholds: float) -> Values:
    """The percentage of the thresholds that each value reaches."""
    return np.where(np.isnan(values), np.nan, 100 * np.mean([values >= t for t in thresholds], axis=0))


_CGBENCH_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5)
_METRICS: dict[str, Metric] = {
    "R@0.3": lambda o: _reaches(o.iou, 0.3),
    "R@0.5": lambda o: _reaches(o.iou, 0.5),
    "R@0.7": lambda o: _reaches(o.iou, 0.7),
    "mIoU": lambda o: 100 * o.iou,
    "IoP@0.3": lambda o: _reaches(o.iop, 0.3),
    "IoP@0.5": lambda o: _reaches(o.iop, 0.5),
    "mIoP": lambda o: 100 * o.iop,
    "Acc": lambda o: 100 * o.right,
    "StrictAcc": lambda o: 100 * o.right * ~(o.named > 1),
    "Acc@GQA": lambda o: o.right * _reaches(o.iop, 0.5),
    "Acc@IoU": lambda o: o.right * _reaches(o.iou, 0.5),
    "ExactMatch": lambda o: 100 * o.exact,
    "Score": lambda o: o.score,
}
_CGBENCH_METRICS: dict[str, Metric] = {
    "Rec@IoU": lambda o: _reaches(o.iou, *_CGBENCH_THRESHOLDS),
    "Acc@IoU": lambda o: o.right * _reaches(o.iou, *_CGBENCH_THRESHOLDS),
    "Acc@IoU>0": lambda o: o.right * 100 * np.sign(o.iou),  # As the paper words Acc@IoU.
}


def _among_answered(outcomes: Outcomes) -> Values:
    """Video-MME leaves out a text in which it finds no letter, and gives 0 if that leaves none."""
    unanswered = outcomes.named == 0
    return np.where(unanswered & ~unanswered.all(), np.nan, 100 * outcomes.right)


def _by_type(sample: Sample) -> Iterable[str]:
    """The type causal/why also counts as causal."""
    return () if sample.type is None else {sample.type, sample.type.partition("/")[0]}


def _videomme_kinds(sample: Sample) -> Iterable[str]:
    return [f"task_type/{sample.type}", *(f"{key}/{value}" for key, value in sample.meta.items())]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How one benchmark is scored."""

    split: str  # The default one.
    metrics: Mapping[str, Metric]
    iou: Callable[[Spans, Spans], float] = best_iou
    swaps_reversed: bool = False
    compares_option_text: bool = False  # So either copy of a repeated right option counts.
    letters_in: Callable[[str], list[str]] | None = None  # Its scorer's own reading of a text; any letter may be right.
    unparsable_note: str = ""  # Where such a prediction does not simply count as wrong.
    ranking: Callable[[Sequence[Sample], Sequence[Prediction]], Mapping[str, Values]] | None = None  # Further metrics.
    kinds: Callable[[Sample], Iterable[str]] = _by_type  # The rows of the breakdown in which a question counts.
    splits_are_parts: bool = False  # Of the default one, whose predictions serve for each of them.
    paper_split: str | None = None  # Where it is known.
    paper: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


def _metrics(names: str) -> dict[str, Metric]:
    return {name: _METRICS[name] for name in names.split()}


def _paper(names: str, rows: Mapping[str, tuple[float, ...]]) -> dict[str, dict[str, float]]:
    return {f"{label} (paper)": dict(zip(names.split(), row, strict=True)) for label, row in rows.items()}


def _open_ended(accuracy: float, score: float) -> Rules:
    paper = _paper("Acc Score", {"Divid": (accuracy, score)})  # Table 13
    return Rules(split="test", metrics=_metrics("Acc Score ExactMatch"), paper=paper)


_GROUNDING = _metrics("R@0.3 R@0.5 R@0.7 mIoU")

RULES: Mapping[str, Rules] = {
    "charades_sta": Rules(
        split="test",
        metrics=_GROUNDING,
        swaps_reversed=True,
        paper_split="test",
        paper=_paper(  # Tables 1 and 14
            "R@0.5 R@0.7 mIoU",
            {
                "Divid 1.5B": (51.4, 26.9, 47.3),
                "Divid 7B": (59.5, 31.3, 51.3),
                "Divid 7B, fine-tuned": (72.6, 50.8, 61.3),
            },
        ),
    ),
    "nextgqa": Rules(
        split="val",
        metrics=_metrics("Acc@GQA mIoP IoP@0.3 IoP@0.5 mIoU R@0.3 R@0.5 Acc"),
        compares_option_text=True,
        paper_split="test",  # The paper does not say, but its rivals' rows are their published ones on test.
        paper=_paper(  # Table 3
            "R@0.3 R@0.5 mIoU IoP@0.3 IoP@0.5 mIoP Acc@GQA",
            {
                "Divid 1.5B": (47.5, 26.8, 32.9, 52.0, 33.7, 38.9, 26.4),
                "Divid 7B": (51.3, 27.5, 34.5, 54.6, 38.2, 40.8, 29.2),
            },
        ),
    ),
    "rextime": Rules(
        split="val",
        metrics=_GROUNDING | _metrics("Acc Acc@IoU"),
        paper=_paper(  # Table 4
            "R@0.3 R@0.5 mIoU Acc@IoU",
            {"Divid 1.5B": (40.50, 26.82, 29.71, 18.57), "Divid 7B": (42.56, 31.05, 35.78, 22.26)},
        ),
    ),
    "cgbench": Rules(
        split="mini",
        metrics=_metrics("Acc mIoU") | _CGBENCH_METRICS | _metrics("R@0.3 R@0.5"),
        iou=set_iou,
        letters_in=cgbench_letters,
        paper=_paper(  # Table 2
            "mIoU Rec@IoU Acc@IoU>0", {"Divid 1.5B": (4.77, 6.40, 2.37), "Divid 7B": (5.74, 8.36, 4.11)}
        ),
    ),
    "nextqa": Rules(split="val", metrics=_metrics("Acc"), paper=_paper("Acc", {"Divid": (79.4,)})),  # Table 15
    "msvd_qa": _open_ended(75.5, 4.1),
    "msrvtt_qa": _open_ended(61.2, 3.6),
    "activitynet_qa": _open_ended(51.8, 3.5),
    "qvhighlights": Rules(split="val", metrics=_metrics("R@0.5 R@0.7 mIoU"), ranking=ranking_metrics),
    "videomme": Rules(
        split="test",
        metrics={"Acc": _among_answered} | _metrics("StrictAcc"),
        letters_in=videomme_letters,
        unparsable_note=" in StrictAcc, while the official Acc leaves out a text with no letter",
        kinds=_videomme_kinds,
        splits_are_parts=True,
    ),
    "mvbench": Rules(
        split="test", metrics=_metrics("Acc StrictAcc"), letters_in=mvbench_letters, splits_are_parts=True
    ),
    "activitynet_captions": Rules(split="val_2", metrics=_GROUNDING),
    "samples": Rules(split="all", metrics=_GROUNDING | _metrics("mIoP Acc Acc@GQA Score ExactMatch")),
}
