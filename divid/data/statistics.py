"""The figures that describe a set of samples, as in the paper's Table 19. No video is opened."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from divid.data.samples import Sample
from divid.storage.scratch import Scratch


def sample_stats(samples: Iterable[Sample]) -> dict[str, Any]:
    """Counts and means, in one pass. Durations cover the videos whose samples state one; a mean of nothing is None."""
    videos, timed, tasks = Scratch(), Scratch(), Counter[str]()
    known, lengths, words, count = array("d"), array("d"), array("d"), 0
    for sample in samples:
        if sample.video is not None:
            count += videos.add(repr(sample.video), 0)
            if (duration := _stated_duration(sample)) is not None and timed.add(repr(sample.video), 0):
                known.append(duration)
        lengths.extend(end - start for start, end in sample.spans)
        words.append(len(_text(sample).split()))
        tasks[sample.task] += 1
    return {
        "videos": count,
        "samples": len(words),
        "mean_duration_s": _mean(known),
        "hours": sum(known) / 3600 if known else None,
        "mean_words": _mean(words),
        "videos_without_duration": count - len(known),
        "spans": len(lengths),
        "mean_span_s": _mean(lengths),
        "tasks": dict(tasks.most_common()),
    }


def _stated_duration(sample: Sample) -> float | None:
    if sample.duration is None and isinstance(sample.video, tuple) and all(part.end for part in sample.video):
        return sum((part.end or 0.0) - (part.start or 0.0) for part in sample.video)
    return sample.duration


def _text(sample: Sample) -> str:
    replies = " ".join(message.content for message in sample.messages if message.role == "assistant")
    return sample.query or sample.caption or sample.question or replies


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
