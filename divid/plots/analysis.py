"""What a model did over a whole benchmark: the router's words, and how well each layer chose its keyframes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from divid.plots.figure import SPATIAL, TEMPORAL, TRUE, figure
from divid.storage.files import StrPath

Words = Sequence[Mapping[str, Any]]  # Each has a "word", its "weight" and its number of "uses"; the heaviest first.

_WORDS_A_COLUMN = 25


def draw_router_words(temporal: Words, spatial: Words, path: StrPath) -> None:
    """Each branch's words in ranked columns. Unlike the paper's word clouds, they show how large the preference is."""
    columns, rows = math.ceil(len(spatial) / _WORDS_A_COLUMN), min(len(spatial), _WORDS_A_COLUMN)
    with figure(path, max(5.5, 3 * columns), 2 * (0.9 + 0.16 * rows)) as whole:
        branches = ("temporal", temporal, TEMPORAL), ("spatial", spatial, SPATIAL)
        for panel, (name, words, colour) in zip(whole.subfigures(2, squeeze=False)[:, 0], branches, strict=True):
            panel.suptitle(f"Words sent most to the {name} branch (uses in brackets)")
            panel.supxlabel(f"{name} weight, averaged over layers", fontsize=9)
            for column, axes in enumerate(panel.subplots(1, columns, sharex=True, squeeze=False)[0]):
                shown = words[column * rows : (column + 1) * rows]
                axes.plot([word["weight"] for word in shown], range(len(shown)), "o", color=colour, markersize=4)
                axes.set_yticks(range(len(shown)), [f"{word['word']:.18} ({word['uses']:,})" for word in shown])
                axes.set_ylim(rows - 0.5, -0.5)
                axes.locator_params(axis="x", nbins=3)
                axes.ticklabel_format(axis="x", useOffset=False)
                axes.grid(axis="y", alpha=0.3)


def draw_keyframe_shares(by_layer: Sequence[float], chance: float, best: float, path: StrPath) -> None:
    """One bar a layer, with lines for a random and for a perfect choice of frames. All are percentages."""
    with figure(path, 7, 3.2) as whole:
        axes = whole.subplots()
        axes.bar(range(1, len(by_layer) + 1), by_layer, color=TEMPORAL)
        axes.axhline(best, color=TRUE, label=f"a perfect choice ({best:.1f}%)", clip_on=False)
        axes.axhline(chance, color="black", linestyle="--", label=f"a random choice ({chance:.1f}%)")
        axes.set(xlabel="layer", ylabel="keyframes inside a true span (%)", xlim=(0.4, len(by_layer) + 0.6))
        axes.set_ylim(0, min(100, 1.1 * best) or 100)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        whole.legend(loc="outside upper right", ncols=2, frameon=False)
