"""`divid calibrate`: fit the weights of the score of `search` and `ground` to labelled clips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from divid.data.samples import Sample, read_samples
from divid.data.values import Span
from divid.evaluation.groups import Group, find_videos, group_by_video
from divid.inference.encoded_video import encode
from divid.inference.grounding import Finders, Grounder
from divid.inference.model import VideoModel
from divid.inference.settings import load_with
from divid.progress import track
from divid.searching.calibration import Calibration, Weights
from divid.searching.engine import Footage, Found, Rule, find
from divid.searching.likeness import Floats
from divid.storage.files import check_file_place, check_not_an_input
from divid.storage.versions import located
from divid.tables import Row

_FOLDS, _FEWEST_QUERIES = 7, 10
# The weights of a logit, a verdict and the offset before any label is seen, and how firmly each is held. A few dozen
# queries say little about the logit's, since it goes together with the verdict.
_PRIOR, _FIRMNESS = np.array([0.2, 1.0, 0.0]), np.array([100, 2, 1e-3])
_EVIDENCE = {"both": "the encoder and the model", "model": "the model alone", "encoder": "the encoder alone"}


@dataclass(frozen=True)
class Example:
    """One query, with every frame's logit and verdict, so that the engine can run on it again and again."""

    clip: int
    query: str
    spans: Sequence[Span]  # none, if it does not occur
    logits: Floats
    verdicts: Floats
    by_encoder: Footage
    by_model: Footage

    def run(self, evidence: str, weights: Weights) -> tuple[Footage, Found]:
        footage, logits = (self.by_model, None) if evidence == "model" else (self.by_encoder, self.logits)
        ask = None if evidence == "encoder" else lambda frame: float(self.verdicts[frame])
        return footage, find(self.query, footage, logits, ask, weights)


def calibrate(
    files: Sequence[Path],
    out: Path,
    model: str | None,
    encoder: str | None,
    device: str | None,
    settings: dict[str, str],
) -> list[Row]:
    """Write the calibration, and return its figures on held-out clips. The arguments are the command's."""
    check_file_place(out)
    check_not_an_input(out, files)
    samples = [sample for file in files for sample in read_samples(file, labelled=False)]
    if other := next((sample for sample in samples if sample.query is None), None):
        raise ValueError(f'{other.where}: has no "query"; give queries with their spans, and some that have none')
    groups, present = group_by_video(samples), sum(bool(sample.spans) for sample in samples)
    if min(present, len(samples) - present) < _FEWEST_QUERIES or len(groups) < 3:
        raise ValueError(
            f"{files[0]}: calibrating needs 3 videos, {_FEWEST_QUERIES} queries with spans and as many without; "
            f"these have {len(groups)}, {present} and {len(samples) - present}"
        )
    groups = find_videos(groups, None, skip_missing=False)
    loaded = load_with(model, settings, device=device)
    finders, examples = Finders(loaded, encoder), list[Example]()
    for clip, group in enumerate(track(groups, "Asking about every frame")):
        grounder = _grounder(loaded, finders, group)
        examples += [_example(clip, sample, grounder) for sample in group.samples]
    ids = {"model_ids": grounder.checker.ids, "encoder_ids": finders.matcher().ids}
    rows = [{"evidence": name} | cross_validate(examples, evidence) for evidence, name in _EVIDENCE.items()]
    names = {"model": loaded.model.name_or_path, "encoder": finders.matcher().name}
    calibration = Calibration(**ids, **{evidence: fit(examples, evidence) for evidence in _EVIDENCE})  # type: ignore[arg-type]
    calibration.write(out, fitted_for=names, clips=len(groups), queries=len(samples), cross_validated=rows)
    return rows


def _grounder(loaded: VideoModel, finders: Finders, group: Group) -> Grounder:
    first = group.first
    assert first.source is not None
    with located(first.where):
        stream = loaded.processor.reader.stream(first.source, start=first.start, end=first.end)
        grounder = Grounder(loaded, finders, encode(loaded.model, loaded.processor, stream, first.start, first.end))
    grounder.matcher = finders.matcher()
    return grounder


def _example(clip: int, sample: Sample, grounder: Grounder) -> Example:
    query, footages = str(sample.query), [grounder.footage(by_encoder=by) for by in (True, False)]
    verdicts = np.array([grounder.verdict(query, frame) for frame in range(len(footages[0].looks))], np.float32)
    logits = grounder.logits(query)
    assert logits is not None
    return Example(clip, query, sample.spans, logits, verdicts, *footages)


def cross_validate(examples: Sequence[Example], evidence: str) -> Row:
    """Each clip is judged by weights that were fitted without it."""
    spans: list[tuple[Example, list[Span]]] = []
    for fold in sorted({one.clip % _FOLDS for one in examples}):
        weights = fit([one for one in examples if one.clip % _FOLDS != fold], evidence)
        for one in (one for one in examples if one.clip % _FOLDS == fold):
            footage, found = one.run(evidence, weights)
            spans.append((one, [moment.span(footage) for moment in found.moments]))
    overlaps = [_overlap(own, one.spans) for one, own in spans if one.spans]
    return {
        "missed (%)": 100 * fmean(overlap == 0 for overlap in overlaps),
        "invented (%)": 100 * fmean(bool(own) for one, own in spans if not one.spans),
        "IoU": fmean(overlaps),
    }


def fit(examples: Sequence[Example], evidence: str) -> Weights:
    """First whether a query occurs, from its best frame; then how far an occurrence reaches.

    Which frame is best depends on the weights, so they are fitted twice.
    """
    uses = np.array([evidence != "model", evidence != "encoder"], float)
    logits, verdicts = (np.concatenate([getattr(one, name) for one in examples]) for name in ("logits", "verdicts"))
    slope, intercept = np.polyfit(logits, verdicts, 1) if uses.all() else (0, verdicts.mean() * uses[1])
    expected = {"expected_verdict": float(intercept), "verdict_per_logit": float(slope)}
    weights = Weights(logit=0.5 * uses[0], verdict=uses[1], offset=3 * uses[0], **expected)
    for _ in range(2):
        runs = [one.run(evidence, weights) for one in examples]
        known = [np.isin(range(len(found.odds)), list(found.verdicts)) | (not found.verdicts) for _, found in runs]
        peaks = [int(np.where(own, found.odds, -np.inf).argmax()) for own, (_, found) in zip(known, runs, strict=True)]
        x = np.array([(one.logits[peak], one.verdicts[peak]) for one, peak in zip(examples, peaks, strict=True)]) * uses
        logit, verdict, offset = _logistic(x, np.array([bool(one.spans) for one in examples]), _PRIOR * [*uses, 1])
        weights = replace(weights, logit=logit, verdict=verdict, offset=offset)

    present = [(one, *one.run(evidence, weights)) for one in examples if one.spans]

    def overlap(tried: Weights) -> float:
        def spans(one: Example, footage: Footage, found: Found) -> list[Span]:
            rule = Rule(one.query, footage, tried, 0, True)
            return [moment.span(footage) for moment in rule.moments(found.odds, found.odds)]

        return sum(_overlap(spans(*each), each[0].spans) for each in present)

    # A grid, in units of how much the log-odds vary within a clip.
    unit = fmean(float(found.odds.std()) for *_, found in present) or 1
    grid = product(unit * np.arange(1, 3.1, 0.25), (1.0, 2.0, 3.0))
    return max((replace(weights, drop=float(drop), sure=sure, dip=float(drop) / 4) for drop, sure in grid), key=overlap)


def _logistic(x: Any, y: Any, prior: Any) -> list[float]:
    """By Newton's method. Queries that occur and queries that do not weigh the same in all."""
    x = np.pad(x, ((0, 0), (0, 1)), constant_values=1)
    shares = np.where(y, 0.5 / max(y.mean(), 1e-9), 0.5 / max(1 - y.mean(), 1e-9))
    ridge, weights = np.diag(_FIRMNESS), np.zeros(3)
    for _ in range(30):
        chances = (1 + np.tanh(x @ weights / 2)) / 2
        curvature = x.T * shares * chances * (1 - chances) @ x + ridge
        weights -= np.linalg.solve(curvature, x.T @ (shares * (chances - y)) + ridge @ (weights - prior))
    return weights.tolist()


def _overlap(found: Sequence[Span], true: Sequence[Span]) -> float:
    """The IoU of all that was found and all that is true, as two sets of tenths of a second."""
    a, b = (
        {at for start, end in spans for at in range(round(10 * start), math.ceil(10 * end))} for spans in (found, true)
    )
    return len(a & b) / max(len(a | b), 1)
