"""Frames that keep their aspect. Each video has a grid of its own, and tensors have room for the largest.

A tensor [frames, side * side, width] holds each frame's `shrunk(grid, side)` rows first, and anything after them.
"""

from collections.abc import Mapping
from math import isqrt, prod
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int]  # rows high and wide


class Framing(NamedTuple):
    """What the model must know of one video beyond its tokens."""

    grid: Grid  # of a frame in full
    ticks: tuple[int, ...]  # each frame's position in time

    def still(self) -> "Framing":
        """For one of the frames by itself."""
        return Framing(self.grid, (0,))


def shrunk(grid: Grid, side: int) -> Grid:
    """`grid` if it has at most `side` squared rows, or else the largest of its aspect that has."""
    return grid if prod(grid) <= side**2 else filling(grid, side)


def filling(shape: tuple[int, int], side: int) -> Grid:
    """The largest grid of the aspect of `shape` that has at most `side` squared rows."""
    (height, width), room = shape, side**2
    return min(max(isqrt(room * height // width), 1), room), min(max(isqrt(room * width // height), 1), room)


def rows_used(framing: Framing | None, room: int) -> int:
    """How many rows a frame has where there is `room` for so many."""
    return room if framing is None or not room else prod(shrunk(framing.grid, isqrt(room)))


def pool_each(rows: Tensor, side: int, grids: Mapping[range, Grid]) -> Tensor:
    """Average each video's frames, whose grid in full is given, down to [frames, side * side, width]."""
    pooled = rows.new_zeros(len(rows), side**2, rows.shape[2])
    for frames, grid in grids.items():
        before, after = shrunk(grid, isqrt(rows.shape[1])), shrunk(grid, side)
        pictures = rows[frames.start : frames.stop, : prod(before)].mT.unflatten(2, before)
        pooled[frames.start : frames.stop, : prod(after)] = F.adaptive_avg_pool2d(pictures, after).flatten(2).mT
    return pooled
