"""AIM (Zhong et al., 2025) inside the language model: from a middle layer on, PageRank prunes the frames' rows.

Up to that layer a video is encoded once. From there the rows that are left depend on the question, so each turn carries
its own through the layers, in its notes, and leaves their K and V there for its answer.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.config import DividConfig
from divid.model.rows.branches import spatial_attention
from divid.model.rows.causal import with_sdpa
from divid.model.rows.glue import norm
from divid.model.rows.plan import Plan
from divid.model.rows.positions import Angles, Rotary
from divid.model.variants.budgeted.budget import rows_kept
from divid.model.variants.rivals import SingleBranchLayer
from divid.ops.layout import Layout, Segment

_TEMPERATURE, _ITERATIONS = 0.1, 5  # The authors' values,
_SCHEDULE = 14 / 28, 22 / 28  # and their layers, as shares of the depth.
_ROWS_A_BLOCK = 256


@torch.no_grad()
def page_rank(q: Tensor, k: Tensor) -> Tensor:
    """Each row's importance under causal attention, from [rows, heads, head_dim]: the RMS of the heads' ranks."""
    q, k = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k))
    (rows, heads, head_dim), ranks = q.shape, []
    q, future = q * head_dim**-0.5 / _TEMPERATURE, q.new_full((_ROWS_A_BLOCK, _ROWS_A_BLOCK), -torch.inf).triu(1)
    blocks = [(first, min(first + _ROWS_A_BLOCK, rows)) for first in range(0, rows, _ROWS_A_BLOCK)]
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        for head in range(heads):  # One map at a time, and only its causal half: all would take gigabytes.
            links = []
            for first, stop in blocks:
                logits = q[first:stop, head] @ k[:stop, head * k.shape[1] // heads].T
                logits[:, first:] += future[: stop - first, : stop - first]
                links.append(logits.softmax(1))
            rank = q.new_full((rows,), 1 / rows)
            for _ in range(_ITERATIONS):
                before, rank = rank, torch.zeros_like(rank)
                for (first, stop), block in zip(blocks, links, strict=True):
                    rank[:stop] += before[first:stop] @ block
            ranks.append(rank)
    return torch.stack(ranks).double().square().mean(0).sqrt()


def _schedule(config: DividConfig) -> tuple[int, int]:
    """The indices of the last layer that sees all of the frames' rows, and of the first that sees none."""
    depth = config.text_config.num_hidden_layers
    all_until, none_from = config.prune_layers or (max(round(part * depth), 1) for part in _SCHEDULE)
    return all_until - 1, max(none_from - 1, all_until)


def is_pruned(config: DividConfig, index: int) -> bool:
    """Whether this layer is a `PrunedLayer`."""
    return config.framework == "aim" and index >= _schedule(config)[0]


class _Rows(NamedTuple):
    """What is left of one turn's lead and video."""

    hidden: Tensor
    cos: Tensor
    sin: Tensor
    is_text: Tensor

    def taking(self, rows: Tensor | slice) -> "_Rows":
        return _Rows(*(x[rows] for x in self))


class PrunedLayer(SingleBranchLayer):
    """The rows that all turns share stop at the first of these layers, which keeps them. They come out as zeros."""

    def __init__(self, config: DividConfig, index: int) -> None:
        super().__init__(config, index)
        (self._first, self._stop), self._per_frame = _schedule(config), rows_kept(config)

    def update(self, hidden: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Tensor:
        if plan.stills:
            return super().update(hidden, features, plan, rotary)
        if self.index == self._first:
            self._hand_out(hidden, plan, rotary)
        text, blank = hidden[plan.video_rows :], (0, 0, 0, 0, plan.video_rows, 0)
        q, k, v = self.project(norm(self.input_layernorm, text)[0])
        q, k, v = plan.rotate_and_remember(str(self.index), q, F.pad(k, blank), F.pad(v, blank), rotary.rows)
        if plan.layout is not None:
            text = self.feed_forward(text, self.self_attn.o_proj(self._attend(q, k, v, plan).flatten(1)))
        return F.pad(text, (0, 0, self.video_queries(plan), 0))

    def _hand_out(self, hidden: Tensor, plan: Plan, rotary: Rotary) -> None:
        """Keep the videos' rows for later questions, and give each new turn its own."""
        halves = plan.remember(f"{self.index}.rows", *hidden.chunk(2, dim=1))  # The store holds pairs.
        cos, sin = plan.remember(f"{self.index}.angles", *rotary.rows)
        for segment, notes in _turns(plan):
            if segment.voters:
                own = slice(segment.lead.start, segment.video.stop)
                entering = torch.cat([half[own] for half in halves], dim=1)
                notes["rows"] = _Rows(entering, cos[own], sin[own], plan.frame_of_row[own] < 0)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """The text's attention, with each turn's own rows in the place of keyframes."""
        turns, segments, keys, start = _turns(plan), [], [], 0
        for (segment, notes), own_q in zip(turns, q.split([s.queries for s, _ in turns]), strict=True):
            if segment.voters:
                asked = segment.text.stop - segment.queries
                self._carry(len(segment.frames), notes, own_q[: segment.voters], k[asked : asked + segment.voters])
            if segment.video:
                keys.append(notes[self.index])
                own = range(start, start := start + len(keys[-1][0]))
                segment = replace(segment, lead=range(0), video=range(0), frames=range(0), voters=0, keys=own)
            segments.append(segment)
        key_k, key_v = keys[0] if len(keys) == 1 else map(torch.cat, zip((k[:0], v[:0]), *keys, strict=True))
        return spatial_attention(q, k, v, replace(plan, layout=Layout(segments, q.device)), (key_k, key_v))

    def _carry(self, frames: int, notes: dict[Any, Any], voters_q: Tensor, voters_k: Tensor) -> None:
        """Take a turn's rows through this layer. Those that it prunes need no MLP."""
        rows = _Rows(*(x.to(voters_q.device) for x in notes.pop("rows")))
        x, angles = norm(self.input_layernorm, rows.hidden)[0], Angles(rows.cos, rows.sin)
        q, k, v = self.project(x, len(x) * self.is_last)
        k, v = notes[self.index] = angles.rotate(k).to(voters_k.dtype), v.to(voters_k.dtype).contiguous()
        if not self.is_last:
            q = angles.rotate(q).to(k.dtype)
            kept = self._survivors(frames, rows.is_text, torch.cat([q, voters_q]), torch.cat([k, voters_k]))
            attended, rows = (with_sdpa(q, k, v, (len(q),)) if len(q) else q)[kept], rows.taking(kept)
            hidden = self.feed_forward(rows.hidden, self.self_attn.o_proj(attended.flatten(1)))
            notes["rows"] = rows._replace(hidden=hidden)

    def _survivors(self, frames: int, is_text: Tensor, q: Tensor, k: Tensor) -> Tensor | slice:
        """The rows that go on to the next layer, given Q and K of these rows and then of the turn's voters."""
        now, staying = (
            frames * self._per_frame * max(self._stop - layer, 0) // (self._stop - self._first)
            for layer in (self.index, self.index + 1)
        )
        if staying == now:
            return slice(None)
        importance = page_rank(q, k)[: len(is_text)] if staying else q.new_zeros(len(is_text))
        order = importance.nan_to_num(0).masked_fill(is_text, torch.inf).argsort(descending=True, stable=True)
        return order[: staying - now].sort().values


def _turns(plan: Plan) -> list[tuple[Segment, dict[Any, Any]]]:
    return [] if plan.layout is None else list(zip(plan.layout.segments, plan.notes, strict=True))
