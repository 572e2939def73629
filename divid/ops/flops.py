"""What `FlopCounterMode` counts for the operators: two for each multiply-add, on the keys that a query sees."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from divid.ops.layout import Bounds


def frame_scores(q: Tensor, k: Tensor, frame_of_row: Tensor, table: Tensor, bounds: Sequence[int], _: float) -> int:
    pairs = sum(
        _pairs(voters, lead + video + text - queries) for lead, video, text, _, queries, voters in _sizes(table, bounds)
    )
    return 2 * q.shape[1] * q.shape[2] * pairs


def dual_attention(q: Tensor, *rest: Any) -> int:
    """Lead and text count once, although both branches see them."""
    pairs = sum(
        _pairs(queries, lead + video + keys + text - queries)
        for lead, video, text, keys, queries, _ in _sizes(*rest[5:7])
    )
    return 4 * q.shape[1] * q.shape[2] * pairs


def dual_attention_backward(out_grad: Tensor, *rest: Any) -> int:
    """Five products for the forward pass's two, as PyTorch counts its own attention."""
    return dual_attention(*rest[:6], *rest[8:]) * 5 // 2


def _pairs(queries: int, earlier_keys: int) -> int:
    return queries * earlier_keys + queries * (queries + 1) // 2


def _sizes(table: Tensor, bounds: Sequence[int]) -> list[tuple[int, ...]]:
    """Each segment's lead, video, text, keys, queries and voters. A table without values gives their bounds."""
    if table.is_meta or is_fake(table):
        b = Bounds(*bounds)
        return [(b.max_lead, b.max_video, b.max_text, b.max_keys, b.max_queries, b.max_voters)] * b.segments
    return [(*(row[i + 1] - row[i] for i in range(0, 8, 2)), *row[11:]) for row in table.tolist()]
