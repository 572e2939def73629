"""What passes through the filters, and the record of what they did."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from divid.data.samples import Sample
from divid.data.values import Span
from divid.storage.disk_cache import digest


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One stretch of one video, on its way to becoming a sample."""

    id: str
    subset: str
    source: str
    where: str  # The file and line of its annotation.
    video: str  # As annotated at first, and absolute once it is found.
    span: Span | None  # None for the whole video, until its duration is known.
    caption: str = ""
    detailed: bool = False
    dataset: str = ""  # The data set that the annotation itself names, if it does.
    split: str = "train"
    duration: float = 0.0
    end: float | None = None  # Where the annotated part of the video stops, if it does so early.
    content: str = ""  # The video's fingerprint.
    notes: dict[str, Any] = field(default_factory=dict)  # What goes into the sample's `meta`.

    @property
    def window(self) -> "Window":
        """The frames that it covers."""
        assert self.span is not None
        return Window(self.video, *self.span, self.content)

    def to_sample(self) -> Sample:
        """The finished sample."""
        meta = {"subset": self.subset, "source": self.source, **self.notes}
        fields = {"id": self.id, "video": self.video, "duration": self.duration, "spans": [self.span], "meta": meta}
        return Sample.model_validate({**fields, "end": self.end, "caption": self.caption, "detailed": self.detailed})


class Window(NamedTuple):
    """Seconds of a file."""

    path: str
    start: float
    end: float
    content: str

    @property
    def identity(self) -> tuple[str, float, float]:
        """Equal for the same frames, wherever the file lies."""
        return self.content, self.start, self.end


class Measure(NamedTuple):
    """The values that a threshold was held against."""

    setting: str  # The threshold's key in the recipe.
    what: str
    threshold: float
    values: np.ndarray
    rejects_above: bool = True


class FilterLog:
    """Every dropped candidate with its reason, and every distribution that a threshold met."""

    def __init__(self) -> None:
        self.dropped: list[dict[str, Any]] = []
        self.measures: list[Measure] = []
        self.filters: set[tuple[str, str]] = set()  # Each (subset, filter) that met a candidate.

    def drop(self, candidate: Candidate, name: str, reason: str) -> None:
        """Record that the filter `name` dropped `candidate`."""
        self.filters.add((candidate.subset, name))
        row = {key: getattr(candidate, key) for key in ("id", "subset", "source")} | {"filter": name, "reason": reason}
        span = candidate.span and [None if math.isinf(time) else time for time in candidate.span]  # None: to the end.
        self.dropped.append(
            row | {"where": candidate.where, "video": candidate.video, "span": span, "caption": candidate.caption}
        )

    def sieve(
        self, name: str, candidates: Sequence[Candidate], why: Callable[[Candidate], str | None]
    ) -> list[Candidate]:
        """The candidates for which `why` gives no reason to drop them."""
        return self.sort(name, candidates, (why(candidate) or candidate for candidate in candidates))

    def sort(self, name: str, candidates: Sequence[Candidate], outcomes: Iterable[Candidate | str]) -> list[Candidate]:
        """Each outcome is what became of its candidate, or the reason to drop it. Returns the former."""
        kept = []
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            self.filters.add((candidate.subset, name))
            if isinstance(outcome, str):
                self.drop(candidate, name, outcome)
            else:
                kept.append(outcome)
        return kept


def seeded(seed: int, *purpose: str) -> np.random.Generator:
    """Random numbers of their own for each purpose, so that one source's choices do not depend on another's."""
    return np.random.default_rng(int(digest(seed, purpose), 16))
