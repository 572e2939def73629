"""Calls of the fused kernels, on checked tensors. These become the structs of csrc/params.h."""

import torch
from torch import Tensor

from divid.ops.native import DTYPES, Kernels, address, like

_NO_ROWS = (0, 0, 0)
_NO_CACHE = (0, _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, 0, 0)


def add_rms_norm(
    kernels: Kernels, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    normed, weight = like(x), weight.contiguous()
    if residual is None:
        total, added, total_address = x, _NO_ROWS, 0
    else:
        total, added = like(x), _rows(residual, copies)
        total_address = total.data_ptr()
    params = (_shape(x), _rows(x, copies), added, address(weight), eps, normed.data_ptr(), total_address)
    kernels.run(kernels.module.add_rms_norm, params, x)
    return normed, total


def swiglu(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
    copies: list[Tensor] = []
    out = like(gate)
    kernels.run(kernels.module.swiglu, (_shape(gate), _rows(gate, copies), _rows(up, copies), out.data_ptr()), gate)
    return out


def rotate(kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(kernels, x, cos, sin, _NO_CACHE, [])


def rotate_and_store(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    all_k: Tensor,
    all_v: Tensor,
) -> Tensor:
    """The last axis of `all_k` and `all_v` must be contiguous."""
    copies: list[Tensor] = []
    slots = slots.contiguous()
    rows = _rows(k, copies), _rows(v, copies), _rows(all_k, copies), _rows(all_v, copies)
    out = _rotate(kernels, q, cos, sin, (k.shape[1], *rows, address(slots), all_k.shape[0]), copies)
    torch._C._increment_version((all_k, all_v))  # So that autograd notices, if it saved them.
    return out


def _rotate(
    kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor, cache: tuple[object, ...], copies: list[Tensor]
) -> Tensor:
    out = like(x)
    rows = _rows(x, copies), _rows(cos, copies), _rows(sin, copies)
    kernels.run(kernels.module.rotate, (_shape(x), cos.shape[0], DTYPES[cos.dtype], *rows, out.data_ptr(), *cache), x)
    return out


def _shape(x: Tensor) -> tuple[int, ...]:
    shape = x.shape
    return DTYPES[x.dtype], shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]


def _rows(x: Tensor, copies: list[Tensor]) -> tuple[int, int, int]:
    """[rows, width] or [rows, heads, width] in place, or else a copy, which `copies` keeps alive."""
    strides = x.stride()
    if strides[-1] != 1:
        copies.append(x := like(x).copy_(x))
        strides = x.stride()
    return address(x), strides[0], strides[1] if len(strides) == 3 else 0
