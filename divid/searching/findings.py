"""What a search gives."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from divid.searching.index import Profile


@dataclass(frozen=True, kw_only=True)
class Hit:
    """One occurrence.

    Attributes:
        query: What was looked for.
        video: The file's path.
        start: The second at which it begins.
        end: The second at which it ends.
        score: From 0 to 1: how likely it is that this shows the query.
    """

    query: str
    video: str
    start: float
    end: float
    score: float


@dataclass(kw_only=True)
class Findings:
    queries: list[str]
    hits: list[Hit] = field(default_factory=list)  # best first
    profiles: "dict[str, list[Profile]]" = field(default_factory=dict)  # of each video that was read, by query
    failures: list[str] = field(default_factory=list)  # each names a file or folder that was not searched
    gaps: list[str] = field(default_factory=list)  # each names a file of which a part was not searched
