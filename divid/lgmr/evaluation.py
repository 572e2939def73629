"""Scoring a model on annotated synopses, by the metrics of the supplement's tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import regex

from divid.data.predictions import Prediction, write_predictions
from divid.data.values import Span
from divid.evaluation.metrics import grounding_metrics
from divid.lgmr.dataset import Examples, Sources
from divid.lgmr.grounder import Grounder, Grounding
from divid.lgmr.synopses import Paragraph, Synopsis, with_durations
from divid.plots.lgmr import plot_synopsis
from divid.progress import track
from divid.storage.files import StrPath

THRESHOLDS = (0.1, 0.3, 0.5, 0.7)

Found = tuple[Paragraph, Span]


def evaluate(
    grounder: Grounder,
    synopses: Sequence[Synopsis],
    video_features: Sequence[StrPath],
    text_features: StrPath | None,
    *,
    alone: bool,
    out: StrPath | None,
    plots: StrPath | None,
) -> dict[str, float]:
    """What `divid lgmr eval` does. Features come from the folders that are given, else from the model's encoders."""
    config = grounder.model.config
    video, text = video_features or grounder._video_encoder, text_features or grounder._text_encoder
    sources = Sources(video, text, config.steps_per_second, config.video_widths, config.text_width)
    examples = Examples(with_durations(synopses, measure_all=not video_features), sources)
    found: list[Found] = []
    for number, (paragraphs, grounding) in enumerate(ground_all(grounder, examples, alone=alone), 1):
        found += zip(paragraphs, grounding.spans, strict=True)
        if plots is not None:
            name, true_spans = regex.sub(r"[^\w-]", "_", paragraphs[0].id)[:60], [each.spans for each in paragraphs]
            plot_synopsis(grounding, Path(plots, f"{number:04}-{name}.png"), true_spans=true_spans)
    if out is not None:
        write_predictions(out, (Prediction(paragraph.id, (span,)) for paragraph, span in found))
    return {"paragraphs": len(found), **metrics(found)}


def ground_all(
    grounder: Grounder, examples: Examples, indices: Sequence[int] | None = None, *, alone: bool = False
) -> Iterator[tuple[Sequence[Paragraph], Grounding]]:
    """Each synopsis's paragraphs with their grounding. With `alone`, the model gets one paragraph at a time."""
    for index in track(range(len(examples)) if indices is None else indices, "Grounding"):
        synopsis, example = examples.synopses[index], examples[index]
        groups = [(paragraph,) for paragraph in synopsis.paragraphs] if alone else [synopsis.paragraphs]
        for paragraphs, part in zip(groups, example.alone() if alone else [example], strict=True):
            with synopsis.blamed():
                grounding = grounder._run([part])[0]
            yield paragraphs, grounding


def metrics(found: Sequence[Found]) -> dict[str, float]:
    """R@0.1 to R@0.7 and mIoU, in percent, over all paragraphs."""
    return grounding_metrics([[span] for _, span in found], [paragraph.spans for paragraph, _ in found], THRESHOLDS)
