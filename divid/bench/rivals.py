"""The operators as compositions of the fastest library calls.

Like a `Layout`, a rival prepares once whatever every layer could reuse: masks, indices and block masks are not timed.
"""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from divid.ops.cases import Case
from divid.ops.layout import Segment


def _rows(x: Tensor, *ranges: range) -> Tensor:
    """A view where the ranges are adjacent, or else a copy."""
    if all(before.stop == after.start for before, after in pairwise(ranges)):
        return x[ranges[0].start : ranges[-1].stop]
    return torch.cat([x[rows.start : rows.stop] for rows in ranges])


def _spatial_rows(x: Tensor, keyframes: Tensor, segment: Segment) -> Tensor:
    return torch.cat([_rows(x, segment.lead), _rows(keyframes, segment.keys), _rows(x, segment.text)])


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]


def _mix(temporal: Tensor, spatial: Tensor, router_logits: Tensor) -> Tensor:
    return temporal.lerp(spatial, router_logits.softmax(-1)[:, 1:, None])


class Sdpa:
    """One SDPA call for each segment and branch, with a K/V head's query heads folded into the query axis."""

    def __init__(self, case: Case) -> None:
        self.segments, self.top_k = case.layout.segments, case.top_k
        self.kv_heads = case.k.shape[1]
        self.group = case.q.shape[1] // self.kv_heads
        self.masks: dict[tuple[int, int], Tensor] = {}
        self.bins = []  # For each video row: 1 + its frame's place in the segment, or 0.
        for s in self.segments:
            owners = case.frame_of_row[s.video.start : s.video.stop].long()
            self.bins.append(torch.where(owners < 0, 0, owners - s.frames.start + 1))

    def frame_scores(self, q: Tensor, k: Tensor) -> list[Tensor]:
        scores = []
        for s, bins, queries in zip(self.segments, self.bins, self._split(q), strict=True):
            keys = _rows(k, s.lead, s.video, range(s.text.start, s.text.stop - s.queries + s.voters))
            mask, folded = self._mask(s.voters, len(keys), q), self._fold(queries[: s.voters])
            weights = torch.baddbmm(mask, folded, keys.permute(1, 2, 0), alpha=q.shape[2] ** -0.5).softmax(-1)
            mass = weights.mean((0, 1)).narrow(0, len(s.lead), len(s.video)).float()
            scores.append(mass.new_zeros(1 + len(s.frames)).index_add_(0, bins, mass)[1:])
        return scores

    def select_keyframes(self, scores: Iterable[Tensor], features: Tensor) -> Tensor:
        best = [
            row[: len(s.frames)].topk(min(self.top_k, len(s.frames)), sorted=False).indices.sort()[0] + s.frames.start
            for s, row in zip(self.segments, scores, strict=True)
        ]
        return features.index_select(0, torch.cat(best))

    def dual_attention(self, q: Tensor, k: Tensor, v: Tensor, key_k: Tensor, key_v: Tensor, router: Tensor) -> Tensor:
        temporal, spatial = [], []
        for s, queries in zip(self.segments, self._split(q), strict=True):
            rows = s.lead, s.video, s.text
            temporal.append(self._attend(queries, _rows(k, *rows), _rows(v, *rows)))
            spatial.append(self._attend(queries, _spatial_rows(k, key_k, s), _spatial_rows(v, key_v, s)))
        return _mix(torch.cat(temporal), torch.cat(spatial), router)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = self._mask(len(q), len(k), q) if len(q) > 1 else None
        out = scaled_dot_product_attention(self._fold(q)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], mask)
        return out.reshape(-1, len(q), q.shape[2]).transpose(0, 1)

    def _split(self, q: Tensor) -> Sequence[Tensor]:
        return q.split([s.queries for s in self.segments])

    def _fold(self, q: Tensor) -> Tensor:
        return q.transpose(0, 1).reshape(self.kv_heads, self.group * len(q), -1)

    def _mask(self, queries: int, keys: int, like: Tensor) -> Tensor:
        if (queries, keys) not in self.masks:
            future = like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
            self.masks[queries, keys] = future.repeat(self.group, 1)
        return self.masks[queries, keys]


class FlashSdpa(Sdpa):
    """On a GPU a mask in memory rules out SDPA's flash kernel, and this mask does not."""

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = causal_lower_right(len(q), len(k))
        out = scaled_dot_product_attention(*_heads_first(q, k, v), mask, enable_gqa=True)
        return out[0].transpose(0, 1)


class FlashAttn(Sdpa):
    """One variable-length call of flash-attn for each branch."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.attend = importlib.import_module("flash_attn").flash_attn_varlen_func

        def offsets(lengths: list[int]) -> tuple[Tensor, int]:
            return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=case.q.device), max(lengths)

        self.queries = offsets([s.queries for s in self.segments])
        self.temporal = offsets([len(s.lead) + len(s.video) + len(s.text) for s in self.segments])
        self.spatial = offsets([len(s.lead) + len(s.keys) + len(s.text) for s in self.segments])

    def dual_attention(self, q: Tensor, k: Tensor, v: Tensor, key_k: Tensor, key_v: Tensor, router: Tensor) -> Tensor:
        def branch(keys: Tensor, values: Tensor, lengths: tuple[Tensor, int]) -> Tensor:
            (q_offsets, most_queries), (k_offsets, most_keys) = self.queries, lengths
            return self.attend(q, keys, values, q_offsets, k_offsets, most_queries, most_keys, causal=True)

        def spatial_rows(x: Tensor, keyframes: Tensor) -> Tensor:
            parts = [((x, s.lead), (keyframes, s.keys), (x, s.text)) for s in self.segments]
            return torch.cat([_rows(*part) for segment in parts for part in segment])

        ranges = [rows for s in self.segments for rows in (s.lead, s.video, s.text)]
        temporal = branch(_rows(k, *ranges), _rows(v, *ranges), self.temporal)
        return _mix(temporal, branch(spatial_rows(k, key_k), spatial_rows(v, key_v), self.spatial), router)


class Flex(Sdpa):
    """One compiled FlexAttention call for each branch, which reads shared rows in place."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        torch.compiler.reset()  # Each shape compiles anew, and past a limit torch.compile would fall back to eager.
        self.compiled = torch.compile(self._both_branches, dynamic=False, fullgraph=True)
        rows, device = len(case.k), case.q.device
        self.temporal = self._block_mask(lambda s: (s.video.start, s.video.stop), rows, device)
        self.spatial = self._block_mask(
            lambda s: (rows + s.keys.start, rows + s.keys.stop), rows + len(case.key_k), device
        )

    def dual_attention(self, *inputs: Any, **named: Any) -> Tensor:
        return self.compiled(*inputs, **named)

    def _both_branches(self, q: Tensor, k: Tensor, v: Tensor, key_k: Tensor, key_v: Tensor, router: Tensor) -> Tensor:
        def branch(keys: Tensor, values: Tensor, mask: BlockMask) -> Tensor:
            return flex_attention(*_heads_first(q, keys, values), block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

        spatial = branch(torch.cat([k, key_k]), torch.cat([v, key_v]), self.spatial)
        return _mix(branch(k, v, self.temporal), spatial, router)

    def _block_mask(self, middle: Callable[[Segment], tuple[int, int]], keys: int, device: torch.device) -> BlockMask:
        ends = [
            (s.lead.start, s.lead.stop, *middle(s), s.text.start, own_row + 1)
            for s in self.segments
            for own_row in s.text[-s.queries :]
        ]
        a, b, c, d, e, f = (
            torch.tensor(column, dtype=torch.int32, device=device) for column in zip(*ends, strict=True)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            def within(start: Tensor, stop: Tensor) -> Tensor:
                return (start[query] <= key) & (key < stop[query])

            return within(a, b) | within(c, d) | within(e, f)

        return create_block_mask(sees, None, None, len(ends), keys, device=device)


def rivals_for(device: torch.device) -> dict[str, type[Sdpa]]:
    """The compositions that can run on `device`, by name."""
    if device.type != "cuda":
        return {"SDPA": Sdpa}
    flash = {"flash-attn": FlashAttn} if importlib.util.find_spec("flash_attn") else {}
    return {"SDPA": Sdpa, "SDPA flash": FlashSdpa, "FlexAttention": Flex, **flash}
