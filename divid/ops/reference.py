"""The "torch" back end: the operators in plain PyTorch, one segment at a time, in float32 or wider.

Shapes depend on the layout's capacity alone. The text's present length is read on the device, so nothing waits for it
and one compiled graph serves every step of decoding.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divid.ops.layout import TEXT_STOP, Layout


class _Rows(NamedTuple):
    """One segment as slices. `text` includes the reserved rows."""

    lead: slice
    video: slice
    text: slice
    keys: slice
    queries: slice
    visible: Tensor  # [queries, text rows]

    def gather(self, x: Tensor, middle: Tensor, unused: int = 0) -> Tensor:
        """The lead of `x`, `middle`, and the text of `x`. A reserved row may hold NaN, so it becomes `unused`."""
        in_use = self.visible[-1].reshape(-1, *[1] * (x.ndim - 1))
        return torch.cat([x[self.lead], middle, torch.where(in_use, x[self.text], unused)])


def frame_scores(q: Tensor, k: Tensor, frame_of_row: Tensor, layout: Layout, scale: float) -> Tensor:
    scores = []
    with _without_autocast(q.device):
        for rows, (*_, first_frame, frames_stop, _, _, voters) in zip(_segments(layout), layout._rows, strict=True):
            weights = _weights(q[rows.queries][:voters], rows.gather(k, k[rows.video]), rows.visible[:voters], scale)
            mass = weights.sum((0, 1)) / (q.shape[1] * max(voters, 1))
            frames = torch.arange(first_frame, first_frame + layout._bounds[-1], device=q.device)
            owners = rows.gather(frame_of_row, frame_of_row[rows.video], unused=-1)
            # A masked sum, because index_add_ sums in no fixed order on a GPU.
            totals = torch.where(owners == frames[:, None], mass, 0).sum(1)
            scores.append(totals.masked_fill(frames >= frames_stop, -torch.inf))
    return torch.stack(scores).float()


def select_keyframes(scores: Tensor, features: Tensor, layout: Layout, top_k: int) -> tuple[Tensor, Tensor]:
    costs = torch.where(scores.isnan(), torch.nan, -scores)  # Only a positive NaN sorts last on every device.
    chosen = [
        costs[index, : stop - start].argsort(stable=True)[:top_k].sort().values + start
        for index, (*_, start, stop, _, _, _) in enumerate(layout._rows)
    ]
    # One gather a segment holds no index twice, so its gradient sums in a fixed order.
    return torch.cat(chosen), torch.cat([features.index_select(0, indices) for indices in chosen])


def dual_attention(
    q: Tensor, k: Tensor, v: Tensor, key_k: Tensor, key_v: Tensor, router_logits: Tensor, layout: Layout, scale: float
) -> Tensor:
    temporal, spatial = [], []
    with _without_autocast(q.device):
        # Widened once, so that the gradients of shared rows also add up in float32.
        wide_q, k, v, key_k, key_v = map(_widened, (q, k, v, key_k, key_v))
        for rows in _segments(layout):
            temporal.append(_attend(wide_q, k, v, k[rows.video], v[rows.video], rows, scale))
            spatial.append(_attend(wide_q, k, v, key_k[rows.keys], key_v[rows.keys], rows, scale))
        gate = router_logits.to(wide_q.dtype).softmax(-1)[:, :, None, None]
        return (gate[:, 0] * torch.cat(temporal) + gate[:, 1] * torch.cat(spatial)).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, middle_k: Tensor, middle_v: Tensor, rows: _Rows, scale: float) -> Tensor:
    """One branch of one segment, [queries, heads, head_dim]."""
    q = q[rows.queries]
    weights = _weights(q, rows.gather(k, middle_k), rows.visible, scale)
    out = weights @ rows.gather(v, middle_v).transpose(0, 1)
    return out.reshape(q.shape[1], q.shape[0], q.shape[2]).transpose(0, 1)


def _weights(q: Tensor, k: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Softmax weights [kv_heads, group * queries, keys]. `visible` masks the last of the keys."""
    (queries, heads, head_dim), (keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    folded = (_widened(q) * scale).transpose(0, 1).reshape(kv_heads, group * queries, head_dim)
    logits = folded @ _widened(k).permute(1, 2, 0)
    hidden = torch.nn.functional.pad(~visible, (keys - visible.shape[1], 0))
    return logits.masked_fill(hidden.repeat(group, 1), -torch.inf).softmax(-1)


def _segments(layout: Layout) -> Iterator[_Rows]:
    for index, row in enumerate(layout._rows):
        first_query, queries = row[10:12]
        text = slice(row[4], row[TEXT_STOP] + layout._reserve)
        own_rows = layout._table[index, TEXT_STOP] + torch.arange(-queries, 0, device=layout.device)
        visible = torch.arange(text.start, text.stop, device=layout.device) <= own_rows[:, None]
        lead, video, keys = slice(*row[0:2]), slice(*row[2:4]), slice(*row[6:8])
        yield _Rows(lead, video, text, keys, slice(first_query, first_query + queries), visible)


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
