"""A vision tower's layers in int8, for inference on a CPU. They are snapshots of float modules, which are only read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from divid.ops.backends import EXTENSION, kernels
from divid.ops.checks import check_dense, check_shape
from divid.ops.dispatch import define, refuse_gradients
from divid.ops.layout import check_count
from divid.ops.native import address, like

__all__ = ["Block", "Linear", "misfit"]

Quantize = Callable[[Sequence[Tensor]], Tensor]

# transformers' names, and `Activation` of csrc/params.h.
_ACTIVATIONS = {"linear": 0, "gelu": 1, "gelu_pytorch_tanh": 2, "gelu_new": 2, "gelu_fast": 2, "quick_gelu": 3}
_MAX_HEAD_DIM = 256
# A block of weights, as csrc/cpu/int8/blocks.h lays it out: a row of scales, one of sums, and rows of four bytes.
COLUMNS, DEPTH = 64, 128


def misfit(activation: str = "linear") -> str | None:
    """Why layers with this activation should stay in float on this machine; None if int8 serves it."""
    if reason := _obstacle(activation):
        return reason
    if getattr(EXTENSION, "cpu").isa() == "baseline":  # noqa: B009
        return "int8 is slower than float without AVX2 or NEON's dot product"
    return None


def quantize(parts: Sequence[Tensor]) -> Tensor:
    """The blocks of the matrices `parts`, each [outputs, inputs], one below the other."""
    weight = (torch.cat([_floats(part) for part in parts]) if len(parts) > 1 else _floats(parts[0])).contiguous()
    blocks = weight.new_empty(blocks_shape(*weight.shape), dtype=torch.int32)
    run_on_cpu("int8_quantize", (address(weight), *weight.shape, blocks.data_ptr()), weight)
    return blocks


def blocks_shape(outputs: int, inputs: int) -> tuple[int, ...]:
    """In int32."""
    return -(-outputs // COLUMNS), -(-inputs // DEPTH), 2 + DEPTH // 4, COLUMNS


class Linear:
    """`activation(linear(norm(x))) + residual`, with the product in int8. A token's result depends on it alone.

    Args:
        parts: Layers of one input, whose outputs are laid side by side.
        norm: Applied first, if given.
        activation: One of transformers' names.
        quantize: What gives the blocks of the weights, for a caller that keeps them.
    """

    def __init__(
        self,
        *parts: nn.Linear,
        norm: nn.LayerNorm | None = None,
        activation: str = "linear",
        quantize: Quantize = quantize,
    ) -> None:
        if reason := _obstacle(activation):
            raise ValueError(f"int8: {reason}")
        shapes = [list(part.weight.shape) for part in parts]
        if not parts or any(len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes):
            raise ValueError(f"int8: the weights have shapes {shapes}; they must be [outputs, inputs] of one input")
        self.outputs, self.inputs = sum(shape[0] for shape in shapes), shapes[0][1]
        self.blocks = quantize([part.weight for part in parts])
        check_shape("int8", "blocks", self.blocks, blocks_shape(self.outputs, self.inputs), "as quantize makes them")
        self.bias = torch.cat([_vector("a bias", part.bias, len(part.weight), 0) for part in parts])
        self.activation = _ACTIVATIONS[activation]
        self.norm, self.eps = None, 0.0
        if norm is not None:
            gain = _vector("a norm's weight", norm.weight, self.inputs, 1)
            self.norm, self.eps = torch.stack([gain, _vector("a norm's bias", norm.bias, self.inputs, 0)]), norm.eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """float32 [..., inputs] to [..., outputs]."""
        check_input("int8.Linear", "x", x)
        check_shape("int8.Linear", "x", x, (*x.shape[:-1], self.inputs), "its last axis is the layer's inputs")
        if residual is not None:
            check_input("int8.Linear", "residual", residual)
            check_shape("int8.Linear", "residual", residual, (*x.shape[:-1], self.outputs), "like the result")
        return _int8_linear(x, self.blocks, self.bias, self.norm, residual, self.eps, self.activation)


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
        quantize: As for `Linear`.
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
        quantize: Quantize = quantize,
    ) -> None:
        linear = partial(Linear, quantize=quantize)
        layers = linear(*qkv, norm=norm1), linear(out), linear(fc1, norm=norm2, activation=activation), linear(fc2)
        first, _, second, _ = layers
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
        check_input("int8.Block", "x", x)
        if x.ndim != 3 or x.shape[2] != self.width:
            raise ValueError(f"int8.Block: x has shape {list(x.shape)}; it must be [frames, tokens, {self.width}]")
        return _int8_block(x, *self._arguments)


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


def check_input(operator: str, name: str, x: Tensor) -> None:
    check_dense(operator, name, x)
    if x.dtype != torch.float32 or not x.is_cpu:
        raise TypeError(f"{operator}: {name} is {x.dtype} on {x.device}; it must be torch.float32 on the CPU")
    refuse_gradients(operator, x)


def run_on_cpu(name: str, params: tuple[Any, ...], beside: Tensor) -> None:
    cpu = kernels("cpu")
    cpu.run(getattr(cpu.module, name), params, beside)


def _norm(norm: Tensor | None, eps: float) -> tuple[int, int, float]:
    return (0, 0, eps) if norm is None else (norm.data_ptr(), norm.data_ptr() + norm.nbytes // 2, eps)


def _layer(blocks: Tensor, bias: Tensor, inputs: int) -> tuple[int, ...]:
    return blocks.data_ptr(), bias.data_ptr(), len(bias), inputs


def _linear(
    x: Tensor, blocks: Tensor, bias: Tensor, norm: Tensor | None, residual: Tensor | None, eps: float, activation: int
) -> Tensor:
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    out = _linear_fake(x, blocks, bias)
    inputs = (x.shape[:-1].numel(), address(x), _norm(norm, eps), _layer(blocks, bias, x.shape[-1]), activation)
    run_on_cpu("int8_linear", (*inputs, 0 if residual is None else address(residual), out.data_ptr()), x)
    return out


def _linear_fake(x: Tensor, blocks: Tensor, bias: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], bias.shape[0])


_int8_linear = define(
    "int8_linear",
    "(Tensor x, Tensor blocks, Tensor bias, Tensor? norm, Tensor? residual, float eps, int activation) -> Tensor",
    _linear,
    _linear_fake,
    flops=lambda x, blocks, bias, *_: 2 * x.numel() * len(bias),
)


def _block(x: Tensor, norm1: Tensor, norm2: Tensor, *rest: Any) -> Tensor:
    *weights, eps1, eps2, heads, activation = rest
    x = x.contiguous()
    frames, tokens, width = x.shape
    out = like(x)
    layers = map(_layer, weights[::2], weights[1::2], (width, width, width, len(weights[5])))
    params = (frames, tokens, heads, address(x), _norm(norm1, eps1), _norm(norm2, eps2), *layers, activation)
    if out.numel():
        run_on_cpu("int8_block", (*params, out.data_ptr()), x)
    return out


def _block_flops(x: Tensor, norm1: Tensor, norm2: Tensor, *rest: Any) -> int:
    _, tokens, width = x.shape
    return 2 * x.numel() * (4 * width + 2 * len(rest[5]) + 2 * tokens)


_LAYERS = ", ".join(f"Tensor {name}, Tensor {name}_bias" for name in ("qkv", "mix", "fc1", "fc2"))
_int8_block = define(
    "int8_block",
    f"(Tensor x, Tensor norm1, Tensor norm2, {_LAYERS}, float eps1, float eps2, int heads, int activation) -> Tensor",
    _block,
    like,
    flops=_block_flops,
)
