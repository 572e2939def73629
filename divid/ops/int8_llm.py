"""The LLM's products in int8, and its whole decode step, for inference on a CPU.

In all of them a token's result depends on that token alone, to the last bit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divid.ops.checks import check_heads, check_rows, check_shape
from divid.ops.int8 import blocks_shape, check_input, run_on_cpu
from divid.ops.layout import Layout
from divid.ops.native import DTYPES, address

_NO_LAYER = (0, 0, 0, 0)


class Weight:
    """A linear layer: the `blocks` that `int8.quantize` made of its matrix, and a copy of its bias."""

    def __init__(self, blocks: Tensor, bias: Tensor | None, outputs: int, inputs: int) -> None:
        check_shape("int8.Weight", "blocks", blocks, blocks_shape(outputs, inputs), "as quantize makes them")
        if bias is not None:
            bias = _vector("bias", bias, outputs).clone()
        self.outputs, self.inputs, self._held = outputs, inputs, (blocks := blocks.contiguous(), bias)
        self.fields = (address(blocks), _address(bias), outputs, inputs)


def products(x: Tensor, weights: Sequence[Weight], residual: Tensor | None = None) -> list[Tensor]:
    """Each of `weights` on float32 [..., inputs], which is quantised once for all. Each result gets `residual`."""
    return _products(x, [(weight, None) for weight in weights], residual)


def swiglu(x: Tensor, gate: Weight, up: Weight) -> Tensor:
    """`silu(gate(x)) * up(x)`."""
    if (gate.outputs, gate.inputs) != (up.outputs, up.inputs):
        raise ValueError(f"int8.swiglu: gate is {[gate.outputs, gate.inputs]}, and up {[up.outputs, up.inputs]}")
    return _products(x, [(up, gate)], None)[0]


def route(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A router's logits, in float32. A library's product would round them by the number of tokens."""
    for name, tensor in {"x": x, "weight": weight, "bias": bias}.items():
        check_input("route", name, tensor)
    check_shape("route", "weight", weight, (bias.numel(), x.shape[-1]), "outputs, the features of x")
    x, weight, bias, out = x.contiguous(), weight.contiguous(), bias.contiguous(), x.new_empty(*x.shape[:-1], len(bias))
    run_on_cpu("route", (x.shape[:-1].numel(), x.shape[-1], len(bias), *map(address, (x, weight, bias, out))), x)
    return out


class Layer(NamedTuple):
    """One decoder layer, as `DecodeLayer` of csrc/params.h has it. With no router it has the temporal branch alone."""

    input_norm: Tensor
    post_attention_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    router_weight: Tensor | None
    router_bias: Tensor | None
    linears: Sequence[Weight]  # Q, K, V, O, gate, up and down


class Keys:
    """What one KV cache's sequences attend to, checked once for all their steps.

    Args:
        layout: With one query a segment. It may advance in place, and `slots` with it.
        slots: int64 [segments]: where the next token's K and V go.
        layers: Each layer's k, v, key_k and key_v, as `dual_attention` takes them.
    """

    def __init__(self, layout: Layout, slots: Tensor, layers: Sequence[Sequence[Tensor]]) -> None:
        name, first = "decode_step", layers[0][0]
        self.tokens, self.shape, self._held = (
            layout._bounds[0],
            (len(layers), *first.shape[1:]),
            (layout, slots, layers),
        )
        tensors = [slots, layout._table, *(x for layer in layers for x in layer)]
        if layout._bounds[1] != self.tokens or slots.shape != (self.tokens,) or slots.dtype != torch.int64:
            raise ValueError(f"{name}: each segment must have one query and one int64 slot")
        if first.dtype not in (torch.float32, torch.bfloat16) or not all(x.is_cpu for x in tensors):
            raise TypeError(f"{name}: the cache must be float32 or bfloat16, on the CPU")
        if any(x.stride(-1) != 1 for x in tensors if x.numel() > 1):
            raise ValueError(f"{name}: the last axis of each tensor must be contiguous")
        q = first.new_empty(self.tokens, *first.shape[1:])
        for k, v, key_k, key_v in layers:
            check_heads(name, layout, q, k, v=v, key_k=key_k, key_v=key_v)
            check_shape(name, "k", k, first.shape, "like the first layer's")
            check_shape(name, "v", v, k.shape, "like k")
            check_rows(name, "key_k", key_k, layout._needed_keys)
            check_shape(name, "key_v", key_v, key_k.shape, "like key_k")
        heads = [tuple((address(x), len(x), *x.stride()[:2]) for x in layer) for layer in layers]
        self.fields = ((layout._table.data_ptr(), *layout._bounds), slots.data_ptr(), DTYPES[first.dtype], heads)


class DecodeStep:
    """One token of each sequence through all `layers`, in one call that holds no lock of Python's."""

    def __init__(self, layers: Sequence[Layer], head_dim: int, eps: float) -> None:
        q, k, *_, up, _ = layers[0].linears
        width, inner = q.inputs, up.outputs
        wanted = [
            (q.outputs, width),
            *[(k.outputs, width)] * 2,
            (width, q.outputs),
            *[(inner, width)] * 2,
            (width, inner),
        ]
        if any([(one.outputs, one.inputs) for one in layer.linears] != wanted for layer in layers):
            raise ValueError(f"decode_step: every layer's products must have the shapes {wanted}")
        if head_dim % 16 or not 0 < head_dim <= 256 or k.outputs % head_dim or q.outputs % k.outputs:
            raise ValueError(f"decode_step: Q of {q.outputs} and K of {k.outputs} have no heads of {head_dim}")
        sizes = (width, width, head_dim, head_dim, 2 * width, 2)
        floats = [[_vector(*named) for named in zip(Layer._fields, layer[:6], sizes, strict=False)] for layer in layers]
        fields = [
            (*map(_address, own), *(one.fields for one in layer.linears))
            for own, layer in zip(floats, layers, strict=True)
        ]
        self._held, self._width, self._cache_shape = (
            (layers, floats),
            width,
            (len(layers), k.outputs // head_dim, head_dim),
        )
        self._fields = (width, q.outputs // head_dim, *self._cache_shape[1:], head_dim**-0.5, eps, fields)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, caches: Sequence[Keys]) -> Tensor:
        """The last layer's output, from the embeddings and angles of each cache's tokens in turn."""
        tokens, widths = sum(cache.tokens for cache in caches), (self._width, *[self._cache_shape[2]] * 2)
        for name, x, width in zip(("hidden", "cos", "sin"), (hidden, cos, sin), widths, strict=True):
            check_input("decode_step", name, x)
            check_shape("decode_step", name, x, (tokens, width), "one row for each sequence")
        if not caches or any(cache.shape != self._cache_shape for cache in caches):
            raise ValueError(f"decode_step: it needs caches whose layers, heads and head_dim are {self._cache_shape}")
        tensors = cos.contiguous(), sin.contiguous(), hidden.clone(memory_format=torch.contiguous_format)
        run_on_cpu(
            "decode_step", (tokens, *self._fields, [cache.fields for cache in caches], *map(address, tensors)), hidden
        )
        return tensors[-1]


def _products(x: Tensor, layers: list[tuple[Weight, Weight | None]], residual: Tensor | None) -> list[Tensor]:
    name, rows = "int8.products", x.shape[:-1]
    check_input(name, "x", x)
    if residual is not None:
        check_input(name, "residual", residual := residual.contiguous())
    for weight, _ in layers:
        check_shape(name, "x", x, (*rows, weight.inputs), "its last axis is the layer's inputs")
        if residual is not None:
            check_shape(name, "residual", residual, (*rows, weight.outputs), "like the result")
    x, outs = x.contiguous(), [x.new_empty(*rows, weight.outputs) for weight, _ in layers]
    outputs = [
        (weight.fields, _NO_LAYER if gate is None else gate.fields, _address(residual), out.data_ptr())
        for (weight, gate), out in zip(layers, outs, strict=True)
    ]
    if outputs and x.numel():
        run_on_cpu("int8_products", (rows.numel(), address(x), outputs), x)
    return outs


def _vector(name: str, x: Tensor | None, size: int) -> Any:
    if x is None:
        return None
    check_input("int8", name, x := x.detach().reshape(-1))
    check_shape("int8", name, x, (size,), "as the layer's products ask")
    return x.contiguous()


def _address(x: Tensor | None) -> int:
    return 0 if x is None else address(x)
