"""The steps between a decoder layer's products, each in one launch.

Each checks its arguments, and runs its kernel if one fits them. If not it runs plain PyTorch, which rounds alike.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.ops import fused_kernels
from divid.ops.backends import fuses
from divid.ops.checks import check_dense, check_floats, check_shape
from divid.ops.dispatch import needs_gradient, refuse_gradients

__all__ = ["add_rms_norm", "rotate", "rotate_and_store", "swiglu"]


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`weight` times the RMS norm of `x + residual` over its last axis, and that sum. No residual counts as zero."""
    name = "add_rms_norm"
    if residual is None:
        device, dtype = check_floats(name, x=x, weight=weight)
    else:
        device, dtype = check_floats(name, x=x, residual=residual, weight=weight)
        check_shape(name, "residual", residual, x.shape, "like x")
    shape = _check_rows(name, "x", x)
    check_shape(name, "weight", weight, (shape[-1],), "one for each feature of x")
    if not eps >= 0:
        raise ValueError(f"{name}: eps is {eps}; it must be 0 or more")
    if len(shape) > 3 or not fuses(device, dtype):
        total = x if residual is None else x + residual
        return weight * F.rms_norm(total, weight.shape, eps=eps).to(total.dtype), total
    if residual is None:
        return fused_kernels.rms_norm(x, weight, eps), x
    return fused_kernels.add_rms_norm(x, residual, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    device, dtype = check_floats("swiglu", gate=gate, up=up)
    shape = _check_rows("swiglu", "gate", gate)
    check_shape("swiglu", "up", up, shape, "like gate")
    return fused_kernels.swiglu(gate, up) if len(shape) <= 3 and fuses(device, dtype) else F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, in which feature i pairs with i + head_dim / 2.

    Args:
        x: [rows, heads, head_dim].
        cos: [rows, head_dim], as transformers' rotary embedding gives it.
        sin: Like `cos`.

    Returns:
        A tensor like `x`, whatever the dtype of the angles.
    """
    device, dtype = check_floats("rotate", x=x)
    rows, _, head_dim = _check_heads("rotate", "x", x)
    fit = _check_angles("rotate", cos, sin, (rows, head_dim), device, dtype)
    if fit and not needs_gradient(cos, sin) and fuses(device, dtype):
        return fused_kernels.rotate(x, cos, sin)
    return _rotate_in_torch(x, cos, sin)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, all_k: Tensor, all_v: Tensor
) -> Tensor:
    """Write the rotated `k`, and `v`, into a cache, and give the rotated `q`. For inference only.

    Args:
        q: [queries, heads, head_dim]. Its rows are the last of the rows of `k`.
        k: [rows, kv_heads, head_dim].
        v: Like `k`.
        cos: [rows, head_dim].
        sin: Like `cos`.
        slots: int64 [rows]: the row of the cache for each, all different.
        all_k: [capacity, kv_heads, head_dim].
        all_v: Like `all_k`.
    """
    name = "rotate_and_store"
    device, dtype = check_floats(name, q=q, k=k, v=v, all_k=all_k, all_v=all_v)
    queries, _, head_dim = _check_heads(name, "q", q)
    rows, kv_heads, _ = _check_heads(name, "k", k)
    if queries > rows:
        raise ValueError(f"{name}: q has {queries} rows; it can have at most the {rows} of k")
    check_shape(name, "k", k, (rows, kv_heads, head_dim), "with the head_dim of q")
    check_shape(name, "v", v, (rows, kv_heads, head_dim), "like k")
    cache_shape = (_check_heads(name, "all_k", all_k)[0], kv_heads, head_dim)
    check_shape(name, "all_k", all_k, cache_shape, "with the heads of k")
    check_shape(name, "all_v", all_v, cache_shape, "like all_k")
    check_dense(name, "slots", slots)
    if slots.dtype is not torch.int64 or slots.device != device:
        raise TypeError(f"{name}: slots is {slots.dtype} on {slots.device}; it must be torch.int64 on {device}")
    check_shape(name, "slots", slots, (rows,), "one for each row of k")
    fit = _check_angles(name, cos, sin, (rows, head_dim), device, dtype)
    refuse_gradients(name, q, k, v, cos, sin, all_k, all_v)
    if fit and _can_write(all_k) and _can_write(all_v) and fuses(device, dtype):
        return fused_kernels.rotate_and_store(q, k, v, cos, sin, slots, all_k, all_v)
    all_k.index_copy_(0, slots, _rotate_in_torch(k, cos, sin).to(all_k.dtype))
    all_v.index_copy_(0, slots, v.to(all_v.dtype))
    return _rotate_in_torch(q, cos[rows - queries :], sin[rows - queries :])


def _rotate_in_torch(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)


def _check_rows(operator: str, name: str, x: Tensor) -> torch.Size:
    shape = x.shape
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(f"{operator}: {name} has shape {list(shape)}; it must be [rows, ..., width], with some width")
    return shape


def _check_heads(operator: str, name: str, x: Tensor) -> torch.Size:
    shape = x.shape
    if len(shape) != 3 or shape[1] == 0 or shape[2] == 0 or shape[2] % 2:
        raise ValueError(f"{operator}: {name} has shape {list(shape)}; it must be [rows, heads, an even head_dim]")
    return shape


def _check_angles(
    operator: str, cos: Tensor, sin: Tensor, shape: tuple[int, int], device: torch.device, dtype: torch.dtype | None
) -> bool:
    """Returns whether a kernel for `dtype` takes them."""
    their_device, their_dtype = check_floats(operator, cos=cos, sin=sin)
    if their_device != device:
        raise ValueError(f"{operator}: cos is on {their_device}; it must be on {device}, as what it rotates is")
    check_shape(operator, "cos", cos, shape, "rows, head_dim")
    check_shape(operator, "sin", sin, shape, "like cos")
    return their_dtype is dtype or their_dtype is torch.float32


def _can_write(cache: Tensor) -> bool:
    row_stride, head_stride, element_stride = cache.stride()
    return element_stride == 1 and row_stride != 0 and head_stride != 0
