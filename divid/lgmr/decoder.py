"""The subparagraph extractor and the iterative local-global decoder."""

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from divid.lgmr.blocks import Attention, CrossAttention, FeedForward, Sequences, ZeroLinear, index_positions
from divid.lgmr.config import LGMRConfig


class SubparagraphExtractor(nn.Module):
    """One transformer decoder layer, in which learned queries each gather a part of a paragraph's meaning."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.text_width, config.hidden_size)
        self.input_norm = nn.LayerNorm(config.hidden_size)
        self.queries = nn.Embedding(config.subparagraphs, config.hidden_size)
        self.among, self.to_tokens, self.ffn = Attention(config), CrossAttention(config), FeedForward(config)

    def forward(self, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Read [paragraphs, tokens, width].

        Returns:
            [paragraphs, 1 + subparagraphs, hidden]: the mean of a paragraph's tokens, and then its subparagraphs.
            [paragraphs, subparagraphs, tokens]: the log of their attention.
        """
        tokens = self.input_norm(self.projection(torch.where(mask[..., None], text, 0)))
        whole = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        queries = self.queries(torch.arange(self.queries.num_embeddings, device=text.device))[None]
        positions = index_positions(queries)
        queries = self.among(Sequences(queries, positions)).expand(len(text), -1, -1)
        parts, log_weights = self.to_tokens(
            Sequences(queries, positions), Sequences(tokens, index_positions(tokens), mask), reported=queries.shape[1]
        )
        return torch.cat([whole[:, None], self.ffn(parts)], dim=1), log_weights


class DecoderLayer(GradientCheckpointingLayer):
    """A paragraph and its subparagraphs attend to each other, then the paragraphs do, then all attend to the video."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.within, self.across = Attention(config), Attention(config)
        self.to_video, self.ffn = CrossAttention(config), FeedForward(config)

    def forward(self, text: Tensor, positions: Tensor, mask: Tensor, video: Sequences) -> tuple[Tensor, Tensor]:
        """Refine `text`, [batch, paragraphs, 1 + subparagraphs, hidden], given its paragraphs' positions and mask.

        Also returns the log of the paragraphs' attention to the video: [batch, paragraphs, steps].
        """
        _, paragraphs, parts, _ = text.shape
        text = self.within(Sequences(text.flatten(0, 1), index_positions(text))).view_as(text)
        wholes = self.across(Sequences(text[:, :, 0], positions, mask))
        rows = torch.cat([wholes, text[:, :, 1:].transpose(1, 2).flatten(1, 2)], dim=1)
        rows, log_weights = self.to_video(Sequences(rows, positions.repeat(1, parts, 1)), video, reported=paragraphs)
        return self.ffn(rows).unflatten(1, (parts, paragraphs)).transpose(1, 2).contiguous(), log_weights


class SpanPredictor(nn.Module):
    """The LayerNorm and MLP that all decoder layers share. Spans are shares of the video."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        hidden, self.anchored = config.hidden_size, config.anchored
        self.norm = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.out = ZeroLinear(hidden, 2)

    def forward(self, paragraphs: Tensor, log_weights: Tensor, step_middles: Tensor) -> Tensor:
        """[batch, paragraphs, hidden] to float32 [batch, paragraphs, 2]."""
        shift, stretch = self.out(self.mlp(self.norm(paragraphs))).float().unbind(-1)
        if self.anchored:
            # Values carry no position, so a paragraph's state says what it found and only its attention says where.
            weights, times = log_weights.exp(), step_middles[:, None]
            centre = (weights * times).sum(-1)
            # Even attention over a span lies a quarter of its width from the centre, on average.
            distance = (weights * (times - centre[..., None]).abs()).sum(-1)
            width = torch.maximum(4 * distance, 2 * times[..., 0])  # At least one step.
            centre, width = centre + width * shift, width * (2 * stretch.tanh()).exp()
        else:
            centre, width = shift.sigmoid(), stretch.sigmoid()
        return torch.stack([centre - width / 2, centre + width / 2], dim=-1)
