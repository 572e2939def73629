"""Quantised snapshots of float modules. The modules themselves are only read."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from divid.ops.backends import EXTENSION
from divid.ops.checks import check_dense, check_shape
from divid.ops.dispatch import refuse_gradients
from divid.ops.int8 import library as _library
from divid.ops.layout import check_count

# transformers' names, and `Activation` of csrc/params.h.
_ACTIVATIONS = {"linear": 0, "gelu": 1, "gelu_pytorch_tanh": 2, "gelu_new": 2, "gelu_fast": 2, "quick_gelu": 3}
_MAX_HEAD_DIM = 256


def misfit(activation: str) -> str | None:
    """Why a tower with this activation should stay in float on this machine; None if int8 serves it."""
    if reason := _obstacle(activation):
        return reason
    if getattr(EXTENSION, "cpu").isa() == "baseline":  # noqa: B009
        return "int8 is slower than float without AVX2 or NEON's dot product"
    return None


class Linear:
    """`activation(linear(norm(x))) + residual`, with the product in int8. Each row's result depends on that row alone.

    Args:
        parts: Layers of one input, whose outputs are laid side by side.
        norm: Applied first, if given.
        activation: One of transformers' names.
    """

    def __init__(self, *parts: nn.Linear, norm: nn.LayerNorm | None = None, activation: str = "linear") -> None:
        if reason := _obstacle(activation):
            raise ValueError(f"int8: {reason}")
        shapes = [list(part.weight.shape) for part in parts]
        if not parts or any(len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes):
            raise ValueError(f"int8: the weights have shapes {shapes}; they must be [outputs, inputs] of one input")
        weights = [_floats(part.weight) for part in parts]
        weight = torch.cat(weights) if len(parts) > 1 else weights[0]
        self.outputs, self.inputs = weight.shape
        self.blocks = _library.quantize(weight.contiguous())
        self.bias = torch.cat([_vector("a bias", part.bias, len(part.weight), 0) for part in parts])
        self.activation = _ACTIVATIONS[activation]
        self.norm, self.eps = None, 0.0
        if norm is not None:
            gain = _vector("a norm's weight", norm.weight, self.inputs, 1)
            self.norm, self.eps = torch.stack([gain, _vector("a norm's bias", norm.bias, self.inputs, 0)]), norm.eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """float32 [..., inputs] to [..., outputs]."""
        _check_input("int8.Linear", "x", x)
        check_shape("int8.Linear", "x", x, (*x.shape[:-1], self.inputs), "its last axis is the layer's inputs")
        if residual is not None:
            _check_input("int8.Linear", "residual", residual)
            check_shape("int8.Linear", "residual", residual, (*x.shape[:-1], self.outputs), "like the result")
        return _library.linear(x, self.blocks, self.bias, self.norm, residual, self.eps, self.activation)


class Block:
    """One pre-norm transformer layer with all its products in int8. Each frame's result depends on that frame alone.

    Args:
        norm1: Before attention.
        qkv: The three projections, or one whose outputs are all of Q, then K, then V.
        out: The projection after attention.
        norm2: Before the MLP.
        fc1: The MLP's first layer.
        fc2: Its second.
        heads: Of attention, whose logits are scaled by `head_dim ** -0.5`.
        activation: One of transformers' names.
    """

    def __init__(
        self,
        *,
        norm1: nn.LayerNorm,
        qkv: Sequence[nn.Linear],
        out: nn.Linear,
        norm2: nn.LayerNorm,
        fc1: nn.Linear,
        fc2: nn.Linear,
        heads: int,
        activation: str,
    ) -> None:
        first, second = Linear(*qkv, norm=norm1), Linear(fc1, norm=norm2, activation=activation)
        layers = (first, Linear(out), second, Linear(fc2))
        self.width = width = first.inputs
        shapes = [[layer.outputs, layer.inputs] for layer in layers]
        wanted = [[3 * width, width], [width, width], [second.outputs, width], [width, second.outputs]]
        if shapes != wanted:
            raise ValueError(f"int8.Block: qkv, out, fc1 and fc2 have shapes {shapes}; they must be {wanted}")
        check_count("int8.Block: heads", heads, 1, width)
        if width % heads or width // heads > _MAX_HEAD_DIM:
            raise ValueError(
                f"int8.Block: {heads} heads must cut a width of {width} into parts of {_MAX_HEAD_DIM} or less"
            )
        weights = [tensor for layer in layers for tensor in (layer.blocks, layer.bias)]
        self._arguments = (first.norm, second.norm, *weights, first.eps, second.eps, heads, second.activation)

    def __call__(self, x: Tensor) -> Tensor:
        """float32 [frames, tokens, width] to a new tensor like it."""
        _check_input("int8.Block", "x", x)
        if x.ndim != 3 or x.shape[2] != self.width:
            raise ValueError(f"int8.Block: x has shape {list(x.shape)}; it must be [frames, tokens, {self.width}]")
        return _library.block(x, *self._arguments)


def _obstacle(activation: str) -> str | None:
    if isinstance(EXTENSION, ImportError):
        return f"the native extension did not load ({EXTENSION}): install Divid again"
    if activation not in _ACTIVATIONS:
        return f"the activation {activation!r} has no int8 kernel ({', '.join(_ACTIVATIONS)})"
    return None


def _floats(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"int8: a weight is {x.dtype}; only floats can be quantised")
    return x.detach().to("cpu", torch.float32)


def _vector(name: str, x: Tensor | None, size: int, default: float) -> Tensor:
    if x is None:
        return torch.full((size,), default, dtype=torch.float32, device="cpu")
    check_shape("int8", name, x, (size,), "one for each feature")
    return _floats(x)


def _check_input(operator: str, name: str, x: Tensor) -> None:
    check_dense(operator, name, x)
    if x.dtype != torch.float32 or not x.is_cpu:
        raise TypeError(f"{operator}: {name} is {x.dtype} on {x.device}; it must be torch.float32 on the CPU")
    refuse_gradients(operator, x)
