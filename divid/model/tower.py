"""From pixels to rows of the language model: Eq. 1."""

from math import isqrt

import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.config import DividConfig
from divid.model.vision.feeding import FedTower


def pool(rows: Tensor, grid: int) -> Tensor:
    """Average [frames, side * side, width] down to [frames, grid * grid, width]."""
    side = isqrt(rows.shape[1])
    if side == grid:
        return rows
    if side % grid == 0:
        return rows.unflatten(1, (grid, side // grid, grid, side // grid)).mean((2, 4)).flatten(1, 2)
    return _as_rows(F.adaptive_avg_pool2d(_as_picture(rows), grid))


def _as_picture(rows: Tensor) -> Tensor:
    side = isqrt(rows.shape[1])
    return rows.unflatten(1, (side, side)).permute(0, 3, 1, 2)


def _as_rows(picture: Tensor) -> Tensor:
    return picture.flatten(2).transpose(1, 2).contiguous()


class Tower(FedTower):
    """The vision encoder with its pooling: all that can be cached while the encoder is frozen."""

    def __init__(self, config: DividConfig) -> None:
        super().__init__(config)
        self.grid = config.keyframe_grid if config.pooling == "average" else config._tower_grid
        self.width = config.vision_config.hidden_size * config.pixel_shuffle**2
        self.vision = self.kind.encoder(config.vision_config)
        # Weights that never reach the patches would stop DDP.
        if getattr(self.vision, "use_head", False):
            self.vision.use_head = False
            del self.vision.head
        if not config.tower_final_norm:
            self.vision.post_layernorm = nn.Identity()

    def _encode(self, pixels: Tensor, size: int) -> Tensor:
        """Eq. 1 up to the MLP: the encoder's patches, pooled to the keyframe grid."""
        patches = self.patches(pixels, size)
        side, joined = size // self.config._pixels_a_row, self.config.pixel_shuffle
        shuffled = patches.unflatten(1, (side, joined, side, joined)).transpose(2, 3).flatten(3).flatten(1, 2)
        return pool(shuffled, min(self.grid, side))


class Connector(nn.Module):
    """The MLP of Eq. 1: the tower's features to [frames, keyframe_grid ** 2, hidden], or fewer if coarse."""

    def __init__(self, config: DividConfig, width: int) -> None:
        super().__init__()
        hidden, deep = config.text_config.hidden_size, config.connector == "mlp"
        self.grid = config.keyframe_grid
        self.linear_1 = nn.Linear(width, hidden, bias=deep)
        self.linear_2 = nn.Linear(hidden, hidden) if deep else None

    def forward(self, tower_features: Tensor) -> Tensor:
        rows = self.linear_1(tower_features)
        if self.linear_2 is not None:
            rows = self.linear_2(F.gelu(rows))
        if rows.shape[1] > self.grid**2:
            rows = _as_rows(F.interpolate(_as_picture(rows), size=self.grid, mode="bilinear"))
        return rows
