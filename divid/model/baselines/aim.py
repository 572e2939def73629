"""AIM (Zhong et al., 2025): frames' tokens are merged, and from a middle layer on PageRank prunes them.

Up to that layer a video is encoded once. From there the tokens that are left depend on the question, so each turn
carries its own through the layers, in its notes, and leaves their K and V there for its answer.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.baselines.budget import Merging
from divid.model.baselines.merging import match, merge, unit_sizes
from divid.model.block import PackedLayer, one_branch, split_step, with_sdpa
from divid.model.config import DividConfig
from divid.model.context import Angles, ForwardContext, Rotary
from divid.model.fused_modules import norm
from divid.model.packing import Plan
from divid.model.tower import Connector, Tower, TowerKind
from divid.ops.layout import Layout, Segment
from divid.ops.operators import dual_attention

_TEMPERATURE, _ITERATIONS = 0.1, 5  # The authors' values,
_SCHEDULE = 14 / 28, 22 / 28  # and their layers, as shares of the depth.
_TOKENS_PER_BLOCK = 256


@torch.no_grad()
def page_rank(q: Tensor, k: Tensor) -> Tensor:
    """Each token's importance under causal attention, from [tokens, heads, head_dim]: the RMS of the heads' ranks."""
    q, k = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k))
    (tokens, heads, head_dim), ranks = q.shape, []
    q, future = (
        q * head_dim**-0.5 / _TEMPERATURE,
        q.new_full((_TOKENS_PER_BLOCK, _TOKENS_PER_BLOCK), -torch.inf).triu(1),
    )
    blocks = [(first, min(first + _TOKENS_PER_BLOCK, tokens)) for first in range(0, tokens, _TOKENS_PER_BLOCK)]
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        for head in range(heads):  # One map at a time, and only its causal half: all would take gigabytes.
            links = []
            for first, stop in blocks:
                logits = q[first:stop, head] @ k[:stop, head * k.shape[1] // heads].T
                logits[:, first:] += future[: stop - first, : stop - first]
                links.append(logits.softmax(1))
            rank = q.new_full((tokens,), 1 / tokens)
            for _ in range(_ITERATIONS):
                before, rank = rank, torch.zeros_like(rank)
                for (first, stop), block in zip(blocks, links, strict=True):
                    rank[:stop] += before[first:stop] @ block
            ranks.append(rank)
    return torch.stack(ranks).double().square().mean(0).sqrt()


class AIM(Merging):
    """It merges in the connector, and prunes in the later layers."""

    takes = ("budget", "prune_layers")
    can_be_captured = False

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        super().__init__(config, kind)
        depth, layers = config.text_config.num_hidden_layers, config.prune_layers
        if layers is not None:
            two = isinstance(layers, list | tuple) and [*map(type, layers)] == [int, int]
            if not (two and 1 <= layers[0] < layers[1] <= depth + 1):
                raise ValueError(f"prune_layers is {layers!r}; it must be two rising numbers from 1 to {depth + 1}")
        all_until, none_from = layers or (max(round(part * depth), 1) for part in _SCHEDULE)
        # From the last layer that sees all of the frames' tokens to the first that sees none.
        self.pruning = range(all_until - 1, max(none_from - 1, all_until))

    def make_vision(self) -> tuple[Tower, nn.Module]:
        tower = Tower(self.config, self.kind)
        return tower, HalvingConnector(self.config, tower.width, self.tokens_per_frame())

    def make_layer(self, index: int) -> PackedLayer:
        if index < self.pruning.start:
            return PackedLayer(self.config, index)
        return PrunedLayer(self.config, index, self.pruning, self.tokens_per_frame())


class HalvingConnector(Connector):
    """AIM's merging: each step takes up to half of a frame's tokens, and averages with no regard to size."""

    def __init__(self, config: DividConfig, width: int, left: int) -> None:
        super().__init__(config, width)
        self._left = left

    def forward(self, tower_features: Tensor) -> Tensor:
        tokens = super().forward(tower_features)
        while (count := min(tokens.shape[1] - self._left, tokens.shape[1] // 2)) > 0:
            tokens, _ = merge(tokens, unit_sizes(tokens), match(tokens, count), count)
        return tokens


class _Tokens(NamedTuple):
    """What is left of one turn's lead and video."""

    hidden: Tensor
    cos: Tensor
    sin: Tensor
    is_text: Tensor

    def taking(self, tokens: Tensor | slice) -> "_Tokens":
        return _Tokens(*(x[tokens] for x in self))


class PrunedLayer(PackedLayer):
    """The tokens that all turns share stop at the first of these layers, which keeps them. They come out as zeros."""

    def __init__(self, config: DividConfig, index: int, pruning: range, per_frame: int) -> None:
        super().__init__(config, index)
        self._first, self._stop, self._per_frame = pruning.start, pruning.stop, per_frame

    def update(self, hidden: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext) -> Tensor:
        plan = context.plan
        if plan.videos.stills:
            return super().update(hidden, frames, rotary, context)
        if self.index == self._first:
            self._hand_out(hidden, rotary, context)
        text, blank = hidden[plan.videos.tokens :], (0, 0, 0, 0, plan.videos.tokens, 0)
        q, k, v = self.project(norm(self.input_layernorm, text)[0])
        q, k, v = context.rotate_and_store(str(self.index), q, F.pad(k, blank), F.pad(v, blank), rotary.tokens)
        if plan.layout is not None:
            text = self.feed_forward(text, self.self_attn.o_proj(self._attend(q, k, v, plan).flatten(1)))
        return F.pad(text, (0, 0, self.video_queries(plan), 0))

    def update_together(
        self, hidden: Tensor, frames: Tensor, rotary: Rotary, contexts: tuple[ForwardContext, ...]
    ) -> Tensor:
        parts = split_step(rotary, contexts)
        return torch.cat([self.update(hidden[own], frames, angles, context) for own, angles, context in parts])

    def _hand_out(self, hidden: Tensor, rotary: Rotary, context: ForwardContext) -> None:
        """Keep the videos' tokens for later questions, and give each new turn its own."""
        halves = context.store(f"{self.index}.rows", *hidden.chunk(2, dim=1))  # The KV cache holds pairs.
        cos, sin = context.store(f"{self.index}.angles", *rotary.tokens)
        for segment, notes in _turns(plan := context.plan):
            if segment.voters:
                own = slice(segment.lead.start, segment.video.stop)
                entering = torch.cat([half[own] for half in halves], dim=1)
                notes["tokens"] = _Tokens(entering, cos[own], sin[own], plan.frame_of_row[own] < 0)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """The text's attention, with each turn's own tokens in the place of keyframes."""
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
        return dual_attention(q, k, v, key_k, key_v, one_branch(q, spatial=True), Layout(segments, q.device))

    def _carry(self, frames: int, notes: dict[Any, Any], voters_q: Tensor, voters_k: Tensor) -> None:
        """Take a turn's tokens through this layer. Those that it prunes need no MLP."""
        tokens = _Tokens(*(x.to(voters_q.device) for x in notes.pop("tokens")))
        x, angles = norm(self.input_layernorm, tokens.hidden)[0], Angles(tokens.cos, tokens.sin)
        q, k, v = self.project(x, len(x) * self.is_last)
        k, v = notes[self.index] = angles.rotate(k).to(voters_k.dtype), v.to(voters_k.dtype).contiguous()
        if not self.is_last:
            q = angles.rotate(q).to(k.dtype)
            kept = self._survivors(frames, tokens.is_text, torch.cat([q, voters_q]), torch.cat([k, voters_k]))
            attended, tokens = (with_sdpa(q, k, v, (len(q),)) if len(q) else q)[kept], tokens.taking(kept)
            hidden = self.feed_forward(tokens.hidden, self.self_attn.o_proj(attended.flatten(1)))
            notes["tokens"] = tokens._replace(hidden=hidden)

    def _survivors(self, frames: int, is_text: Tensor, q: Tensor, k: Tensor) -> Tensor | slice:
        """The tokens that go on to the next layer, given Q and K of these tokens and then of the turn's voters."""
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
