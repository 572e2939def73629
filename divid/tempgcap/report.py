"""The report: the paper's Table 19, what each filter dropped, and what each threshold met."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from divid.data.samples import Sample
from divid.data.statistics import sample_stats
from divid.tables import aligned
from divid.tempgcap.candidates import FilterLog, Measure
from divid.tempgcap.leakage import HeldOut
from divid.tempgcap.recipe import TempGCapRecipe

VERSION = 1

FILTERS = {
    "bad_record": "a published record that makes no sample",
    "excluded_source": "from a source that resembles a benchmark",
    "held_out_split": "not in the training split",
    "benchmark_video": "a benchmark uses the video",
    "no_timestamps": "the clip's place in its video is unknown",
    "missing_video": "the file is not there",
    "corrupt_video": "the file is damaged, or its times are unreliable",
    "bad_span": "reversed, empty, or outside the video",
    "short_video": "the untrimmed video is too short",
    "duplicate": "a copy of a video, or a span that came before",
    "empty_caption": "the captioner wrote nothing",
    "long_caption": "too many words, or unfinished",
    "shot_changes": "tells of too many shot changes",
    "static_caption": "mostly static description, by the judge",
    "unsettled_boundary": "the picture at a boundary never steadies",
    "repeated_caption": "other clips have the same caption",
    "no_distractors": "too few clips are unlike it",
}

_NEARLY_ALL, _NEARLY_NOTHING = 0.9, 0.001
_COSINE_EDGES = np.linspace(-1, 1, 81)
_SCORE_EDGES = np.arange(7) - 0.5
_STATISTICS = ("videos", "samples", "mean_duration_s", "hours", "mean_words", "mean_span_s")
_MODEL_OF = {
    "sub1.max_static_score": "judge",
    "sub2.min_similarity": "visual_encoder",
    "sub3.max_text_similarity": "text_encoder",
    "sub3.max_visual_similarity": "visual_encoder",
}


def make_report(recipe: TempGCapRecipe, samples: Sequence[Sample], log: FilterLog, held_out: HeldOut) -> dict[str, Any]:
    """Plain JSON. It holds nothing that depends on the machine or the run, so a rerun gives the same bytes."""
    table = _table(recipe, samples, log)
    counts = Counter((row["subset"], row["filter"]) for row in log.dropped)
    filters = {
        name: {subset: counts[subset, name] for subset in recipe.subsets if (subset, name) in log.filters}
        for name in FILTERS
    }
    thresholds = [_threshold(measure, recipe) for measure in log.measures if len(measure.values)]
    warnings = [threshold["warning"] for threshold in thresholds if threshold["warning"]]
    for row in (row for row in table if row["source"] and not row["samples"]):
        own = (each for each in log.dropped if (each["subset"], each["source"]) == (row["subset"], row["source"]))
        name, count = Counter(each["filter"] for each in own).most_common(1)[0]
        warnings.append(
            f"{row['subset']} has no samples from {row['source']}: {name} dropped {count:,} of {row['dropped']:,}"
        )
    positions = Counter(
        (len(clips), clips.index(sample.id)) for sample in samples if (clips := sample.meta.get("clips")) is not None
    )
    return {
        "version": VERSION,
        "table": table,
        "filters": {name: by_subset for name, by_subset in filters.items() if by_subset},
        "benchmark_files": sorted(set(held_out.benchmarks.values())),
        "thresholds": thresholds,
        "positions": {str(parts): [positions[parts, at] for at in range(parts)] for parts, _ in sorted(positions)},
        "warnings": warnings,
        "recipe": recipe.model_dump(mode="json", exclude={"output", "cache", "workers", "devices"}),
    }


def table_cells(row: dict[str, Any]) -> dict[str, str]:
    """A row of the table as people read it."""

    def figure(value: float | None, places: int = 1) -> str:
        return "-" if value is None else f"{value:,.{places}f}"

    return {
        "Name": row["source"] or (f"{row['subset'].capitalize()} sum" if row["subset"] else "All"),
        "Videos": figure(row["videos"], 0),
        "Samples": figure(row["samples"], 0),
        "Mean video (s)": figure(row["mean_duration_s"]),
        "Hours": figure(row["hours"], 1 if (row["hours"] or 0) >= 1 else 3),
        "Mean span (s)": figure(row["mean_span_s"]),
        "Mean words": figure(row["mean_words"]),
        "Spans moved": figure(row["spans_moved"], 0),
        "Dropped": figure(row["dropped"], 0),
    }


def summary(report: dict[str, Any]) -> str:
    """The table and the filters' counts, for a terminal."""
    cells = [table_cells(row) for row in report["table"]]
    table = aligned([list(cells[0]), *(list(each.values()) for each in cells)])
    dropped = [f"{count:,} {name}" for name, each in report["filters"].items() if (count := sum(each.values()))]
    return f"{table}\n\nDropped: {', '.join(dropped) or 'none'}"


def _table(recipe: TempGCapRecipe, samples: Sequence[Sample], log: FilterLog) -> list[dict[str, Any]]:
    """A row for each source, for each subset (`source` is None), and for all (`subset` is None too)."""
    groups: dict[tuple[str | None, str | None], list[Sample]] = defaultdict(list)
    for sample in samples:
        for key in _rows_of(sample.meta):
            groups[key].append(sample)
    dropped = Counter(key for row in log.dropped for key in _rows_of(row))

    def row(subset: str | None, source: str | None, domain: str = "") -> dict[str, Any]:
        own = groups[subset, source]
        figures = sample_stats(own)
        counts = {"spans_moved": sum("annotated" in each.meta for each in own), "dropped": dropped[subset, source]}
        return (
            {"subset": subset, "source": source, "domain": domain} | {key: figures[key] for key in _STATISTICS} | counts
        )

    rows = []
    for name, subset in recipe.subsets.items():
        rows += [*(row(name, source.name, source.domain) for source in subset.sources), row(name, None)]
    return [*rows, row(None, None)]


def _rows_of(fields: dict[str, Any]) -> list[tuple[str | None, str | None]]:
    return [(fields["subset"], fields["source"]), (fields["subset"], None), (None, None)]


def _threshold(measure: Measure, recipe: TempGCapRecipe) -> dict[str, Any]:
    values, role = measure.values.astype(np.float64), _MODEL_OF[measure.setting]
    rejected = int((values > measure.threshold if measure.rejects_above else values < measure.threshold).sum())
    edges = _SCORE_EDGES if role == "judge" else _COSINE_EDGES
    low, median, high = (round(value, 3) for value in np.quantile(values, [0.05, 0.5, 0.95]).tolist())
    share, model = rejected / len(values), getattr(recipe.models, role)
    verdict = "nearly all" if share >= _NEARLY_ALL else "nothing" if not rejected else "nearly nothing"
    warning = (
        f"{measure.setting}={measure.threshold:g} rejects {verdict}: {rejected:,} of {len(values):,} {measure.what}. "
        f"With {model}, the middle 90% of the values lie from {low:g} to {high:g}; check that it suits this model"
    )
    return {
        "setting": measure.setting,
        "threshold": measure.threshold,
        "rejects": "above" if measure.rejects_above else "below",
        "model": model,
        "what": measure.what,
        "count": len(values),
        "rejected": rejected,
        "percentiles": {"5": low, "50": median, "95": high},
        "edges": edges.round(3).tolist(),
        "counts": np.histogram(values.clip(edges[0], edges[-1]), edges)[0].tolist(),
        "warning": None if _NEARLY_NOTHING <= share < _NEARLY_ALL else warning,
    }
