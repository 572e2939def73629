"""Bipartite soft matching (Bolya et al., 2023), with which ToMe and AIM both merge the rows of a frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.config import DividConfig
from divid.model.tower import Connector
from divid.model.variants.budgeted.budget import rows_kept


@torch.no_grad()
def match(metric: Tensor, count: int, protected: int = 0) -> Tensor:
    """[frames, rows]: each row's place once `count` even rows have joined the odd row that is most like them.

    The even rows that stay come first, then the odd ones. With `protected` 1, a class token stays in front.
    """
    unit = F.normalize(metric.to(torch.promote_types(metric.dtype, torch.float32)), dim=-1)
    likeness, partner = (unit[:, ::2] @ unit[:, 1::2].mT).max(-1)
    likeness[:, :protected] = -torch.inf
    staying = likeness.argsort(dim=1, descending=True, stable=True)[:, count:]
    staying, stay = staying.sort().values if protected else staying, staying.shape[1]
    numbers = torch.arange(metric.shape[1], device=metric.device).expand(len(metric), -1)
    places = stay + numbers // 2
    places[:, ::2] = (stay + partner).scatter(1, staying, numbers[:, :stay])
    return places


def merge(rows: Tensor, sizes: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean, weighted by `sizes` [frames, rows, 1], of the rows that `match` gave one place; and the new sizes."""

    def summed(x: Tensor) -> Tensor:
        return x.new_zeros(len(x), x.shape[1] - count, x.shape[2]).scatter_add(1, places[..., None].expand_as(x), x)

    totals = summed(sizes)
    return (summed(rows * sizes) / totals).to(rows.dtype), totals


def unit_sizes(rows: Tensor) -> Tensor:
    return torch.ones_like(rows[..., :1], dtype=torch.float32)


class HalvingConnector(Connector):
    """AIM's merging: each step takes up to half of a frame's rows, and averages with no regard to size."""

    def __init__(self, config: DividConfig, width: int) -> None:
        super().__init__(config, width)
        self._left = rows_kept(config)

    def forward(self, tower_features: Tensor) -> Tensor:
        rows = super().forward(tower_features)
        while (count := min(rows.shape[1] - self._left, rows.shape[1] // 2)) > 0:
            rows, _ = merge(rows, unit_sizes(rows), match(rows, count), count)
        return rows


class MergingConnector(Connector):
    """ToMe's: in as many equal steps as the tower has layers, by size. An LLM reads in order, so that is restored."""

    def __init__(self, config: DividConfig, width: int) -> None:
        super().__init__(config, width)
        self._left, self._steps = rows_kept(config), max(config.vision_config.num_hidden_layers, 1)

    def forward(self, tower_features: Tensor) -> Tensor:
        rows = super().forward(tower_features)
        sizes, step = unit_sizes(rows), -((self._left - rows.shape[1]) // self._steps)
        starts = sizes.cumsum(1)
        while (count := min(step, rows.shape[1] - self._left, rows.shape[1] // 2)) > 0:
            places = match(rows, count)
            starts = starts[:, count:].scatter_reduce(1, places[..., None], starts, "amin", include_self=False)
            rows, sizes = merge(rows, sizes, places, count)
        return rows.take_along_dim(starts.argsort(1), 1)
