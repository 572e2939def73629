"""The fused kernels as PyTorch operators. Their backward passes are composed of PyTorch's calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.ops.backends import kernels_for
from divid.ops.dispatch import define
from divid.ops.fused import native as _native
from divid.ops.native import like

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
    lambda x, weight, eps: _native.add_rms_norm(kernels_for(x), x, None, weight, eps)[0],
    like,
    backward=lambda ctx, normed_grad: (*_norm_grads(ctx, normed_grad), None),
    save=_save_norm,
)
add_rms_norm = define(
    "add_rms_norm",
    "(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    _on_its_device(_native.add_rms_norm),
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
    _on_its_device(_native.swiglu),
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
    _on_its_device(_native.rotate),
    like,
    backward=_rotate_grads,
    save=_save_angles,
)
rotate_and_store = define(
    "rotate_and_store",
    "(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor slots, Tensor(a!) all_k, Tensor(b!) all_v)"
    " -> Tensor",
    _on_its_device(_native.rotate_and_store),
    like,
)
