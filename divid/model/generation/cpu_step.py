"""The decode step of an int8 LLM as one native call. Its bits are those that the layers give one by one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from divid.model.block import PackedLayer
from divid.model.context import Angles, ForwardContext
from divid.model.fused_modules import INT8_WEIGHTS, is_bare, is_int8_mode, is_rms_norm, is_swiglu
from divid.model.layer import DividLayer, SoftRouter
from divid.ops.int8_llm import DecodeStep, Keys, Layer

if TYPE_CHECKING:
    from divid.model.generation.decode import DecodePlan
    from divid.model.modeling import DividForConditionalGeneration as Model


class CpuStep:
    """One model's step, which is made again when its int8 weights are."""

    def __init__(self) -> None:
        self._made: tuple[object, DecodeStep | None, list[Any]] = None, None, []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CpuStep, ()  # A copy of the model has other addresses.

    def run(self, model: "Model", tokens: Tensor, plans: Sequence["DecodePlan"]) -> Tensor | None:
        """The step's logits; or None where the layers must run themselves: in float, or with a hook or an adapter."""
        decoder = model.model
        if decoder.int8 is None or not is_int8_mode():
            return None
        if self._made[0] is not decoder.int8.state:
            hooks = [
                found for one in decoder.layers.modules() for found in (one._forward_hooks, one._forward_pre_hooks)
            ]
            self._made = decoder.int8.state, _native_step(decoder.layers), hooks
        _, step, hooks = self._made
        if step is None or any(hooks) or not is_bare(decoder):
            return None
        for plan in plans:
            plan.native_keys = plan.native_keys or _keys(plan.context, len(decoder.layers))
        hidden = decoder.embed_tokens(tokens)
        angles = Angles.at(torch.cat([plan.context.plan.positions for plan in plans]), decoder.rotary_emb, hidden)
        return model.logits(step(hidden, *angles, [plan.native_keys for plan in plans if plan.native_keys]))


def _native_step(layers: Any) -> DecodeStep | None:
    described, epsilons = [], set()
    for layer in layers:
        attention, router = layer.self_attn, getattr(layer, "router", None)
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention._modules.get(name) for name in ("q_norm", "k_norm")]
        weights = [INT8_WEIGHTS.get(linear) for linear in layer.linears()]
        plain = type(layer) is PackedLayer or (type(layer) is DividLayer and type(router) is SoftRouter)
        plain = plain and is_swiglu(layer.mlp) and all(norm is None or is_rms_norm(norm) for norm in norms)
        if not (plain and layer.narrows_kv and all(weights)) or any("forward" in vars(m) for m in layer.modules()):
            return None
        epsilons |= {norm.variance_epsilon for norm in norms if norm is not None}
        floats: list[Any] = [getattr(norm, "weight", None) for norm in norms]
        floats += [getattr(router, name, None) for name in ("weight", "bias")]
        described.append(Layer._make([*floats, weights]))
    return DecodeStep(described, layers[0].head_dim, epsilons.pop()) if len(epsilons) == 1 else None


def _keys(context: ForwardContext, layers: int) -> Keys:
    assert context.plan.kv is not None
    stored = [context.plan.kv.layers[str(index)] for index in range(layers)]
    keyframes = [context.cached_keys.get(index) or (k[:0], v[:0]) for index, (k, v) in enumerate(stored)]
    return Keys(context.layout, context.plan.slots, [(*a, *b) for a, b in zip(stored, keyframes, strict=True)])
