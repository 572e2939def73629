"""Float32 products on a CPU by its fastest library. PyTorch sends them to MKL, which on AMD has half oneDNN's rate."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divid.ops.dispatch import is_watched, needs_gradient

_LEAST_WEIGHTS = 2**16  # Below it, oneDNN's call costs more than it gains.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its gradients."""
    if not suits_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if needs_gradient(x, weight, bias) else _Linear.forward(x, weight, bias)


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `linear` would leave PyTorch's own choice of library."""
    if torch.compiler.is_compiling() or not x.is_cpu or not _onednn_is_faster() or is_watched((x, weight, bias)):
        return False
    alike = all(one is None or (one.dtype is torch.float32 and one.is_cpu) for one in (x, weight, bias))
    fits = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS and x.numel() and x.shape[-1:] == weight.shape[1:]
    return bool(alike and fits and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu"))


class FastProducts(TorchFunctionMode):
    """A context in which other people's modules multiply by `linear` too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if function is F.linear and not kwargs else function)(*args, **(kwargs or {}))

    @staticmethod
    def helps(x: Tensor) -> bool:
        return not torch.compiler.is_compiling() and x.is_cpu and x.dtype is torch.float32 and _onednn_is_faster()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dense = weight if weight.T.is_contiguous() else weight.contiguous()  # Other strides get a reference kernel.
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(inputs[0] if for_weight else None, inputs[1] if for_x else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else linear(grad, weight.T),
            None if x is None else linear(rows.T, x.reshape(len(rows), -1).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


@functools.cache
def _onednn_is_faster() -> bool:
    """By the processor's maker and not by a trial, so that every run on a machine rounds alike."""
    if torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        with suppress(OSError), Path("/proc/cpuinfo").open() as described:
            return "AuthenticAMD" in described.read(256)
    return False
