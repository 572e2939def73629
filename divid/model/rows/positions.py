"""Each row's position, and the rotation that it stands for.

Text counts its rows. So do frames, unless they keep their aspect: then a row has a time, a height and a width.
"""

from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from divid.model.backbones.language import position_axes
from divid.model.rows.frames import Indices, VideoRows
from divid.model.rows.grids import Framing, Grid, shrunk
from divid.ops.fused import rotate


class Placement(NamedTuple):
    """Where a video lies on the three axes."""

    framing: Framing
    text_start: int  # the position of the first row after it
    corners: tuple[tuple[int, ...], ...]  # that of each frame's first row when it is a keyframe

    def of_keyframes(self, room: int) -> Indices:
        """[frames * room, 3]: every frame's rows in full. Unlike a plain model's, they keep their frame's time."""
        return (np.array(self.corners)[:, None] + np.resize(_offsets(self.framing.grid), (room, 3))).reshape(-1, 3)


def place(length: int, frame_rows: Indices, framing: Framing, geometry: VideoRows) -> tuple[Indices, Placement]:
    """[length, 3] for a lead and its video, in which frames fill `frame_rows`.

    Frames with no text between them start at one position, and differ in time alone. Text goes on after the greatest
    position so far. As keyframes they are larger, and are moved back so that they still end where that text begins.
    """
    grid, frames = shrunk(framing.grid, isqrt(geometry.per_frame)), len(framing.ticks)
    firsts = frame_rows[: frames * prod(grid) : prod(grid)]
    cuts = 1 + np.flatnonzero(np.diff(firsts) > prod(grid))
    runs = zip(np.split(firsts, cuts), np.split(np.array(framing.ticks), cuts), strict=True)
    blocks = [(int(rows[0]), grid, ticks) for rows, ticks in runs]
    if slow := min(geometry.slow_frames, frames):
        blocks.append((int(frame_rows[frames * prod(grid)]), framing.grid, np.arange(slow)))

    positions, corners, row, position = np.empty((length, 3), np.int64), list[Indices](), 0, 0
    for first, own, ticks in blocks:
        positions[row:first] = position + np.arange(first - row)[:, None]
        starts, row = position + first - row + ticks[:, None] * [1, 0, 0], first + len(ticks) * prod(own)
        positions[first:row] = (starts[:, None] + _offsets(own)).reshape(-1, 3)
        position = int(positions[first:row].max()) + 1
        corners.append(starts - ((starts + _offsets(framing.grid)[-1]).max() + 1 - position))
    positions[row:] = position + np.arange(length - row)[:, None]
    kept = tuple(map(tuple, np.concatenate(corners)[:frames].tolist()))
    return positions, Placement(framing, position + length - row, kept)


def _offsets(grid: Grid) -> Indices:
    return np.indices((1, *grid)).reshape(3, -1).T


def joined(parts: list[Indices]) -> Indices:
    """Positions one after the other: [rows], or [rows, 3] if any have three axes."""
    if all(part.ndim == 1 for part in parts):
        return np.concatenate([np.zeros(0, np.int64), *parts])
    return np.concatenate([part if part.ndim > 1 else part[:, None].repeat(3, 1) for part in parts])


class Angles(NamedTuple):
    """The cosine and sine of some rows' positions, each [rows, head_dim]."""

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate [rows, heads, head_dim]. With fewer rows than positions, they are the last ones."""
        first = self.cos.shape[0] - x.shape[0]
        return rotate(x, self.cos[first:], self.sin[first:])


class Rotary(NamedTuple):
    """The angles of one call's rows and of the keyframes that it may choose. Every layer uses the same."""

    rows: Angles
    keyframes: Angles

    @classmethod
    def at(cls, rows: Tensor, keyframes: Tensor | None, embedding: Any, like: Tensor) -> "Rotary":
        """From the positions of both; `keyframes` is None in a call that chooses none."""
        angles = _angles_at(rows, embedding, like)
        return cls(angles, angles if keyframes is None else _angles_at(keyframes, embedding, like))


def _angles_at(positions: Tensor, embedding: Any, like: Tensor) -> Angles:
    """Ask the backbone's own rotary `embedding` for the angles of `positions`, in the dtype of `like`."""
    if positions.ndim == 1:
        return Angles(*(table[0] for table in embedding(like, positions[None])))
    tables = embedding(like, positions.T)
    axes = torch.tensor(position_axes(embedding.config)).to(tables[0].device, non_blocking=True)
    return Angles(*(table.gather(0, axes.expand_as(table[:1]))[0] for table in tables))
