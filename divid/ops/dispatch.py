"""Makes a native kernel a PyTorch operator, and calls it at the least cost that nobody can notice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import register_flop_formula

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("divid", "DEF")
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
in_transform = torch._C._are_functorch_transforms_active
# Each is true while something follows the calls that pass through the dispatcher.
_OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    in_transform,
    torch._C._autograd._profiler_enabled,
    torch._C._is_tracing,
)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a native kernel would drop."""
    return forward_ad._current_level >= 0


def define(
    name: str,
    signature: str,
    kernel: Function,
    fake: Function,
    *,
    backward: Function | None = None,
    save: Function | None = None,
    flops: Function | None = None,
    direct: Function | None = None,
) -> Function:
    """Register `divid::name`, whose tensors come first in its signature, and give a function that calls it.

    The way from Python through the dispatcher and back takes longer than a small kernel. So the function calls `kernel`
    itself, or `direct` if given, unless autograd, a compiler, a mode, a transform, a profiler or a tensor subclass has
    to see the call.
    """

    def dispatched(*args: Any) -> Any:
        if backward and in_forward_mode():
            raise NotImplementedError(f'divid::{name} has no forward-mode derivative; pass backend="torch"')
        return kernel(*args)

    # torch.library.custom_op would do the same, at several times the cost of a call.
    _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, dispatched, device)
    torch.library.register_fake(f"divid::{name}", fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(f"divid::{name}", backward, setup_context=save, lib=_LIBRARY)
    packet = getattr(torch.ops.divid, name)
    if flops:
        register_flop_formula(packet, get_raw=True)(lambda *args, out_val: flops(*args))
    operator, direct = packet.default, direct or kernel
    tensors = sum(str(argument.type) in ("Tensor", "Optional[Tensor]") for argument in operator._schema.arguments)
    transformable = _as_function(operator, backward, save) if backward else None

    def call(*args: Any) -> Any:
        if is_compiling():
            return operator(*args)
        if not _is_observed(args[:tensors]):
            return direct(*args)
        return transformable(*args) if transformable and in_transform() else operator(*args)

    return call


def _as_function(operator: Function, rule: Function, save: Function | None) -> Function:
    """torch.func does not take the rule that `register_autograd` makes, so it gets the same rule as a Function."""

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *args: operator(*args))
        setup_context = staticmethod(save or (lambda *_: None))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            with BaseTorchFunctionMode():  # `vjp` calls this after its transform, whose tensors the dispatcher unwraps.
                return rule(ctx, *grads)

    return Transformable.apply


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record a call on these."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def refuse_gradients(operator: str, *tensors: Tensor | None) -> None:
    """For an operator that has no derivative."""
    if needs_gradient(*tensors) or in_forward_mode():
        raise RuntimeError(f"{operator} is for inference and has no derivative; call it under torch.no_grad()")


def is_watched(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a mode, a transform or a tensor subclass expects PyTorch's own operators. A profiler takes any."""
    watchers = (observer for observer in _OBSERVERS if observer is not torch._C._autograd._profiler_enabled)
    return any(watcher() for watcher in watchers) or not _PLAIN.issuperset(map(type, tensors)) or in_forward_mode()


def _is_observed(tensors: tuple[Tensor | None, ...]) -> bool:
    for observer in _OBSERVERS:
        if observer():
            return True
    return not _PLAIN.issuperset(map(type, tensors)) or needs_gradient(*tensors) or in_forward_mode()
