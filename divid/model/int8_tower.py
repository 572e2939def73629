"""A tower whose layers multiply in int8, made from a float tower that stays as it is."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from divid.hub.identity import weights_sample
from divid.model.int8_blocks import kept_blocks
from divid.ops.int8 import Block, Linear, Quantize, misfit


class Int8Tower:
    """Keeps the quantised layers of a tower, and makes them again when its weights change.

    Args:
        quantise: What stands in for a layer, given it, the tower's config and a `Quantize`. By default one kernel.
    """

    def __init__(self, quantise: Callable[[Any, Any, Quantize], nn.Module] | None = None) -> None:
        self._quantise = quantise or _Layer
        self._made: tuple[object, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Int8Tower, (self._quantise,)  # A copy quantises its own weights.

    def of(self, vision: Any) -> nn.Module:
        """`vision` with int8 layers; or, with a warning, itself where those cannot stand in for its own."""
        rotary = hasattr(vision, "blocks")  # Its attention has positions and windows, so only its products change.
        layers = vision.blocks if rotary else vision.encoder.layers
        if reason := misfit("linear" if rotary else vision.config.hidden_act) or _obstacle(layers):
            warnings.warn(f"the tower runs in float, because {reason}; int8_tower=False says so", stacklevel=1)
            return vision
        state = weights_sample(layers)
        if (made := self._made) is None or made[0] != state:
            linears = [module for module in layers.modules() if isinstance(module, nn.Linear)]
            with kept_blocks([linear.weight for linear in linears], "tower") as quantize:
                quantised: Any = (
                    {linear: _Product(linear, quantize) for linear in linears}
                    if rotary
                    else [self._quantise(layer, vision.config, quantize) for layer in layers]
                )
            made = self._made = state, quantised
        if rotary:
            return _with(vision, blocks=_replacing(layers, made[1]))
        return with_layers(vision, made[1])


def with_layers(vision: Any, layers: Iterable[nn.Module]) -> nn.Module:
    """A view of `vision` whose encoder runs these layers."""
    return _with(vision, encoder=_with(vision.encoder, layers=nn.ModuleList(layers)))


def projections(layer: Any) -> tuple[list[Any], Any]:
    """An encoder layer's projections before attention, which give Q, K and V in turn, and the one after it."""
    attention = layer.self_attn
    if hasattr(attention, "qkv"):
        return [attention.qkv], attention.projection
    return [attention.q_proj, attention.k_proj, attention.v_proj], attention.out_proj


class _Product(nn.Module):
    def __init__(self, linear: nn.Linear, quantize: Quantize) -> None:
        super().__init__()
        self._linear = Linear(linear, quantize=quantize)

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.detach().float().contiguous()).to(x.dtype)


def _replacing(module: nn.Module, others: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in others:
        return others[module]
    children = {name: _replacing(child, others) for name, child in module.named_children()}
    return _with(module, **children) if children else module


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any, quantize: Quantize) -> None:
        super().__init__()
        qkv, out = projections(layer)
        self._block = Block(
            norm1=layer.layer_norm1,
            qkv=qkv,
            out=out,
            norm2=layer.layer_norm2,
            fc1=layer.mlp.fc1,
            fc2=layer.mlp.fc2,
            heads=config.num_attention_heads,
            activation=config.hidden_act,
            quantize=quantize,
        )

    def forward(self, hidden: Tensor, *mask: Any, **options: Any) -> Tensor:
        """A frame has no padding, so there is nothing to mask. Checkpointing may have marked `hidden` as learning."""
        return self._block(hidden.detach().float()).to(hidden.dtype)


def _obstacle(layers: nn.Module) -> str | None:
    if any(weight.device.type != "cpu" for weight in layers.parameters()):
        return "its weights are offloaded"
    if any(type(weight) is not nn.Parameter for weight in layers.parameters()):
        return "its weights are quantised or sharded already"
    return "an adapter wraps its layers" if any(hasattr(module, "base_layer") for module in layers.modules()) else None


def _with(module: nn.Module, **children: nn.Module) -> nn.Module:
    changed = copy.copy(module)
    vars(changed).pop("forward", None)  # accelerate's, which is bound to the original.
    changed._modules = module._modules | children
    return changed
