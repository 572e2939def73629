"""LGMR's figures: predicted against true spans, attention over time, and each subparagraph's attention to words."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from divid.plots.figure import PREDICTED, TEMPORAL, TRUE, figure
from divid.storage.files import StrPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from divid.lgmr.grounder import Grounding

Spans = Sequence[Sequence[float]]

_MOST_WORD_PANELS = 32
_MOST_WORD_LABELS = 100


def plot_synopsis(grounding: "Grounding", path: StrPath, *, true_spans: Sequence[Spans] | None = None) -> None:
    """Draw a grounding as PNG or SVG. `true_spans`, if given, holds one list of spans a paragraph."""
    count = len(grounding.spans)
    if true_spans is not None and len(true_spans) != count:
        raise ValueError(f"true_spans has {len(true_spans)} entries; give one list of spans for each of {count}")
    panels = min(count, _MOST_WORD_PANELS)
    heights = 1.4 + 0.6 * count, 0.4 + 1.6 * panels
    with figure(path, 11, sum(heights)) as whole:
        in_time, in_text = whole.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
        spans, attention = in_time.subplots(2, sharex=True, sharey=True)
        _spans(spans, grounding, true_spans)
        _attention_over_time(attention, grounding)
        shown = "" if panels == count else f" (the first {panels} of {count} paragraphs)"
        in_text.suptitle(f"Each subparagraph's attention to words{shown}", fontsize=11)
        for index, axes in enumerate(in_text.subplots(panels, squeeze=False)[:, 0]):
            _attention_to_words(axes, grounding.words[index], grounding.word_attention[index])
            axes.set_ylabel(f"Q{index + 1}")


def _spans(axes: "Axes", grounding: "Grounding", true_spans: Sequence[Spans] | None) -> None:
    kinds = [("predicted", PREDICTED, [[span] for span in grounding.spans])]
    kinds += [] if true_spans is None else [("true", TRUE, list(true_spans))]  # type: ignore[arg-type]
    height = 0.8 / len(kinds)
    for place, (name, colour, by_paragraph) in enumerate(kinds):
        for row, spans in enumerate(by_paragraph):
            bars = [(start, end - start) for start, end in spans]
            axes.broken_barh(bars, (row + 0.1 + place * height, height), color=colour, label=None if row else name)
    rows = len(grounding.spans)
    axes.set_yticks(np.arange(rows) + 0.5, [f"Q{row + 1}" for row in range(rows)])
    axes.set(title="Spans", xlim=grounding.window, ylim=(rows, 0))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)


def _attention_over_time(axes: "Axes", grounding: "Grounding") -> None:
    edges = np.linspace(*grounding.window, grounding.video_attention.shape[1] + 1)
    for row, weights in enumerate(grounding.video_attention, 1):
        axes.stairs(row - 0.9 * weights / weights.max(), edges, baseline=row, fill=True, color=TEMPORAL)
    axes.set(title="Attention over time, scaled to each paragraph's peak", xlabel="seconds")


def _attention_to_words(axes: "Axes", words: Sequence[str], weights: np.ndarray) -> None:
    parts, every = len(weights), math.ceil(len(words) / _MOST_WORD_LABELS)
    axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
    crowded = len(words) * (max(map(len, words)) + 1) > 150
    style: dict[str, Any] = {"rotation": 90, "fontsize": 7} if crowded else {}
    axes.set_xticks(range(0, len(words), every), [word[:12] for word in words[::every]], **style)
    axes.set_yticks([0, parts - 1], ["1", str(parts)])
