"""The fused operators in plain PyTorch, for any dtype and device. The kernels round where these do."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return weight * F.rms_norm(total, weight.shape, eps=eps).to(total.dtype), total


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, all_k: Tensor, all_v: Tensor
) -> Tensor:
    all_k.index_copy_(0, slots, rotate(k, cos, sin).to(all_k.dtype))
    all_v.index_copy_(0, slots, v.to(all_v.dtype))
    first = k.shape[0] - q.shape[0]
    return rotate(q, cos[first:], sin[first:])
