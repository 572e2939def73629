"""Qwen-VL's frames: two pictures each, in the video's own aspect, with positions in time, height and width.

Each video has a grid of its own, and tensors have room for the largest. A tensor [frames, side * side, width] holds
each frame's `shrunk(grid, side)` tokens first, and anything after them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil, floor, isqrt, prod, sqrt
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.config import DividConfig
from divid.model.geometry import FrameTimes, FrameTokens, Framing, Geometry, Grid, Indices, Placement, Size

Item = TypeVar("Item")

_SMALLEST_SHARE = 1 / 4  # Of the most tokens. Qwen-VL too enlarges a small picture.
_ROUNDING_S = 1e-6


@dataclass(frozen=True)
class QwenFraming(Framing):
    """One video's grid, and each of its frames' position in time."""

    shape: Grid  # of a frame in full
    ticks: tuple[int, ...]
    room: int  # the most tokens that any video's frame has

    @property
    def grid(self) -> Grid:
        return self.shape

    def tokens(self, room: int) -> int:
        return room and prod(shrunk(self.shape, isqrt(room)))

    def still(self) -> Self:
        return replace(self, ticks=(0,))

    def frame_layout(self) -> list[tuple[int, int, int]]:
        return [(*self.shape, tick) for tick in self.ticks]

    def place(self, length: int, frame_places: Indices, frame_tokens: FrameTokens) -> Placement:
        """Frames with no text between them start at one position, and differ in time alone.

        Text goes on after the greatest position so far. As keyframes, frames keep their time. They are larger then,
        and are moved back so that they still end where that text begins.
        """
        grid, frames = shrunk(self.shape, isqrt(frame_tokens.per_frame)), len(self.ticks)
        firsts = frame_places[: frames * prod(grid) : prod(grid)]
        cuts = 1 + np.flatnonzero(np.diff(firsts) > prod(grid))
        runs = zip(np.split(firsts, cuts), np.split(np.array(self.ticks), cuts), strict=True)
        blocks = [(int(places[0]), grid, ticks) for places, ticks in runs]
        if slow := min(frame_tokens.slow_frames, frames):
            blocks.append((int(frame_places[frames * prod(grid)]), self.shape, np.arange(slow)))

        positions, corners, done, position = np.empty((length, 3), np.int64), list[Indices](), 0, 0
        for first, own, ticks in blocks:
            positions[done:first] = position + np.arange(first - done)[:, None]
            starts, done = position + first - done + ticks[:, None] * [1, 0, 0], first + len(ticks) * prod(own)
            positions[first:done] = (starts[:, None] + _offsets(own)).reshape(-1, 3)
            position = int(positions[first:done].max()) + 1
            corners.append(starts - ((starts + _offsets(self.shape)[-1]).max() + 1 - position))
        positions[done:] = position + np.arange(length - done)[:, None]
        keyframes = np.concatenate(corners)[:frames, None] + np.resize(_offsets(self.shape), (self.room, 3))
        return Placement(positions, position + length - done, keyframes)


@dataclass(frozen=True, kw_only=True)
class QwenGeometry(Geometry):
    """`size` squared bounds a frame's area."""

    token_pixels: int  # the side of what becomes one token
    ticks_per_second: float | None  # of the position in time; None where that counts frames

    @classmethod
    def of(cls, config: DividConfig) -> Self:
        vision = config.vision_config
        pixels = vision.patch_size * config.pixel_shuffle
        return cls(
            size=config.keyframe_grid * pixels,
            pictures=vision.temporal_patch_size,
            token_pixels=pixels,
            ticks_per_second=getattr(vision, "tokens_per_second", None),
        )

    @classmethod
    def from_dict(cls, size: int, saved: Mapping[str, Any]) -> Self:
        pixels, ticks = saved["row_pixels"], saved["ticks_a_second"]
        return cls(size=size, pictures=saved["pictures"], token_pixels=pixels, ticks_per_second=ticks)

    def to_dict(self) -> dict[str, Any]:
        return {"pictures": self.pictures, "row_pixels": self.token_pixels, "ticks_a_second": self.ticks_per_second}

    @property
    def positions_tell_seconds(self) -> bool:
        return self.ticks_per_second is not None

    @property
    def input_names(self) -> list[str]:
        return ["pixel_values", "frame_layout"]

    def size_for(self, shown: Size) -> Size:
        """The size in whole tokens that is nearest to `shown`."""
        side = self._side
        grid = round(shown[0] / self.token_pixels), round(shown[1] / self.token_pixels)
        if prod(grid) > side**2:
            grid = _filling(shown, side)
        elif prod(grid) < _SMALLEST_SHARE * side**2:
            scale = side * sqrt(_SMALLEST_SHARE / prod(shown))
            grid = shrunk((ceil(shown[0] * scale), ceil(shown[1] * scale)), side)
        return grid[0] * self.token_pixels, grid[1] * self.token_pixels

    def times(self, videos: Sequence[Sequence[float]], size: Size | None, written: bool, apart: bool) -> FrameTimes:
        """A time that is `written` is in no position."""
        times, ticks, (height, width) = list[float](), list[int](), size or (self.size, self.size)
        for video in videos:
            first, rate = 0 if apart else 1 + max(ticks, default=-1), self.ticks_per_second
            for index, group in enumerate(self._groups(map(float, video))):
                times.append((group[0] + group[-1]) / 2)
                tick = index if rate is None else floor((group[0] + _ROUNDING_S) * rate)
                ticks.append(0 if written else first + tick)
        grid = height // self.token_pixels, width // self.token_pixels
        return FrameTimes(times, QwenFraming(grid, tuple(ticks), self._side**2))

    def part(self, framing: Framing, frames: Sequence[int]) -> Framing:
        assert isinstance(framing, QwenFraming)
        counts_frames = self.ticks_per_second is None and any(framing.ticks)
        return replace(
            framing, ticks=tuple(range(len(frames)) if counts_frames else (framing.ticks[at] for at in frames))
        )

    def frames(self, pictures: Iterable[Tensor]) -> Iterator[Tensor]:
        return map(torch.cat, self._groups(pictures))

    def pixel_values(self, frames: Tensor) -> Tensor:
        """[frames, pictures * 3, height, width] as [frames, pictures, 3, size ** 2], which any aspect can join."""
        flat = frames.flatten(2).unflatten(1, (-1, 3))
        return F.pad(flat, (0, self.size**2 - flat.shape[3]))

    def framing(self, frame_layout: Indices | None) -> Framing:
        if frame_layout is None:
            raise ValueError("this model needs frame_layout; pass what its processor returns")
        (height, width), ticks = frame_layout[0, :2].tolist(), frame_layout[:, 2]
        if (frame_layout[:, :2] != (height, width)).any() or min(height, width) < 1 or ticks.min() < 0:
            raise ValueError(
                "frame_layout must give all frames of a sequence one height and width, in tokens, and each a position "
                "in time that is not negative"
            )
        return QwenFraming((height, width), tuple(ticks.tolist()), self._side**2)

    def pool(self, features: Tensor, side: int, framings: Mapping[range, Framing]) -> Tensor:
        pooled = features.new_zeros(len(features), side**2, features.shape[2])
        for frames, framing in framings.items():
            assert framing.grid is not None
            before, after = shrunk(framing.grid, isqrt(features.shape[1])), shrunk(framing.grid, side)
            pictures = features[frames.start : frames.stop, : prod(before)].mT.unflatten(2, before)
            pooled[frames.start : frames.stop, : prod(after)] = F.adaptive_avg_pool2d(pictures, after).flatten(2).mT
        return pooled if framings else super().pool(features, side, framings)

    @property
    def _side(self) -> int:
        return self.size // self.token_pixels

    def _groups(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        """Each frame's pictures, or their times. The last is repeated where it lacks a partner."""
        rest = iter(items)
        while group := list(islice(rest, self.pictures)):
            yield group + group[-1:] * (self.pictures - len(group))


def shrunk(grid: Grid, side: int) -> Grid:
    """`grid` if it has at most `side` squared tokens, or else the largest of its aspect that has."""
    return grid if prod(grid) <= side**2 else _filling(grid, side)


def _filling(shape: tuple[int, int], side: int) -> Grid:
    """The largest grid of the aspect of `shape` that has at most `side` squared tokens."""
    (height, width), room = shape, side**2
    return min(max(isqrt(room * height // width), 1), room), min(max(isqrt(room * width // height), 1), room)


def _offsets(grid: Grid) -> Indices:
    return np.indices((1, *grid)).reshape(3, -1).T
