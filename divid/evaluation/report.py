"""From one value a question to a report: means, intervals and the breakdown by question type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divid.evaluation.benchmark import Benchmark
from divid.evaluation.metrics import Values
from divid.tables import aligned

_VERSION = 1
_RESAMPLES = 1000
_COLUMNS = 9  # The most metrics side by side.


@dataclass(frozen=True)
class Report:
    """A benchmark's results. Metrics are percentages, but for the judge's `Score`, which runs from 0 to 5."""

    benchmark: str
    split: str
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # 95%, from resampling videos. Empty with a single video.
    by_type: dict[str, dict[str, float]]  # Each type's metrics, and its count of "questions".
    counts: dict[str, int]  # questions, videos, missing, unparsable; with a judge, unreadable_verdicts.
    judge: str | None
    by_question: dict[str, Values] = field(repr=False, compare=False)  # In the samples' order. NaN: not counted.

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which `--json` prints."""
        head = {"version": _VERSION, "benchmark": self.benchmark, "split": self.split}
        judge = {} if self.judge is None else {"judge": self.judge}
        return head | self.metrics | self.counts | judge | {"intervals": self.intervals, "by_type": self.by_type}

    def to_text(self, beside: Mapping[str, Mapping[str, float]] | None = None) -> str:
        """A table for people, with the rows of `beside`, such as the paper's, under ours."""
        names = list(self.metrics)
        tables = [self._table(names[first : first + _COLUMNS], beside) for first in range(0, len(names) or 1, _COLUMNS)]
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.counts.items())
        judged = "" if self.judge is None else f"; judged by {self.judge}"
        return f"{self.benchmark} ({self.split}): {counts}{judged}\n" + "\n\n".join(tables)

    def _table(self, names: list[str], beside: Mapping[str, Mapping[str, float]] | None) -> str:
        def row(label: str, values: Mapping[str, float]) -> list[str]:
            return [label, *(f"{values[name]:.2f}" if name in values else "-" for name in names)]

        rows = [["", *names], row("all", self.metrics)]
        if self.intervals:
            rows += [
                row(label, {name: ends[side] for name, ends in self.intervals.items()})
                for side, label in enumerate(["  95% from", "  95% to"])
            ]
        rows += [row(label, values) for label, values in (beside or {}).items()]
        rows += [row(f"{kind} ({values['questions']:,})", values) for kind, values in self.by_type.items()]
        return aligned(rows)


def summarise(benchmark: Benchmark, values: Mapping[str, Values], counts: dict[str, int], judge: str | None) -> Report:
    """The report for each metric's `values`, one a sample. A metric with no value at all is left out."""
    values = {name: column for name, column in values.items() if not np.isnan(column).all()}
    numbers: dict[object, int] = {}
    videos = [numbers.setdefault(sample.video or (sample.id,), len(numbers)) for sample in benchmark.samples]
    members: dict[str, list[int]] = {}
    for index, sample in enumerate(benchmark.samples):
        for kind in benchmark.rules.kinds(sample):
            members.setdefault(kind, []).append(index)
    by_type = {kind: {"questions": len(rows)} | _means(values, rows) for kind, rows in sorted(members.items())}
    counts = {"questions": len(videos), "videos": len(numbers)} | counts
    means = _means(values, slice(None))
    return Report(benchmark.name, benchmark.split, means, intervals(values, videos), by_type, counts, judge, values)


def _means(values: Mapping[str, Values], rows: list[int] | slice) -> dict[str, float]:
    chosen = {name: column[rows] for name, column in values.items()}
    return {name: float(np.nanmean(column)) for name, column in chosen.items() if not np.isnan(column).all()}


def intervals(values: Mapping[str, Values], videos: Sequence[int]) -> dict[str, tuple[float, float]]:
    """Percentile bootstrap. Questions on one video rise and fall together, so whole videos are drawn."""
    count = max(videos) + 1
    if count < 2 or not values:
        return {}
    sums = np.array([np.bincount(videos, np.nan_to_num(column), count) for column in values.values()])
    sizes = np.array([np.bincount(videos, ~np.isnan(column), count) for column in values.values()])
    generator = np.random.default_rng(0)  # The same files always give the same report.
    means = np.empty((_RESAMPLES, len(values)))
    with np.errstate(invalid="ignore"):  # A draw may miss every question that a metric covers.
        for mean in means:
            drawn = np.bincount(generator.integers(count, size=count), minlength=count).astype(np.float64)
            mean[:] = (sums @ drawn) / (sizes @ drawn)
    low, high = np.nanpercentile(means, [2.5, 97.5], axis=0).tolist()
    return dict(zip(values, zip(low, high, strict=True), strict=True))
