"""Rotary positions on packed rows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Angles(NamedTuple):
    """The cosine and sine of some rows' positions, each [rows, 1, head_dim]. The sine's first half is negated."""

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate [rows, heads, head_dim]. With fewer rows than positions, they are the last ones."""
        first = self.cos.shape[0] - x.shape[0]
        swapped = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos[first:], swapped, self.sin[first:]).to(x.dtype)


class Rotary(NamedTuple):
    """The angles of one call's rows and of the keyframes that it chooses. Every layer uses the same."""

    rows: Angles
    keyframes: Angles


def angles_at(positions: Tensor, embedding: nn.Module, like: Tensor) -> Angles:
    """Ask the backbone's own rotary `embedding` for the angles of `positions`, in the dtype of `like`."""
    cos, sin = (table[0, :, None] for table in embedding(like, positions[None]))
    first, second = sin.chunk(2, dim=-1)
    return Angles(cos, torch.cat([-first, second], dim=-1))
