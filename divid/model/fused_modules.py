"""A layer's norms and products in as few launches as its modules allow.

A module that is more than its weights, through an adapter, a hook or offloading, is always called itself.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from divid.hub.mapped import is_mapped
from divid.ops import float_products, int8_llm
from divid.ops.fused import add_rms_norm, swiglu

INT8_WEIGHTS: WeakKeyDictionary[nn.Module, int8_llm.Weight] = WeakKeyDictionary()
"""The quantised copy of each linear layer that has one. `Int8Llm` keeps them up to date."""

_WHOLE = "_divid_joined"  # On the first of the parameters that lie side by side: the tensor that they make up.


def is_int8_mode() -> bool:
    """Whether quantised copies stand in for their layers: in inference mode, outside autocast and the compiler."""
    compiling = torch.compiler.is_compiling()
    return not compiling and torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")


def norm(module: Any, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The backbone's RMS norm of `x + update`, and that sum."""
    if is_rms_norm(module) and is_bare(module):
        return add_rms_norm(x, update, module.weight, module.variance_epsilon)
    total = x if update is None else x + update
    return module(total), total


def product(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`, by the fastest way."""
    if weights := _in_int8([linear]):
        return int8_llm.products(x, weights)[0]
    if _is_plain(linear) and float_products.suits_onednn(x, linear.weight, linear.bias):
        return float_products.linear(x, linear.weight, linear.bias)
    with fast_products(x) if hasattr(linear, "base_layer") else nullcontext():
        return linear(x)


def products(linears: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Each of `linears` on `x`: in one product, if `join` has laid them side by side and they need no gradient."""
    if quantised := _in_int8(linears):
        return int8_llm.products(x, quantised)
    if not torch.compiler.is_compiling() and all(map(_is_plain, linears)):
        weights, biases = [one.weight for one in linears], [one.bias for one in linears if one.bias is not None]
        weight, bias = _whole(weights), _whole(biases) if biases else None
        learns = torch.is_grad_enabled() and any(part.requires_grad for part in weights + biases)
        if weight is not None and not learns and (not biases or (bias is not None and len(bias) == len(weight))):
            return float_products.linear(x, weight, bias).split([part.shape[0] for part in weights], dim=-1)
    return [product(one, x) for one in linears]


def add_mlp(mlp: Any, x: Tensor, total: Tensor, *, may_overwrite: bool) -> Tensor:
    """`total + mlp(x)`."""
    if not (is_swiglu(mlp) and is_bare(mlp)):
        return total + mlp(x)
    if weights := _in_int8([mlp.gate_proj, mlp.up_proj, mlp.down_proj]):
        return int8_llm.products(int8_llm.swiglu(x, *weights[:2]), weights[2:], total)[0]
    inner, down = swiglu(*products([mlp.gate_proj, mlp.up_proj], x)), mlp.down_proj
    if may_overwrite and not torch.is_grad_enabled() and _is_plain(down) and type(down.weight) is nn.Parameter:
        alike = down.bias is None and inner.dtype == total.dtype == down.weight.dtype
        if alike and not (_in_int8([down]) or float_products.suits_onednn(inner, down.weight)):
            return torch.addmm(total, inner, down.weight.T, out=total)  # The product's epilogue adds the residual.
    return total + product(down, inner)


def fast_products(x: Tensor) -> AbstractContextManager[object]:
    """A context for running another library's modules on `x`."""
    return float_products.FastProducts() if float_products.FastProducts.helps(x) else nullcontext()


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
        if any(map(is_mapped, parts)):  # Inference never reads those, so they stay out of memory.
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


def _in_int8(linears: Sequence[Any]) -> list[int8_llm.Weight] | None:
    if not is_int8_mode():
        return None
    weights = [weight for one in linears if (weight := INT8_WEIGHTS.get(one)) is not None and is_bare(one)]
    return weights if len(weights) == len(linears) else None


def _is_plain(linear: Any) -> bool:
    return type(linear) is nn.Linear and is_bare(linear)


def is_rms_norm(module: Any) -> bool:
    return type(module).__name__.endswith("RMSNorm")


def is_swiglu(mlp: Any) -> bool:
    return hasattr(mlp, "act_fn") and mlp.config.hidden_act == "silu"


def is_bare(module: nn.Module) -> bool:
    """Whether calling the module does no more than its class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in module.__dict__
