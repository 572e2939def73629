"""How frames reach a vision encoder: at which sizes, in which chunks, in which precision, and which not at all."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.backbones import TOWERS
from divid.model.config import DividConfig
from divid.model.rows.grids import Grid
from divid.model.vision.chunks import frames_a_chunk, in_chunks
from divid.model.vision.int8 import Int8Tower
from divid.progress import track


class FedTower(nn.Module):
    """A subclass builds `vision`, and says in `_encode` what becomes of its `patches`."""

    vision: Any
    grid: int
    width: int
    pictures = 1  # in a frame

    def __init__(self, config: DividConfig) -> None:
        super().__init__()
        self.config, self.kind = config, TOWERS[config.vision_config.model_type]
        self.size: int = config.vision_config.image_size
        self._int8 = Int8Tower()

    @property
    def coarse_grid(self) -> int:
        """The side of a frame's grid at the coarse size, or 0 in a model that sees every frame in full."""
        return min(self.grid, self.config._coarse_size // self.config._pixels_a_row) if self.config.shortlist else 0

    def forward(self, pixel_values: Tensor, size: int | None = None, grid: Grid | None = None) -> Tensor:
        """One video's [frames, 3, size, size], uint8 or normalised already, to [frames, patches, width].

        With a shortlist, each frame's coarse patches follow its own, so that these features can serve any question.
        Given a `size`, the frames are one chunk, and are seen at that size alone. Frames that keep their aspect need
        their `grid`, from `frame_layout`.
        """
        self._check_shaped(pixel_values := self.shaped(pixel_values, grid))
        if size is not None:
            return self._encode(pixel_values, size)
        sizes = [self.size, self.config._coarse_size] if self.config.shortlist else [self.size]
        return torch.cat([self.watch(pixel_values, size, self._encode) for size in sizes], dim=1)

    def watch(
        self,
        pictures: Iterable[Tensor],
        size: int,
        encode: Callable[..., Tensor] | None = None,
        total: int | None = None,
    ) -> Tensor:
        """The features at `size` of one video's frames, each encoded as it arrives unless it has not changed."""
        threshold = None
        if self.config.change_threshold:
            normalised = isinstance(pictures, Tensor) and pictures.is_floating_point()
            level = [1 / (255 * std) if normalised else 1.0 for std in self.config.image_std] * self.pictures
            threshold = self.config.change_threshold * torch.tensor(level, device=self._device)[:, None, None]
        pictures = pictures if self.training else track(pictures, "Watching", total)
        return in_chunks(partial(encode or self, size=size), pictures, self.chunk(size), threshold)

    def chunk(self, size: int) -> int:
        """How many frames go through together. On a CPU, one that is seen on demand must not depend on its company."""
        if self.config.shortlist and size == self.size and self._device.type == "cpu":
            return 1
        return frames_a_chunk(self._device, (size // self.config.vision_config.patch_size) ** 2)

    def shaped(self, pixel_values: Tensor, grid: Grid | None) -> Tensor:
        """One video's `pixel_values` as [frames, channels, height, width]."""
        return pixel_values

    def check(self, pixel_values: Tensor) -> None:
        if list(pixel_values.shape[1:]) != self._input_shape():
            frame = ", ".join(map(str, self._input_shape()))
            raise ValueError(f"pixel_values has shape {list(pixel_values.shape)}; it must be [frames, {frame}]")
        if pixel_values.dtype != torch.uint8 and not pixel_values.is_floating_point():
            raise TypeError(f"pixel_values is {pixel_values.dtype}; it must be uint8, or floats normalised already")

    def nothing(self) -> Tensor:
        """The features of no frames. A tower in training still runs, so that every rank has its gradients."""
        if self.training and self._learns:
            return self(torch.zeros(1, 3 * self.pictures, self.size, self.size, dtype=torch.uint8))[:0]
        return torch.empty(0, self.grid**2, self.width)

    @property
    def _learns(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())

    @property
    def _device(self) -> torch.device:
        """Where pixels go. With offloaded weights they stay on the host, and accelerate's hooks move them."""
        return (
            torch.device("cpu")
            if self.vision.device.type == "meta" and hasattr(self.vision, "_hf_hook")
            else self.vision.device
        )

    def patches(self, pixels: Tensor, size: int) -> Tensor:
        """The encoder's output for one chunk of frames, seen at `size`."""
        frames, frozen = len(pixels), not (self._learns or pixels.requires_grad)
        pixels = pixels.to(self._device, non_blocking=True)
        if pixels.dtype == torch.uint8:
            means, stds = ([*values] * self.pictures for values in (self.config.image_mean, self.config.image_std))
            channels = zip(pixels.unbind(1), means, stds, strict=True)
            pixels = torch.stack([(channel / 255 - mean) / std for channel, mean, std in channels], dim=1)
        if (shape := self._shape_at(pixels, size)) != pixels.shape[2:]:
            pixels = F.interpolate(pixels.float(), shape, mode="bicubic", antialias=True)
        if pixels.is_cuda and frozen:  # One shape: no kernel is chosen anew, and no frame depends on the others.
            pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, max(self.chunk(size) - frames, 0)))
        in_int8 = self.config.int8_tower and frozen and self._device.type == "cpu"
        vision = self._int8.of(self.vision) if in_int8 else self.vision
        return self._see(vision, pixels.to(self.vision.dtype), size)[:frames]

    def _input_shape(self) -> list[int]:
        return [3, self.size, self.size]

    def _check_shaped(self, pixels: Tensor) -> None:
        self.check(pixels)

    def _shape_at(self, pixels: Tensor, size: int) -> tuple[int, int]:
        return size, size

    def _see(self, vision: Any, pixels: Tensor, size: int) -> Tensor:
        patches = vision(pixel_values=pixels, **({} if size == self.size else self.kind.other_sizes))
        return patches.last_hidden_state[:, self.kind.class_tokens :]

    def _encode(self, pixels: Tensor, size: int) -> Tensor:
        raise NotImplementedError
