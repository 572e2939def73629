"""Routers (Table 7). Each gives a text row two logits, temporal first."""

import torch
from torch import Tensor, nn

from .._config import DividConfig


class SoftRouter(nn.Linear):
    """Eq. 6: a gate for each token. It starts as the config's `spatial_gate` for all of them."""


class ScalarRouter(nn.Module):
    """One learned gate for all tokens of a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.expand(x.shape[0], 2)


class EvenRouter(nn.Module):
    """Equal weights. Twice their mix is the sum that the paper calls Add."""

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[0], 2)


def make_router(config: DividConfig) -> nn.Module:
    if config.router == "soft":
        gates = config.text_config.num_attention_heads if config.fusion == "head" else 1
        return SoftRouter(config.text_config.hidden_size, 2 * gates)
    return ScalarRouter() if config.router == "scalar" else EvenRouter()
