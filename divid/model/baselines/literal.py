"""Divid as the paper writes it, to measure what the kernels save."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from divid.model.block import with_sdpa
from divid.model.context import ForwardContext, Rotary
from divid.model.layer import DividLayer
from divid.model.methods import Divid, Method


class Literal(Divid):
    """The same result as Divid, by the paper's own steps."""

    takes, resets = Method.takes, Method.resets
    can_be_captured = False

    @property
    def keeps_projections(self) -> bool:
        return False

    @classmethod
    def conversion_settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return Method.conversion_settings(given)

    def layer_class(self) -> type[DividLayer]:
        return LiteralLayer


class LiteralLayer(DividLayer):
    """`DividLayer`'s result from the paper's steps: a stored attention map, then a second pass of self-attention.

    It uses library calls, one sequence at a time. Decoding reuses the turn's keyframes, as Divid's does.
    """

    may_narrow_kv = False

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        plan, segments = context.plan, context.layout.segments
        queries = q.split([s.queries for s in segments])
        scores = q.new_zeros(len(segments), 1 + max(len(s.frames) for s in segments), dtype=torch.float32)
        temporal = []
        for s, own, votes in zip(segments, queries, scores, strict=True):
            weights = _attention_map(own, _tokens(k, s.lead, s.video, s.text))  # Eq. 4
            temporal.append(_weighted_sum(weights, _tokens(v, s.lead, s.video, s.text)))
            if s.voters:
                mass = weights.detach()[:, :, : s.voters, len(s.lead) : len(s.lead) + len(s.video)].mean((0, 1, 2))
                owners = (_tokens(plan.frame_of_row, s.video) - s.frames.start + 1).clamp(min=0)
                votes.index_add_(0, owners, mass.float())

        key_q = None
        if plan.selection is not None:
            assert self.keyframe_projector is not None
            entering = self.entering(frames)
            indices, keyframes = self.selection(scores[:, 1:], entering, context, self.keyframe_projector)  # Eq. 5
            context.record_choice(self.index, scores[:, 1:], indices)
            tokens, angles = context.key_tokens(keyframes, indices, rotary)
            key_q, key_k, key_v = self.project(self.input_layernorm(tokens))
            key_k, key_v = context.store_keys(self.index, angles.rotate(key_k), key_v)
            key_q = angles.rotate(key_q) if plan.selection.kept_keys is None else None
        else:
            key_k, key_v = context.cached_keys[self.index]

        spatial = []
        for s, own in zip(segments, queries, strict=True):
            pass_k, pass_v = (
                torch.cat([_tokens(tokens, s.lead), _tokens(keys, s.keys), _tokens(tokens, s.text)])
                for tokens, keys in ((k, key_k), (v, key_v))
            )
            if key_q is None:
                spatial.append(_weighted_sum(_attention_map(own, pass_k), pass_v))
            else:  # Self-attention over the whole spatial sequence, of which only the text's tokens are used.
                lead, earlier = (own.new_zeros(n, *own.shape[1:]) for n in (len(s.lead), len(s.text) - s.queries))
                pass_q = torch.cat([lead, _tokens(key_q, s.keys), earlier, own])
                spatial.append(with_sdpa(pass_q, pass_k, pass_v, (len(pass_q),))[-s.queries :])

        router_logits = self.router(x)  # Eq. 6
        context.record_gates(self.index, router_logits)
        gate = router_logits.softmax(-1)[:, 1, None, None].to(temporal[0].dtype)
        return torch.lerp(torch.cat(temporal), torch.cat(spatial), gate)  # Eq. 7


def _tokens(x: Tensor, *ranges: range) -> Tensor:
    return torch.cat([x[tokens.start : tokens.stop] for tokens in ranges])


def _attention_map(q: Tensor, k: Tensor) -> Tensor:
    """Causal softmax weights [kv_heads, group, queries, keys]. The queries are the last of the keys."""
    logits = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5, k)
    future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
    return logits.masked_fill(future, -torch.inf).softmax(-1)


def _weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
