"""Counting the language model's FLOPs in a forward pass. On the meta device that costs nothing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from divid.model.backbones.language import head_dim
from divid.model.baselines.aim import PrunedLayer
from divid.model.baselines.fusion import HeadFusionLayer, TwoStreamLayer
from divid.model.baselines.literal import LiteralLayer
from divid.model.block import PackedLayer
from divid.model.layer import DividLayer
from divid.model.modeling import DividForConditionalGeneration
from divid.model.packing import Plan


@dataclass
class Flops:
    """Two for each multiplication in the decoder and its head. Masked attention weights are not counted."""

    linear: int = 0
    attention: int = 0

    @property
    def total(self) -> int:
        return self.linear + self.attention


def count_flops(model: DividForConditionalGeneration, **inputs: Any) -> Flops:
    """Run `model(**inputs)`, and count the tokens that each linear layer and each attention really got."""
    flops, width = Flops(), model.config.text_config.num_attention_heads * head_dim(model.config.text_config)

    def count_linear(module: Any, arguments: tuple[Tensor], output: Tensor) -> None:
        flops.linear += 2 * module.in_features * output.numel()

    def count_attention(layer: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        flops.attention += 2 * width * _dot_products(layer, arguments[3].plan)

    modules = [*model.model.modules(), model.lm_head]
    hooks = [module.register_forward_hook(count_linear) for module in modules if isinstance(module, nn.Linear)]
    hooks += [layer.register_forward_hook(count_attention) for layer in model.model.layers]
    try:
        with torch.no_grad():
            model(**inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return flops


def _causal(queries: int, keys: int) -> int:
    return queries * keys - queries * (queries - 1) // 2


def _dot_products(layer: PackedLayer, plan: Plan) -> int:
    """A head's dot products: two for each weight that is applied, and one for each that is only scored."""
    if isinstance(layer, PrunedLayer) and not plan.videos.stills:
        return 2 * _applied_when_pruned(layer, plan)
    applied = sum(_causal(tokens, tokens) for tokens in plan.videos.lengths) if layer.video_queries(plan) else 0
    scored = 0
    for s in plan.layout.segments if plan.layout else ():
        temporal, spatial = (len(s.lead) + len(tokens) + len(s.text) for tokens in (s.video, s.keys))
        if isinstance(layer, LiteralLayer):
            applied += _causal(s.queries, temporal) + _causal(spatial if plan.selection else s.queries, spatial)
            continue
        calls = 2 if isinstance(layer, HeadFusionLayer | TwoStreamLayer) else 1
        applied += calls * _causal(s.queries, temporal + len(s.keys))
        scored += _causal(s.voters, temporal - s.queries + s.voters) if isinstance(layer, DividLayer) else 0
    return 2 * applied + scored


def _applied_when_pruned(layer: PrunedLayer, plan: Plan) -> int:
    """Each turn has tokens of its own. Ranking them is not counted, as in AIM's paper."""
    applied = 0
    for s, notes in zip(plan.layout.segments if plan.layout else (), plan.notes, strict=True):
        tokens = len(notes[layer.index][0]) if s.video else len(s.lead)
        applied += _causal(s.queries, tokens + len(s.text)) + _causal(tokens, tokens) * bool(
            s.voters and not layer.is_last
        )
    return applied
