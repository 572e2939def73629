"""From pixels to the language model's tokens (Eq. 1): the vision tower and the connector."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from divid.model.config import DividConfig
from divid.model.fused_modules import fast_products, product
from divid.model.geometry import Geometry, Grid, Size, as_picture, as_tokens, average_pool
from divid.model.int8_tower import Int8Tower
from divid.progress import track

_NOISE_PEAK = 6  # A block of camera noise seldom changes by more than so many times the median block.
_ROUNDING = 1 / 24  # Of the threshold. A change below it never counts.
_BLOCK = 4  # Pixels a side: enough to average noise out, and small enough that a cursor or a digit fills one.
_OF_THE_CONTRAST = 0.1


class Tower(nn.Module):
    """The vision encoder with its pooling: all that can be cached while the encoder is frozen.

    Attributes:
        size, coarse_size: The side of a frame in pixels, in full and when it is seen coarsely.
        grid: The side of the grid of features that a frame in full gives.
        width: The width of one feature.
        int8: Whether a frozen encoder runs in int8 on a CPU.
        share: The share of its patches that is left at its last layer, if it merges any.
    """

    share: float | None = None

    def __init__(self, config: DividConfig, kind: "TowerKind") -> None:
        super().__init__()
        self.config, self.kind, self.geometry = config, kind, kind.geometry.of(config)
        self.size, self.token_pixels = self.geometry.size, config.vision_config.patch_size * config.pixel_shuffle
        side = self.size // self.token_pixels
        self.coarse_size = config.coarse_size or max(-(-side // 2), config.temporal_grid) * self.token_pixels
        self._check_grids(side)
        self.grid = config.keyframe_grid if config.pooling == "average" else side
        self.width = config.vision_config.hidden_size * config.pixel_shuffle**2
        self.int8, self._int8_layers = config.int8_tower, Int8Tower()
        self.vision = kind.encoder(config.vision_config)
        # Weights that never reach the patches would stop DDP.
        if getattr(self.vision, "use_head", False):
            self.vision.use_head = False
            del self.vision.head
        if not config.tower_final_norm:
            self.vision.post_layernorm = nn.Identity()

    def make_connector(self) -> nn.Module:
        return Connector(self.config, self.width)

    def forward(self, pixel_values: Tensor, size: int | None = None, grid: Grid | None = None) -> Tensor:
        """One video's [frames, 3, size, size], uint8 or normalised already, to [frames, patches, width].

        With a shortlist, each frame's coarse patches follow its own, so that these features can serve any question.
        Given a `size`, the frames are one chunk, and are seen at that size alone. Frames that keep their aspect need
        their `grid`, from `frame_layout`.
        """
        self._check_frames(pixel_values := self.frames_of(pixel_values, grid))
        if size is not None:
            return self._encode(pixel_values, size)
        sizes = [self.size, self.coarse_size] if self.config.shortlist else [self.size]
        return torch.cat(
            [self._encode_video(pixel_values, partial(self._encode, size=size), size) for size in sizes], 1
        )

    def encode_frames(self, frames: Iterable[Tensor], total: int | None = None) -> Tensor:
        """The features for one video's temporal branch: coarse ones, if a shortlist will say which need more."""
        size = self.coarse_size if self.config.shortlist else self.size
        return self._encode_video(frames, partial(self, size=size), size, total)

    def no_features(self) -> Tensor:
        """The features of no frames. A tower in training still runs, so that every rank has its gradients."""
        if self.training and self.learns:
            blank = torch.zeros(1, 3 * self.geometry.pictures, self.size, self.size, dtype=torch.uint8)
            return self(blank)[:0, : self.grid**2]
        return torch.empty(0, self.grid**2, self.width)

    def chunk(self, size: int) -> int:
        """How many frames go through together. On a CPU, one that is seen on demand must not depend on its company."""
        if self.config.shortlist and size == self.size and self.device.type == "cpu":
            return 1
        return frames_per_chunk(self.device, (size // self.config.vision_config.patch_size) ** 2)

    def count_frames(self, pixel_values: Tensor | None, tower_features: Tensor | None) -> int:
        """How many frames `forward` was given, once their shapes are checked."""
        if pixel_values is not None and tower_features is not None:
            raise ValueError("pass pixel_values or tower_features, not both")
        if pixel_values is not None:
            self.check(pixel_values)
            return len(pixel_values)
        expected = [self.grid**2 + self.coarse_grid**2, self.width]
        if tower_features is not None and list(tower_features.shape[1:]) not in (expected, [self.grid**2, self.width]):
            raise ValueError(f"tower_features has shape {list(tower_features.shape)}; each frame must be {expected}")
        return 0 if tower_features is None else len(tower_features)

    def check(self, pixel_values: Tensor) -> None:
        if list(pixel_values.shape[1:]) != self._input_shape():
            frame = ", ".join(map(str, self._input_shape()))
            raise ValueError(f"pixel_values has shape {list(pixel_values.shape)}; it must be [frames, {frame}]")
        if pixel_values.dtype != torch.uint8 and not pixel_values.is_floating_point():
            raise TypeError(f"pixel_values is {pixel_values.dtype}; it must be uint8, or floats normalised already")

    def frames_of(self, pixel_values: Tensor, grid: Grid | None) -> Tensor:
        """One video's `pixel_values` as [frames, channels, height, width]."""
        return pixel_values

    def identity(self) -> list[object]:
        """The encoder's settings that change its output and show in no weight."""
        vision = self.config.vision_config
        return [vision.num_attention_heads, vision.hidden_act, vision.layer_norm_eps]

    @property
    def coarse_grid(self) -> int:
        """The side of a frame's grid at the coarse size, or 0 in a model that sees every frame in full."""
        return min(self.grid, self.coarse_size // self.token_pixels) if self.config.shortlist else 0

    @property
    def learns(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())

    @property
    def device(self) -> torch.device:
        """Where pixels go. With offloaded weights they stay on the host, and accelerate's hooks move them."""
        offloaded = self.vision.device.type == "meta" and hasattr(self.vision, "_hf_hook")
        return torch.device("cpu") if offloaded else self.vision.device

    def _encode(self, pixels: Tensor, size: int) -> Tensor:
        """Eq. 1 up to the MLP: the encoder's patches, pooled to the keyframe grid."""
        patches = self._patches(pixels, size)
        side, joined = size // self.token_pixels, self.config.pixel_shuffle
        shuffled = patches.unflatten(1, (side, joined, side, joined)).transpose(2, 3).flatten(3).flatten(1, 2)
        return average_pool(shuffled, min(self.grid, side))

    def _encode_video(
        self, frames: Iterable[Tensor], encode: Callable[[Tensor], Tensor], size: int, total: int | None = None
    ) -> Tensor:
        """Encode each frame as it arrives, unless it has not changed."""
        threshold = None
        if self.config.change_threshold:
            normalised = isinstance(frames, Tensor) and frames.is_floating_point()
            level = [1 / (255 * std) if normalised else 1.0 for std in self.config.image_std] * self.geometry.pictures
            threshold = (
                self.config.change_threshold
                * torch.tensor(level, dtype=torch.float32, device=self.device)[:, None, None]
            )
        frames = frames if self.training else track(frames, "Encoding frames", total)
        return in_chunks(encode, frames, self.chunk(size), threshold)

    def _patches(self, pixels: Tensor, size: int) -> Tensor:
        """The encoder's output for one chunk of frames, seen at `size`."""
        frames, frozen = len(pixels), not (self.learns or pixels.requires_grad)
        pixels = pixels.to(self.device, non_blocking=True)
        if pixels.dtype == torch.uint8:
            means, stds = ([*x] * self.geometry.pictures for x in (self.config.image_mean, self.config.image_std))
            channels = zip(pixels.unbind(1), means, stds, strict=True)
            pixels = torch.stack([(channel.float() / 255 - mean) / std for channel, mean, std in channels], dim=1)
        if (shape := self._shape_at(pixels, size)) != pixels.shape[2:]:
            pixels = F.interpolate(pixels.float(), shape, mode="bicubic", antialias=True)
        if pixels.is_cuda and frozen:  # One shape: no kernel is chosen anew, and no frame depends on the others.
            pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, max(self.chunk(size) - frames, 0)))
        in_int8 = self.int8 and frozen and self.device.type == "cpu"
        vision = self._int8_layers.of(self.vision) if in_int8 else self.vision
        pixels = pixels.to(self.vision.dtype)
        with fast_products(pixels) if frozen and vision is self.vision else nullcontext():
            return self._run(vision, pixels, size)[:frames]

    def _run(self, vision: nn.Module, pixels: Tensor, size: int) -> Tensor:
        output = vision(pixel_values=pixels, **({} if size == self.size else self.kind.other_sizes))
        return output.last_hidden_state[:, self.kind.class_tokens :]

    def _shape_at(self, pixels: Tensor, size: int) -> Size:
        return size, size

    def _input_shape(self) -> list[int]:
        return [3, self.size, self.size]

    def _check_frames(self, frames: Tensor) -> None:
        self.check(frames)

    def _check_grids(self, side: int) -> None:
        config = self.config
        if self.size // config.vision_config.patch_size % config.pixel_shuffle:
            raise ValueError(f"pixel_shuffle is {config.pixel_shuffle}; it must divide the side of the tower's grid")
        if not config.temporal_grid <= config.keyframe_grid <= side:
            raise ValueError(
                f"temporal_grid ({config.temporal_grid}) must be at most keyframe_grid ({config.keyframe_grid}), "
                f"and that at most the tower's grid ({side})"
            )
        coarse, rest = divmod(self.coarse_size, self.token_pixels)
        if rest or not config.temporal_grid <= coarse <= side:
            raise ValueError(
                f"coarse_size is {config.coarse_size}; it must be {self.token_pixels} pixels times a number from "
                f"temporal_grid ({config.temporal_grid}) to the tower's grid ({side})"
            )


class Connector(nn.Module):
    """The MLP of Eq. 1: the tower's features to [frames, keyframe_grid ** 2, hidden], or fewer if coarse."""

    def __init__(self, config: DividConfig, width: int) -> None:
        super().__init__()
        hidden, deep = config.text_config.hidden_size, config.connector == "mlp"
        self.grid = config.keyframe_grid
        self.linear_1 = nn.Linear(width, hidden, bias=deep)
        self.linear_2 = nn.Linear(hidden, hidden) if deep else None

    def forward(self, tower_features: Tensor) -> Tensor:
        tokens = product(self.linear_1, tower_features)
        if self.linear_2 is not None:
            tokens = product(self.linear_2, F.gelu(tokens))
        if tokens.shape[1] > self.grid**2:
            tokens = as_tokens(F.interpolate(as_picture(tokens), size=self.grid, mode="bilinear"))
        return tokens


@dataclass(frozen=True)
class TowerKind:
    """How to build one kind of vision encoder, feed it and read its output."""

    family: str  # its folder in transformers
    class_name: str
    class_tokens: int = 0  # how many come before the patches
    other_sizes: Mapping[str, bool] = field(default_factory=dict)  # the arguments with which it takes another size
    geometry: type[Geometry] = Geometry
    tower: type[Tower] = Tower

    @property
    def encoder(self) -> type[PreTrainedModel]:
        source = importlib.import_module(f"transformers.models.{self.family}.modeling_{self.family}")
        return getattr(source, self.class_name)


def frames_per_chunk(device: torch.device, patches: int) -> int:
    """A chunk's activations should stay near a CPU's cache, and fill a GPU."""
    return max(1, 2048 // patches) if device.type == "cpu" else min(max(1, 8192 // patches), 32)


def in_chunks(
    encode: Callable[[Tensor], Tensor], pictures: Iterable[Tensor], count: int, threshold: Tensor | None
) -> Tensor:
    """`encode` of each picture, `count` at a time. One that differs by at most `threshold` repeats the last result.

    Each is compared with the last that was encoded, not with its neighbour, so that a slow change adds up.
    """
    results, waiting, result_of, last = list[Tensor](), list[Tensor](), list[int](), None
    for picture in pictures:
        if threshold is not None and last is not None and not _has_changed(last, picture, threshold):
            result_of.append(result_of[-1])
            continue
        result_of.append(len(results) * count + len(waiting))
        waiting.append(last := picture)
        if len(waiting) == count:
            results.append(encode(torch.stack(waiting)))
            waiting = []
    encoded = torch.cat(results + ([encode(torch.stack(waiting))] if waiting else []))
    return encoded if len(encoded) == len(result_of) else encoded[result_of]


def same_as(pictures: Sequence[Tensor], threshold: Tensor | None) -> list[int]:
    """For each picture, the one whose result `in_chunks` would give it."""
    firsts = [0]
    for index in range(1, len(pictures)):
        changed = threshold is None or _has_changed(pictures[firsts[-1]], pictures[index], threshold)
        firsts.append(index if changed else firsts[-1])
    return firsts


def _has_changed(before: Tensor, now: Tensor, threshold: Tensor) -> bool:
    """The most changed block decides, so that a small new thing counts however still the rest is.

    The threshold is only the most that noise may explain. On a screen, which has none, the faintest change counts.
    In a dark or foggy picture a whole scene differs by little, so the threshold shrinks with the contrast.
    """
    before, now = (picture.detach().to(threshold.device).float() for picture in (before, now))
    contrast = torch.maximum(before.max(), now.max()) - torch.minimum(before.min(), now.min())
    threshold = threshold.minimum(_OF_THE_CONTRAST * contrast)
    blocks = F.avg_pool2d((now - before).abs(), _BLOCK, ceil_mode=True)
    noise = _NOISE_PEAK * blocks.flatten(1).median(1).values[:, None, None] + _ROUNDING * threshold
    return not (blocks <= noise.minimum(threshold)).all()
