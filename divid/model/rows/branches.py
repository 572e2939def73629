"""One branch by itself, from the fused operator: a router logit of -inf gives the other branch exactly."""

import torch
from torch import Tensor

from divid.model.rows.plan import Plan
from divid.ops.operators import dual_attention


def temporal_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, keys: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Attention to lead, video and text. `keys` is only there to fill the layout's key ranges."""
    return _branch(1, q, k, v, keys or (k[:0], v[:0]), plan)


def spatial_attention(q: Tensor, k: Tensor, v: Tensor, plan: Plan, keys: tuple[Tensor, Tensor]) -> Tensor:
    """Attention to lead, keyframes and text."""
    return _branch(0, q, k, v, keys, plan)


def _branch(closed: int, q: Tensor, k: Tensor, v: Tensor, keys: tuple[Tensor, Tensor], plan: Plan) -> Tensor:
    assert plan.layout is not None
    router_logits = q.new_zeros(q.shape[0], 2)
    router_logits[:, closed].fill_(-torch.inf)
    return dual_attention(q, k, v, *keys, router_logits, plan.layout)
