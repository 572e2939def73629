"""Bipartite soft matching (Bolya et al., 2023), with which ToMe and AIM both merge the tokens of a frame."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.no_grad()
def match(metric: Tensor, count: int, protected: int = 0) -> Tensor:
    """[frames, tokens]: each token's place once `count` even tokens have joined the odd token that is most like them.

    The even tokens that stay come first, then the odd ones. With `protected` 1, a class token stays in front.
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


def merge(tokens: Tensor, sizes: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean, weighted by `sizes` [frames, tokens, 1], of the tokens that `match` gave one place; and new sizes."""

    def summed(x: Tensor) -> Tensor:
        return x.new_zeros(len(x), x.shape[1] - count, x.shape[2]).scatter_add(1, places[..., None].expand_as(x), x)

    totals = summed(sizes)
    return (summed(tokens * sizes) / totals).to(tokens.dtype), totals


def unit_sizes(tokens: Tensor) -> Tensor:
    return torch.ones_like(tokens[..., :1], dtype=torch.float32)
