"""Qwen-VL's kind of tower: a frame is a few pictures of any aspect, and a merger joins its patches into rows."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.config import DividConfig
from divid.model.rows.grids import Grid, shrunk
from divid.model.vision.feeding import FedTower


class OblongTower(FedTower):
    """Its frames are [pictures * 3, height, width]. As `pixel_values`, all videos' have one shape: see `laid_flat`."""

    def __init__(self, config: DividConfig) -> None:
        super().__init__(config)
        self.vision = self.kind.encoder(config.vision_config)
        self.grid, self.pictures = config.keyframe_grid, config.vision_config.temporal_patch_size
        self._patch_width = self.vision.blocks[0].norm1.weight.shape[0]
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self.width = levels * config.pixel_shuffle**2 * self._patch_width

    def part_with_mergers(self) -> nn.Module:
        """They become the connector, so that they can learn while the rest is frozen and cached."""
        vision, joined = self.vision, self.config.pixel_shuffle**2
        deepstack = list(getattr(vision, "deepstack_merger_list", ()))
        connector = Mergers(vision.merger, deepstack, joined, self._patch_width)
        vision.merger = _SideBySide(joined)
        if deepstack:
            vision.deepstack_merger_list = nn.ModuleList(_SideBySide(joined) for _ in deepstack)
        return connector

    def shaped(self, pixel_values: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return pixel_values
        self.check(pixel_values)
        height, width = (int(side) * self.config._pixels_a_row for side in grid)
        if not 0 < height * width <= self.size**2:
            raise ValueError(f"a frame's grid is {list(grid)}; it must have 1 to {self.grid**2} rows")
        return pixel_values.flatten(1, 2)[..., : height * width].unflatten(2, (height, width))

    def _input_shape(self) -> list[int]:
        return [self.pictures, 3, self.size**2]

    def _check_shaped(self, pixels: Tensor) -> None:
        row, sides = self.config._pixels_a_row, pixels.shape[2:]
        whole_rows = pixels.ndim == 4 and not any(side % row for side in sides) and 0 < prod(sides) <= self.size**2
        if not whole_rows or pixels.shape[1] != 3 * self.pictures:
            raise ValueError(
                f"pixel_values has shape {list(pixels.shape)}; this model's frames keep their aspect, so give the "
                "tower one video's with grid=frame_layout[its first frame, :2]"
            )

    def _shape_at(self, pixels: Tensor, size: int) -> tuple[int, int]:
        row = self.config._pixels_a_row
        height, width = shrunk((pixels.shape[2] // row, pixels.shape[3] // row), size // row)
        return height * row, width * row

    def _see(self, vision: Any, pixels: Tensor, size: int) -> Tensor:
        patch, joined = self.config.vision_config.patch_size, self.config.pixel_shuffle
        frames, (height, width) = len(pixels), (side // (patch * joined) for side in pixels.shape[2:])
        cut = pixels.reshape(frames, self.pictures, 3, height, joined, patch, width, joined, patch)
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3 * self.pictures * patch**2)
        shape = torch.tensor([[frames, height * joined, width * joined]], device=pixels.device)
        seen = vision(patches, grid_thw=shape)
        levels = [seen.pooler_output, *(getattr(seen, "deepstack_features", None) or ())]
        return torch.cat(levels, dim=1).unflatten(0, (frames, -1))

    def _encode(self, pixels: Tensor, size: int) -> Tensor:
        rows = self.patches(pixels, size)
        return F.pad(rows, (0, 0, 0, (size // self.config._pixels_a_row) ** 2 - rows.shape[1]))


class Mergers(nn.Module):
    """The tower's features to each row's embedding, followed by what is added to it after each of the first layers."""

    def __init__(self, merger: nn.Module, deepstack: list[nn.Module], joined: int, patch_width: int) -> None:
        super().__init__()
        self.merger, self.deepstack = merger, nn.ModuleList(deepstack)
        self._row = joined, patch_width

    def forward(self, tower_features: Tensor) -> Tensor:
        levels = tower_features.unflatten(2, (1 + len(self.deepstack), *self._row)).unbind(2)
        pairs = zip((self.merger, *self.deepstack), levels, strict=True)
        rows = torch.cat([merger(patches.flatten(0, 2).contiguous()) for merger, patches in pairs], dim=1)
        return rows.unflatten(0, tower_features.shape[:2])


class _SideBySide(nn.Module):
    """In a merger's place: the patches of each row, joined."""

    def __init__(self, joined: int) -> None:
        super().__init__()
        self._joined = joined

    def forward(self, patches: Tensor) -> Tensor:
        return patches.reshape(-1, self._joined * patches.shape[-1])
