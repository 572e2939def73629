"""Which rows each sequence attends to: `Segment` says it, and `Layout` checks and plans it once."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import torch

_RANGES = ("lead", "video", "text", "keys", "frames")
_MAX_INDEX = 2**31 - 2**16  # The table is int32, and kernels round lengths up to whole tiles.

TEXT_STOP = 5
"""The column of the table that grows while decoding. `Segment` in csrc/params.h names all the columns."""


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One turn of one sequence. Segments may share any range.

    Attributes:
        lead: Rows of `k` and `v` before the first frame. Both branches see them.
        video: Rows of `k` and `v` that only the temporal branch sees.
        text: Rows of `k` and `v` that both branches see, causally. Never empty.
        keys: Rows of `key_k` and `key_v`, which only the spatial branch sees.
        frames: Rows of `features`; also the values of `frame_of_row` that count.
        queries: The last `queries` text rows have a row in `q`.
        voters: The first `voters` queries vote for keyframes.
    """

    lead: range = range(0)
    video: range = range(0)
    text: range
    keys: range = range(0)
    frames: range = range(0)
    queries: int
    voters: int = 0

    def __post_init__(self) -> None:
        for name in _RANGES:
            rows = getattr(self, name)
            if not isinstance(rows, range):
                raise TypeError(f"Segment: {name} must be a range, not {rows!r}")
            if rows.step != 1 or not 0 <= rows.start <= rows.stop <= _MAX_INDEX:
                raise ValueError(f"Segment: {name} is {rows}; it needs step 1 and 0 <= start <= stop <= {_MAX_INDEX}")
        if not self.text:
            raise ValueError(f"Segment: text is {self.text}; it needs at least one row")
        check_count("Segment: queries", self.queries, 1, len(self.text))
        check_count("Segment: voters", self.voters, 0, self.queries)


class Bounds(NamedTuple):
    """What stays fixed while the text grows, in the order of `Layout` in csrc/params.h."""

    segments: int
    total_queries: int
    max_queries: int
    max_voters: int
    max_lead: int
    max_video: int
    max_text: int
    max_keys: int
    max_frames: int


class Layout:
    """The segments of one batch, checked and planned once for every layer and operator.

    Args:
        segments: In the order of their rows in `q`.
        device: Where the tensors are.
        reserve: How many times `advance` may be called. `k` and `v` must have rows for all of them.
    """

    def __init__(self, segments: Iterable[Segment], device: torch.device | str | int = "cpu", reserve: int = 0) -> None:
        self._initial = initial = tuple(segments)
        if not initial:
            raise ValueError("Layout: segments is empty; it needs at least one Segment")
        for index, segment in enumerate(initial):
            if not isinstance(segment, Segment):
                raise TypeError(f"Layout: segments[{index}] must be a Segment, not {segment!r}")
        check_count("Layout: reserve", reserve, 0, _MAX_INDEX - max(s.text.stop for s in initial))
        *query_starts, total_queries = accumulate((s.queries for s in initial), initial=0)
        check_count("Layout: the number of queries", total_queries, 1, _MAX_INDEX)

        # Plain integers, so that traced code never reads a range.
        self._rows = tuple(
            (*(end for name in _RANGES for end in _ends(getattr(s, name))), start, s.queries, s.voters)
            for s, start in zip(initial, query_starts, strict=True)
        )
        self._bounds = tuple(
            Bounds(
                segments=len(initial),
                total_queries=total_queries,
                max_queries=max(s.queries for s in initial),
                max_voters=max(s.voters for s in initial),
                max_lead=max(len(s.lead) for s in initial),
                max_video=max(len(s.video) for s in initial),
                max_text=max(len(s.text) for s in initial) + reserve,
                max_keys=max(len(s.keys) for s in initial),
                max_frames=max(len(s.frames) for s in initial),
            )
        )
        self._frame_counts = tuple(len(s.frames) for s in initial)
        self._needed_rows = max(max(_ends(s.lead)[1], _ends(s.video)[1], s.text.stop + reserve) for s in initial)
        self._needed_keys = max(_ends(s.keys)[1] for s in initial)
        self._needed_frames = max(_ends(s.frames)[1] for s in initial)
        self._reserve = reserve

        # Copies on other devices share these two, so that advancing one advances all.
        self._steps = [0]
        self._tables: dict[torch.device, torch.Tensor] = {}
        self._table = self._table_on(device)

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The segments as they are now."""
        return tuple(replace(s, text=range(s.text.start, s.text.stop + self._steps[0])) for s in self._initial)

    @property
    def device(self) -> torch.device:
        """Where the table is."""
        return self._table.device

    def advance(self) -> None:
        """Give every segment one more text row, in place. A captured CUDA graph sees the change."""
        if self._steps[0] == self._reserve:
            raise ValueError(f"Layout.advance: all {self._reserve} reserved rows are used; pass a larger reserve")
        self._steps[0] += 1
        for table in self._tables.values():
            table[:, TEXT_STOP].add_(1)

    def to(self, device: torch.device | str | int) -> Self:
        """This layout on `device`. The two advance together."""
        table = self._table_on(device)
        if table is self._table:
            return self
        moved = copy.copy(self)
        moved._table = table
        return moved

    def _table_on(self, device: torch.device | str | int) -> torch.Tensor:
        if (place := torch.device(device)) not in self._tables:
            place = torch.empty(0, device=place).device  # "cuda" means the current one.
        if place not in self._tables:
            with torch.inference_mode(False):  # The table outlives the mode in which it was planned.
                table = torch.tensor(self._rows, dtype=torch.int32, device="cpu")
                table[:, TEXT_STOP] += self._steps[0]
                self._tables[place] = table.to(place, non_blocking=True)
        return self._tables[place]

    def __repr__(self) -> str:
        return f"Layout({list(self.segments)}, device='{self.device}', reserve={self._reserve - self._steps[0]})"


def _ends(rows: range) -> tuple[int, int]:
    return (rows.start, rows.stop) if rows else (0, 0)


def check_count(name: str, value: int, least: int, most: int) -> None:
    """Refuse anything but an integer from `least` to `most`."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")


def overwrite(layout: Layout, segments: Sequence[Segment]) -> None:
    """Put other segments into a captured graph's layout, in place. Its bounds stay, and so does every launch.

    Only the native back ends read the table alone, and the caller sees to it that its tensors have these rows.
    """
    other = Layout(segments)
    if other._bounds[:2] != layout._bounds[:2] or any(
        a > b for a, b in zip(other._bounds, layout._bounds, strict=True)
    ):
        raise ValueError(f"segments with the bounds {other._bounds} do not fit a layout with {layout._bounds}")
    layout._initial, layout._steps[0] = other._initial, 0
    layout._table.copy_(other._table, non_blocking=True)
