"""What a search gives."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from divid.searching.likeness import Floats


@dataclass(frozen=True, kw_only=True)
class Hit:
    """One occurrence.

    Attributes:
        query: What was looked for.
        video: The file's path.
        start: The second at which it begins.
        end: The second at which it ends.
        score: From 0 to 1: how likely it is that this shows the query; or, if it was heard, how alike the words are.
        source: Whether it was "seen" or "heard".
        words: What is said there, if it was heard.
    """

    query: str
    video: str
    start: float
    end: float
    score: float
    source: Literal["seen", "heard"] = "seen"
    words: str = ""


class Profile(NamedTuple):
    """One query's log-odds in one video, for equal steps of time from `start` to `end`."""

    odds: Floats
    start: float
    end: float


@dataclass(kw_only=True)
class Findings:
    queries: list[str]
    hits: list[Hit] = field(default_factory=list)  # best first
    profiles: dict[str, list[Profile]] = field(default_factory=dict)  # of each video that was read, by query
    failures: list[str] = field(default_factory=list)  # each names a file or folder that was not searched
    gaps: list[str] = field(default_factory=list)  # each names a file of which a part was not searched

    def rank(self, top: int | None) -> None:
        """Put the best hits first, and keep the `top` of each query."""
        best = sorted(self.hits, key=lambda hit: -hit.score)
        kept = {hit for query in self.queries for hit in [hit for hit in best if hit.query == query][:top]}
        self.hits = [hit for hit in best if hit in kept]
