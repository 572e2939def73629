"""The report and the spot check as HTML. Each page is one file with no script, and every value in it is escaped."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from divid.data.prompts import Prompts
from divid.data.samples import Sample
from divid.tempgcap.candidates import seeded
from divid.tempgcap.recipe import SUBSETS, TempGCapRecipe
from divid.tempgcap.report import FILTERS, table_cells
from divid.tempgcap.runner import Runner, Step
from divid.tempgcap.videos import unless_damaged
from divid.video.read import frame_times
from divid.video.sampling import within
from divid.video.types import Source
from divid.video.write import thumbnails

_INSIDE, _OUTSIDE = 5, 3  # Frames of a filmstrip in the span, and on each side of it.
_HEIGHT = 120


def report_page(report: dict[str, Any]) -> str:
    """The report, with a histogram for each threshold."""
    return _render("report.html", report=report, cells=table_cells, filters=FILTERS)


def audit_page(recipe: TempGCapRecipe, samples: Sequence[Sample], runner: Runner) -> str:
    """Random samples of each source, each with its filmstrip, span and caption."""
    groups: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.meta["subset"], sample.meta["source"]].append(sample)
    shown = {
        key: [own[index] for index in seeded(recipe.seed, "audit", *key).permutation(len(own))[: recipe.audit_samples]]
        for key, own in groups.items()
    }
    every = [sample for own in shown.values() for sample in own]
    done = runner.map(Step("drawing_filmstrips", _filmstrips, {}), [[(each.source, each.spans[0])] for each in every])
    strips = {every[index].id: strip for index, (strip,) in done}
    totals = {key: len(own) for key, own in groups.items()}
    return _render("audit.html", shown=shown, totals=totals, strips=strips, prompts=Prompts(), seed=recipe.seed)


def _render(name: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return pages.get_template(name).render(subsets=SUBSETS, **values)


def _filmstrips(jobs: Sequence[tuple[Source, tuple[float, float]]]) -> list[list[dict[str, Any]] | str]:
    return [unless_damaged(_filmstrip, source, span) for source, span in jobs]


def _filmstrip(source: Source, span: tuple[float, float]) -> list[dict[str, Any]]:
    """Frames before, in and after the span. They include the two on either side of each boundary."""
    times = frame_times(source)
    inside = within(times, *span)
    stretches = [
        (inside.start - 1, 0, _OUTSIDE),
        (inside.start, inside.stop - 1, _INSIDE),
        (inside.stop, len(times) - 1, _OUTSIDE),
    ]
    chosen = np.unique(
        np.concatenate(
            [np.linspace(first, last, count).round() for first, last, count in stretches if 0 <= first < len(times)]
        )
    ).astype(int)
    pictures = thumbnails(source, times[chosen], _HEIGHT)
    return [
        {"time": float(times[frame]), "inside": bool(inside.start <= frame < inside.stop), "jpeg": picture}
        for frame, picture in zip(chosen, pictures, strict=True)
    ]
