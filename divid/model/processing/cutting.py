"""From a video's pictures to the frames of a tower that keeps their aspect and takes them in pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, floor, prod, sqrt
from typing import Self, TypeVar

import torch.nn.functional as F
from torch import Tensor

from divid.model.backbones import keeps_aspect
from divid.model.config import DividConfig
from divid.model.rows.grids import Framing, filling, shrunk

Item = TypeVar("Item")

_SMALLEST_SHARE = 1 / 4  # Of the most rows. Qwen-VL too enlarges a small picture.
_ROUNDING_S = 1e-6


class FrameTimes(list[float]):
    """The times of the model's frames, where those are no longer a video's pictures, and how they are framed."""

    framing: Framing | None = None

    @classmethod
    def of(cls, times: Iterable[float], framing: Framing | None) -> Self:
        made = cls(times)
        made.framing = framing
        return made


@dataclass(frozen=True, kw_only=True)
class Cutting:
    """How pictures become frames."""

    pictures: int  # in a frame
    row_pixels: int  # the side of what becomes one row
    ticks_a_second: float | None  # of the position in time; None where that counts frames

    @classmethod
    def of(cls, config: DividConfig) -> Self | None:
        """None for a model whose frame is one square picture."""
        if not keeps_aspect(vision := config.vision_config):
            return None
        ticks = getattr(vision, "tokens_per_second", None)
        return cls(pictures=vision.temporal_patch_size, row_pixels=config._pixels_a_row, ticks_a_second=ticks)

    def size_for(self, shown: tuple[int, int], frame_size: int) -> tuple[int, int]:
        """The (height, width) in whole rows that is nearest to `shown`, with at most `frame_size` squared pixels."""
        side = frame_size // self.row_pixels
        grid = round(shown[0] / self.row_pixels), round(shown[1] / self.row_pixels)
        if prod(grid) > side**2:
            grid = filling(shown, side)
        elif prod(grid) < _SMALLEST_SHARE * side**2:
            scale = side * sqrt(_SMALLEST_SHARE / prod(shown))
            grid = shrunk((ceil(shown[0] * scale), ceil(shown[1] * scale)), side)
        return grid[0] * self.row_pixels, grid[1] * self.row_pixels

    def groups(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        """Each frame's pictures, or their times. The last is repeated where it lacks a partner."""
        rest = iter(items)
        while group := list(islice(rest, self.pictures)):
            yield group + group[-1:] * (self.pictures - len(group))

    def times(self, videos: Sequence[Sequence[float]], size: tuple[int, int], written: bool) -> FrameTimes:
        """For videos that play in turn, whose pictures have `size`. A time that is `written` is in no position."""
        times, ticks = list[float](), list[int]()
        for video in videos:
            first, rate = 1 + max(ticks, default=-1), self.ticks_a_second
            for index, group in enumerate(self.groups(map(float, video))):
                times.append((group[0] + group[-1]) / 2)
                tick = index if rate is None else floor((group[0] + _ROUNDING_S) * rate)
                ticks.append(0 if written else first + tick)
        return FrameTimes.of(times, Framing((size[0] // self.row_pixels, size[1] // self.row_pixels), tuple(ticks)))


def laid_flat(frames: Tensor, frame_size: int) -> Tensor:
    """[frames, pictures * 3, height, width] as [frames, pictures, 3, frame_size ** 2], which any aspect can join."""
    flat = frames.flatten(2).unflatten(1, (-1, 3))
    return F.pad(flat, (0, frame_size**2 - flat.shape[3]))
