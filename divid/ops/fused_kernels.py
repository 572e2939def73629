"""The fused kernels: their launches, on checked tensors, and the PyTorch operators that are made of them.

A launch's tuples become the structs of csrc/params.h. The backward passes are composed of PyTorch's calls.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.ops.backends import kernels_for
from divid.ops.dispatch import define
from divid.ops.native import DTYPES, Kernels, address, like

_NO_ROWS = (0, 0, 0)
_NO_CACHE = (0, _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, 0, 0)


def launch_add_rms_norm(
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


def launch_swiglu(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
    copies: list[Tensor] = []
    out = like(gate)
    kernels.run(kernels.module.swiglu, (_shape(gate), _rows(gate, copies), _rows(up, copies), out.data_ptr()), gate)
    return out


def launch_rotate(kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(kernels, x, cos, sin, _NO_CACHE, [])


def launch_rotate_and_store(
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


Grads = tuple[Tensor | None, ...]


def _on_its_device(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(kernels_for(args[0]), *args)


def _norm_grads(ctx: Any, normed_grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """The float32 gradient of what was normed, and the weight's if it needs one."""
    total, weight = ctx.saved_tensors
    total, normed_grad = total.float(), normed_grad.float()
    scale = (total.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    unit, unit_grad = total * scale, normed_grad * weight
    total_grad = scale * (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True))
    return total_grad, (normed_grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[-2] else None


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0] if isinstance(output, Tensor) else output[1], inputs[-2])
    ctx.eps = inputs[-1]


def _add_rms_norm_grads(ctx: Any, normed_grad: Tensor, total_grad: Tensor) -> Grads:
    through_norm, weight_grad = _norm_grads(ctx, normed_grad)
    total_grad = (through_norm + total_grad).to(total_grad.dtype)
    return total_grad, total_grad, weight_grad, None


rms_norm = define(
    "rms_norm",
    "(Tensor x, Tensor weight, float eps) -> Tensor",
    lambda x, weight, eps: launch_add_rms_norm(kernels_for(x), x, None, weight, eps)[0],
    like,
    backward=lambda ctx, normed_grad: (*_norm_grads(ctx, normed_grad), None),
    save=_save_norm,
)
add_rms_norm = define(
    "add_rms_norm",
    "(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    _on_its_device(launch_add_rms_norm),
    lambda x, *_: (like(x), like(x)),
    backward=_add_rms_norm_grads,
    save=_save_norm,
)


def _swiglu_grads(ctx: Any, out_grad: Tensor) -> Grads:
    gate, up = ctx.saved_tensors
    return torch.ops.aten.silu_backward(out_grad * up, gate), out_grad * F.silu(gate)


swiglu = define(
    "swiglu",
    "(Tensor gate, Tensor up) -> Tensor",
    _on_its_device(launch_swiglu),
    like,
    backward=_swiglu_grads,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _rotate_grads(ctx: Any, out_grad: Tensor) -> Grads:
    """The transpose of a rotation is the rotation back."""
    cos, sin = ctx.saved_tensors
    return rotate(out_grad, cos, -sin.roll(sin.shape[1] // 2, dims=1)), None, None


def _save_angles(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if any(ctx.needs_input_grad[1:]):
        raise RuntimeError("divid::rotate has no gradient for cos and sin")
    ctx.save_for_backward(*inputs[1:])


rotate = define(
    "rotate",
    "(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    _on_its_device(launch_rotate),
    like,
    backward=_rotate_grads,
    save=_save_angles,
)
rotate_and_store = define(
    "rotate_and_store",
    "(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor slots, Tensor(a!) all_k, Tensor(b!) all_v)"
    " -> Tensor",
    _on_its_device(launch_rotate_and_store),
    like,
)
