"""Qwen-VL's tower: it takes flat patches with their grid, and a merger joins the patches into tokens."""

from itertools import groupby, pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.backbones.language import position_axes
from divid.model.backbones.qwen_geometry import shrunk
from divid.model.config import DividConfig
from divid.model.geometry import Grid, Size
from divid.model.tower import Tower, TowerKind


class QwenTower(Tower):
    """Its frames are [pictures * 3, height, width]. As `pixel_values`, all videos' have one shape."""

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        super().__init__(config, kind)
        self._pictures = self.geometry.pictures
        self._own_attention = self.vision.config._attn_implementation == "sdpa"
        for block in self.vision.blocks if self._own_attention else ():
            block.attn = _WindowAttention(block.attn)
        self._patch_width = self.vision.blocks[0].norm1.weight.shape[0]
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self.width = levels * config.pixel_shuffle**2 * self._patch_width

    def make_connector(self) -> nn.Module:
        """The mergers become the connector, so that they can learn while the rest is frozen and cached."""
        vision, joined = self.vision, self.config.pixel_shuffle**2
        deepstack = list(getattr(vision, "deepstack_merger_list", ()))
        connector = Mergers(vision.merger, deepstack, joined, self._patch_width)
        vision.merger = _SideBySide(joined)
        if deepstack:
            vision.deepstack_merger_list = nn.ModuleList(_SideBySide(joined) for _ in deepstack)
        return connector

    def frames_of(self, pixel_values: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return pixel_values
        self.check(pixel_values)
        height, width = (int(side) * self.token_pixels for side in grid)
        if not 0 < height * width <= self.size**2:
            raise ValueError(f"a frame's grid is {list(grid)}; it must have 1 to {self.grid**2} tokens")
        return pixel_values.flatten(1, 2)[..., : height * width].unflatten(2, (height, width))

    def identity(self) -> list[object]:
        names = "num_heads", "hidden_act", "window_size", "fullatt_block_indexes", "deepstack_visual_indexes"
        vision = [getattr(self.config.vision_config, name, None) for name in (*names, "tokens_per_second")]
        return [position_axes(self.config.text_config), *vision]

    def _input_shape(self) -> list[int]:
        return [self._pictures, 3, self.size**2]

    def _check_frames(self, pixels: Tensor) -> None:
        token, sides = self.token_pixels, pixels.shape[2:]
        whole_tokens = pixels.ndim == 4 and not any(side % token for side in sides) and 0 < prod(sides) <= self.size**2
        if not whole_tokens or pixels.shape[1] != 3 * self._pictures:
            raise ValueError(
                f"pixel_values has shape {list(pixels.shape)}; this model's frames keep their aspect, so give the "
                "tower one video's with grid=frame_layout[its first frame, :2]"
            )

    def _shape_at(self, pixels: Tensor, size: int) -> Size:
        token = self.token_pixels
        height, width = shrunk((pixels.shape[2] // token, pixels.shape[3] // token), size // token)
        return height * token, width * token

    def _run(self, vision: nn.Module, pixels: Tensor, size: int) -> Tensor:
        patch, joined = self.config.vision_config.patch_size, self.config.pixel_shuffle
        frames, (height, width) = len(pixels), (side // (patch * joined) for side in pixels.shape[2:])
        cut = pixels.reshape(frames, self._pictures, 3, height, joined, patch, width, joined, patch)
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3 * self._pictures * patch**2)
        shape = torch.tensor([[frames, height * joined, width * joined]], device=pixels.device)
        seen = vision(patches, grid_thw=shape, **({"windows": {}} if self._own_attention else {}))
        levels = [seen.pooler_output, *(getattr(seen, "deepstack_features", None) or ())]
        return torch.cat(levels, dim=1).unflatten(0, (frames, -1))

    def _encode(self, pixels: Tensor, size: int) -> Tensor:
        tokens = self._patches(pixels, size)
        return F.pad(tokens, (0, 0, 0, (size // self.token_pixels) ** 2 - tokens.shape[1]))


class _WindowAttention(nn.Module):
    """The tower's attention, in one call for all windows of a size.

    Without flash-attn, transformers' own makes one call for each window, and waits for the GPU in every layer.
    """

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self._heads = own.qkv, own.proj, own.num_heads

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        windows: dict[int, list[Tensor]],
        **unused: object,
    ) -> Tensor:
        """`windows` keeps the patches of each window for all layers, as a tensor [windows, patches] for each size."""
        if id(cu_seqlens) not in windows:
            spans = sorted((range(*ends) for ends in pairwise(cu_seqlens.tolist())), key=len)
            windows[id(cu_seqlens)] = [
                torch.tensor(list(own), device=cu_seqlens.device) for _, own in groupby(spans, len)
            ]
        q, k, v = self.qkv(hidden_states).unflatten(1, (3, self._heads, -1)).unbind(1)
        half = q.shape[2] // 2
        cos, sin = (table[:, None].float() for table in position_embeddings)
        q, k = ((x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).to(v.dtype) for x in (q, k))
        attended = torch.empty_like(v)
        for patches in windows[id(cu_seqlens)]:
            own = F.scaled_dot_product_attention(*(x[patches].transpose(1, 2) for x in (q, k, v)))
            attended[patches] = own.transpose(1, 2).to(v.dtype)
        return self.proj(attended.flatten(1))


class Mergers(nn.Module):
    """The tower's features to each token's embedding, then what is added to it after each of the first layers."""

    def __init__(self, merger: nn.Module, deepstack: list[nn.Module], joined: int, patch_width: int) -> None:
        super().__init__()
        self.merger, self.deepstack = merger, nn.ModuleList(deepstack)
        self._token = joined, patch_width

    def forward(self, tower_features: Tensor) -> Tensor:
        levels = tower_features.unflatten(2, (1 + len(self.deepstack), *self._token)).unbind(2)
        pairs = zip((self.merger, *self.deepstack), levels, strict=True)
        tokens = torch.cat([merger(patches.flatten(0, 2).contiguous()) for merger, patches in pairs], dim=1)
        return tokens.unflatten(0, tower_features.shape[:2])


class _SideBySide(nn.Module):
    """In a merger's place: the patches of each token, joined."""

    def __init__(self, joined: int) -> None:
        super().__init__()
        self._joined = joined

    def forward(self, patches: Tensor) -> Tensor:
        return patches.reshape(-1, self._joined * patches.shape[-1])
