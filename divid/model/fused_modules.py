"""A layer's norms and products in as few launches as its modules allow.

A module that is more than its weights, through an adapter, a hook or offloading, is always called itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.ops.fused import add_rms_norm, swiglu

_WHOLE = "_divid_joined"  # On the first of the parameters that lie side by side: the tensor that they make up.


def norm(module: Any, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The backbone's RMS norm of `x + update`, and that sum."""
    if type(module).__name__.endswith("RMSNorm") and _is_bare(module):
        return add_rms_norm(x, update, module.weight, module.variance_epsilon)
    total = x if update is None else x + update
    return module(total), total


def products(linears: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Each of `linears` on `x`: in one product, if `join` has laid them side by side and they need no gradient."""
    if not torch.compiler.is_compiling() and all(type(one) is nn.Linear and _is_bare(one) for one in linears):
        weights, biases = [one.weight for one in linears], [one.bias for one in linears if one.bias is not None]
        weight, bias = _whole(weights), _whole(biases) if biases else None
        learns = torch.is_grad_enabled() and any(part.requires_grad for part in weights + biases)
        if weight is not None and not learns and (not biases or (bias is not None and len(bias) == len(weight))):
            return F.linear(x, weight, bias).split([part.shape[0] for part in weights], dim=-1)
    return [one(x) for one in linears]


def add_mlp(mlp: Any, x: Tensor, total: Tensor, *, may_overwrite: bool) -> Tensor:
    """`total + mlp(x)`."""
    if not (hasattr(mlp, "act_fn") and mlp.config.hidden_act == "silu" and _is_bare(mlp)):
        return total + mlp(x)
    inner, down = swiglu(*products([mlp.gate_proj, mlp.up_proj], x)), mlp.down_proj
    if may_overwrite and not torch.is_grad_enabled() and type(down) is nn.Linear and _is_bare(down):  # noqa: SIM102
        if type(down.weight) is nn.Parameter and down.bias is None and inner.dtype == total.dtype == down.weight.dtype:
            return torch.addmm(total, inner, down.weight.T, out=total)  # The product's epilogue adds the residual.
    return total + down(inner)


def join(linears: Sequence[Any]) -> None:
    """Move the weights of `linears` side by side, and their biases. Each stays the parameter that it was.

    Each also gets a storage of its own, over its part of the memory. Some savers drop tensors that share one.
    """
    for name in ("weight", "bias"):
        parts: list[Any] = [getattr(one, name, None) for one in linears]
        if any(type(one) is not nn.Linear for one in linears) or any(type(part) is not nn.Parameter for part in parts):
            continue
        kinds = {(part.dtype, part.device.type, part.device.index) for part in parts}
        if len(kinds) > 1 or parts[0].device.type not in ("cpu", "cuda") or _whole(parts) is not None:
            continue
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            whole, start = torch.cat(parts), 0
            for part in parts:
                own = whole.untyped_storage()[start : (start := start + part.nbytes)]
                part.data = whole.new_empty(0).set_(own, 0, part.shape, whole.stride())
        setattr(parts[0], _WHOLE, whole)


def forget_joins(module: nn.Module) -> None:
    """Let go of the memory that the module's weights have left."""
    for weight in module.parameters():
        vars(weight).pop(_WHOLE, None)


def _whole(parts: Sequence[Tensor]) -> Tensor | None:
    """What `join` made, if the parameters are still there. DeepSpeed, for one, moves them."""
    if (whole := getattr(parts[0], _WHOLE, None)) is None:
        return None
    address = whole.data_ptr()
    for part in parts:
        if type(part) is not nn.Parameter or part.data_ptr() != address:
            vars(parts[0]).pop(_WHOLE, None)
            return None
        address += part.nbytes
    return whole


def _is_bare(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in module.__dict__
