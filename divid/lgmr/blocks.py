"""Pre-norm transformer blocks in which positions reach queries and keys, and never values."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.lgmr.config import LGMRConfig

# Steps and paragraphs are placed on one scale, from 0 to this, so that "early in the synopsis" can find "early in the
# video" whatever the two lengths are.
_STORY_LENGTH = 100.0


class Sequences(NamedTuple):
    """A padded batch of sequences."""

    states: Tensor  # [batch, length, hidden]
    positions: Tensor  # Broadcasts to `states`.
    mask: Tensor | None = None  # [batch, length], False on padding.


def sinusoids(places: Tensor, like: Tensor) -> Tensor:
    """The fixed embeddings of "Attention Is All You Need": [...] to [..., hidden], in the width and type of `like`."""
    half = like.shape[-1] // 2
    angles = places[..., None] * 10_000 ** -(torch.arange(half, device=like.device) / half)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).to(like.dtype)


def index_positions(states: Tensor) -> Tensor:
    """Embeddings of 0, 1, 2, ... for [..., length, hidden]."""
    return sinusoids(torch.arange(states.shape[-2], device=states.device), states)


def story_positions(shares: Tensor, like: Tensor) -> Tensor:
    """Embeddings of shares of the whole video or synopsis, each from 0 to 1."""
    return sinusoids(shares * _STORY_LENGTH, like)


def middles(mask: Tensor) -> Tensor:
    """The middle of each row as a share of its own sequence, which padding does not lengthen: [batch, length]."""
    return (torch.arange(mask.shape[1], device=mask.device) + 0.5) / mask.sum(1, keepdim=True)


def hide(scores: Tensor, mask: Tensor) -> Tensor:
    """Scores that softmax gives no weight outside `mask`. They stay finite, so that a row of padding makes no NaN."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min / 2)


class ZeroLinear(nn.Linear):
    """Ends a block and starts at zero, so that an untrained block does not drown what a paragraph says."""


class Attention(nn.Module):
    """A residual attention block."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        hidden, self.heads = config.hidden_size, config.heads
        self.norm = nn.LayerNorm(hidden)
        self.q_proj, self.k_proj = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)
        self.v_proj, self.o_proj = nn.Linear(hidden, hidden), ZeroLinear(hidden, hidden)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, rows: Sequences) -> Tensor:
        """The rows after attending to each other."""
        normed = rows._replace(states=self.norm(rows.states))
        return rows.states + self._mix(*self._project(normed, normed), rows.mask)

    def _project(self, rows: Sequences, memory: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        q = self.q_proj(rows.states + rows.positions)
        k = self.k_proj(memory.states + memory.positions)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (q, k, self.v_proj(memory.states)))
        return q, k, v

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        bias = None if mask is None else hide(q.new_zeros(mask.shape), mask)[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        return self.dropout(self.o_proj(mixed.transpose(1, 2).flatten(2)))


class CrossAttention(Attention):
    """A residual block that attends to another sequence, which is normalised already, and says where it looked."""

    def forward(self, rows: Sequences, memory: Sequences, reported: int) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The new rows, and the log of the first `reported` rows' mean weights over heads: [batch, reported, keys]."""
        assert memory.mask is not None
        q, k, v = self._project(rows._replace(states=self.norm(rows.states)), memory)
        scores = (q[:, :, :reported] @ k.mT).float() / math.sqrt(q.shape[-1])
        log_weights = hide(scores, memory.mask[:, None, None]).log_softmax(-1).logsumexp(1) - math.log(self.heads)
        return rows.states + self._mix(q, k, v, memory.mask), log_weights


class FeedForward(nn.Module):
    """A residual feed-forward block."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.up_proj = nn.Linear(config.hidden_size, config.ffn_size)
        self.down_proj = ZeroLinear(config.ffn_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.dropout(self.down_proj(F.relu(self.up_proj(self.norm(states)))))
