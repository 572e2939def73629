"""QVHighlights' metrics of ranked moments and of highlights, and a model's evidence in the form that they score."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from divid.data.datasets.grounding import SALIENCY
from divid.data.predictions import Prediction
from divid.data.samples import Sample
from divid.evaluation.metrics import Spans, Values, overlap

_CLIP_S = 2
_MOST_SPANS = 10
_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
_LENGTHS_S = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}  # Over the first, and up to the second.
_RATINGS = {"Fair": 2, "Good": 3, "VeryGood": 4}  # The least rating of a highlight.


def with_scores(sample: Sample, prediction: Prediction, times: Sequence[float], scores: Sequence[float]) -> Prediction:
    """A span scores 1 over its rank, and a clip what the frames' `scores` are at its middle, on lines between them."""
    if SALIENCY not in sample.meta:
        return prediction
    ranks = tuple(1 / rank for rank, _ in enumerate(prediction.spans or (), 1))
    middles = (np.arange(_clips(sample)) + 0.5) * _CLIP_S
    clips = tuple(np.interp(middles, times, scores).tolist()) if scores else None
    return replace(prediction, span_scores=ranks or None, clip_scores=clips)


def ranking_metrics(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> dict[str, Values]:
    """One percentage a query for each metric, or NaN where the metric does not cover it."""
    pairs = list(zip(samples, predictions, strict=True))
    rows = [_moment_metrics(*pair) for pair in pairs]
    if any(prediction.clip_scores for prediction in predictions):
        if unrated := next((sample for sample in samples if SALIENCY not in sample.meta), None):
            raise ValueError(f"{unrated.where}: has no saliency_scores to hold the predictions' clip_scores against")
        if lacking := [one for one in predictions if not one.clip_scores and one.spans is not None]:
            what = f"{len(lacking):,} predictions have no clip_scores, and get 0 in the highlight metrics"
            warnings.warn(f"{what}; the first is {lacking[0].where}", stacklevel=1)
        if odd := [one for sample, one in pairs if one.clip_scores and len(one.clip_scores) != _clips(sample)]:
            what = f"{len(odd):,} predictions have not one of clip_scores for each {_CLIP_S} s of the video"
            warnings.warn(f"{what}, and are cut or filled with 0; the first is {odd[0].where}", stacklevel=1)
        rows = [row | _highlight_metrics(*pair) for row, pair in zip(rows, pairs, strict=True)]
    return {name: 100 * np.array([row[name] for row in rows]) for name in rows[0]}


def _clips(sample: Sample) -> int:
    return int((sample.duration or 0) / _CLIP_S)


def _moment_metrics(sample: Sample, prediction: Prediction) -> dict[str, float]:
    """The first spans as they are written, then by their scores. A range of lengths keeps only its own true spans."""
    spans, scores = list(prediction.spans or ())[:_MOST_SPANS], prediction.span_scores
    if scores is not None:
        spans = [spans[place] for place in sorted(range(len(spans)), key=lambda place: -scores[place])]
    whole = _moment_precisions(spans, sample.spans)
    row = {"mAP": whole.mean()} | {f"mAP@{t}": whole[_THRESHOLDS.index(t)] for t in (0.5, 0.75)}
    for name, (least, most) in _LENGTHS_S.items():
        true = [span for span in sample.spans if least < span[1] - span[0] <= most]
        own = whole if len(true) == len(sample.spans) else _moment_precisions(spans, true)
        row[f"mAP-{name}"] = own.mean() if true else np.nan
    return row


def _moment_precisions(ranked: Spans, true: Spans) -> Values:
    """The interpolated average precision at each threshold. Each span claims the best true one that is still free."""
    hits = np.zeros((len(_THRESHOLDS), len(ranked)))
    claimed: list[set[int]] = [set() for _ in _THRESHOLDS]
    for rank, span in enumerate(ranked):
        matches = sorted(((_iou(span, other), place) for place, other in enumerate(true)), reverse=True)
        for row, (threshold, taken) in enumerate(zip(_THRESHOLDS, claimed, strict=True)):
            if free := [place for value, place in matches if value >= threshold and place not in taken]:
                taken.add(free[0])
                hits[row, rank] = 1
    precision = hits.cumsum(axis=1) / np.arange(1, len(ranked) + 1)
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return (hits * best_from_here).sum(axis=1) / max(len(true), 1)


def _iou(first: Sequence[float], second: Sequence[float]) -> float:
    """With the union as a sum, as the official scorer has it here. At a threshold, the rounding decides."""
    shared = overlap(first, second)
    return shared / ((first[1] - first[0]) + (second[1] - second[0]) - shared) if shared else 0.0


def _highlight_metrics(sample: Sample, prediction: Prediction) -> dict[str, float]:
    """Average precision is a mean over the raters. The best clip is a hit if any of them calls it a highlight."""
    rated, given = sample.meta[SALIENCY], np.array(prediction.clip_scores or ())
    ratings = np.zeros((_clips(sample), len(rated["scores"][0])))
    ratings[rated["clips"]] = rated["scores"]
    scores = np.zeros(len(ratings))
    scores[: len(given)] = given[: len(scores)]
    row = {}
    for name, least in _RATINGS.items():
        wanted = ratings >= least
        row[f"HL-mAP-{name}"] = _clip_precisions(scores, wanted).mean() if len(given) else 0.0
        row[f"HL-Hit1-{name}"] = float(len(given) > 0 and wanted[given.argmax() :][:1].any())
    return row


def _clip_precisions(scores: Values, wanted: NDArray[np.bool_]) -> Values:
    """For each rater, the mean interpolated precision at the scores that add a highlight, however many each adds."""
    order = np.argsort(-scores)
    last_of_equals = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found = wanted[order].cumsum(axis=0)[last_of_equals]
    best_from_here = np.maximum.accumulate((found / (last_of_equals[:, None] + 1))[::-1])[::-1]
    adds = np.diff(found, axis=0, prepend=0) > 0
    return (best_from_here * adds).sum(axis=0) / np.maximum(adds.sum(axis=0), 1)
