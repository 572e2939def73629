"""The int8 kernels as PyTorch operators. `_layers` checks what they are given."""

from typing import Any

import torch
from torch import Tensor

from divid.ops.backends import kernels
from divid.ops.dispatch import define
from divid.ops.native import address, like

# A block of weights, as csrc/cpu/int8/blocks.h lays it out: a row of scales, one of sums, and rows of four bytes.
COLUMNS, DEPTH = 64, 128


def quantize(weight: Tensor) -> Tensor:
    """float32 [outputs, inputs] to int32 [outputs / COLUMNS, inputs / DEPTH, 2 + DEPTH / 4, COLUMNS], rounded up."""
    outputs, inputs = weight.shape
    blocks = weight.new_empty(-(-outputs // COLUMNS), -(-inputs // DEPTH), 2 + DEPTH // 4, COLUMNS, dtype=torch.int32)
    _run("int8_quantize", (address(weight), outputs, inputs, blocks.data_ptr()), weight)
    return blocks


def _run(name: str, params: tuple[Any, ...], beside: Tensor) -> None:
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
    _run("int8_linear", (*inputs, 0 if residual is None else address(residual), out.data_ptr()), x)
    return out


def _linear_fake(x: Tensor, blocks: Tensor, bias: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], bias.shape[0])


linear = define(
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
        _run("int8_block", (*params, out.data_ptr()), x)
    return out


def _block_flops(x: Tensor, norm1: Tensor, norm2: Tensor, *rest: Any) -> int:
    _, tokens, width = x.shape
    return 2 * x.numel() * (4 * width + 2 * len(rest[5]) + 2 * tokens)


_LAYERS = ", ".join(f"Tensor {name}, Tensor {name}_bias" for name in ("qkv", "mix", "fc1", "fc2"))
block = define(
    "int8_block",
    f"(Tensor x, Tensor norm1, Tensor norm2, {_LAYERS}, float eps1, float eps2, int heads, int activation) -> Tensor",
    _block,
    like,
    flops=_block_flops,
)
