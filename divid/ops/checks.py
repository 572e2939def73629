"""What the operators accept. The kernels trust everything that passes here."""

from typing import Any

import torch
from torch import Tensor

from divid.ops.layout import Layout

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_dense(operator: str, name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{operator}: {name} must be a tensor, not {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{operator}: {name} is sparse or nested; it must be a dense tensor")


def check_tensors(operator: str, layout: Layout, **tensors: Tensor) -> None:
    """Every one of `tensors` is a dense tensor on the layout's device."""
    if not isinstance(layout, Layout):
        raise TypeError(f"{operator}: layout must be a Layout, not {type(layout).__name__}")
    device = layout.device
    for name, x in tensors.items():
        check_dense(operator, name, x)
        if x.device != device:
            raise ValueError(
                f"{operator}: {name} is on {x.device} and layout on {device}; move one, such as with layout.to(device)"
            )


def check_float(operator: str, name: str, x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"{operator}: {name} is {x.dtype}; it must be float32, bfloat16, float16 or float64")


def check_floats(operator: str, **tensors: Tensor) -> tuple[torch.device, torch.dtype | None]:
    """All of `tensors` are dense floats on one device. Returns it, and their dtype if they have only one."""
    device: Any = None
    dtype: torch.dtype | None = None
    for name, x in tensors.items():
        check_dense(operator, name, x)
        if device is None:
            check_float(operator, name, x)
            device, first, dtype = x.device, name, x.dtype
        elif x.device != device:
            raise ValueError(f"{operator}: {name} is on {x.device}; it must be on {device}, as {first} is")
        elif x.dtype is not dtype:
            check_float(operator, name, x)
            dtype = None
    return device, dtype


def check_shape(operator: str, name: str, x: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{operator}: {name} has shape {list(x.shape)}; it must be {list(shape)} ({meaning})")


def check_rows(operator: str, name: str, x: Tensor, needed: int) -> None:
    if x.shape[0] < needed:
        raise ValueError(f"{operator}: {name} has {x.shape[0]} rows; the layout, with its reserve, needs {needed}")


def check_heads(operator: str, layout: Layout, q: Tensor, k: Tensor, **like_k: Tensor) -> None:
    """`q` fits the layout, and `k` and all of `like_k` fit `q`."""
    check_float(operator, "q", q)
    shape, dtype = q.shape, q.dtype
    if len(shape) != 3 or shape[0] != layout._bounds[1] or shape[1] == 0 or shape[2] == 0:
        raise ValueError(
            f"{operator}: q has shape {list(shape)}; it must be [{layout._bounds[1]}, heads, head_dim], "
            "with one row for each of the layout's queries and no empty axis"
        )
    (_, heads, head_dim), k_shape = shape, k.shape
    for name, x in {"k": k, **like_k}.items():
        if x.dtype is not dtype:
            raise TypeError(f"{operator}: {name} is {x.dtype}; it must be {dtype}, as q is")
        shape = x.shape
        if len(shape) != 3 or shape[2] != head_dim:
            raise ValueError(f"{operator}: {name} has shape {list(shape)}; it must be [rows, kv_heads, {head_dim}]")
        if shape[1] != k_shape[1]:
            raise ValueError(f"{operator}: {name} has {shape[1]} heads; it must have {k_shape[1]}, as k has")
    if k_shape[1] == 0 or heads % k_shape[1]:
        raise ValueError(f"{operator}: k has {k_shape[1]} heads; their number must divide the {heads} of q")
    check_rows(operator, "k", k, layout._needed_rows)


def checked_scale(operator: str, scale: float | None, head_dim: int) -> float:
    if scale is None:
        return head_dim**-0.5
    if not isinstance(scale, (int, float)) or isinstance(scale, bool):
        raise TypeError(f"{operator}: scale must be a number or None, not {scale!r}")
    if not 1e-30 <= scale <= 1e30:  # The kernels hold it in float32.
        raise ValueError(f"{operator}: scale is {scale}; it must be from 1e-30 to 1e30")
    return float(scale)
