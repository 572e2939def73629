"""The local-global temporal encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from divid.lgmr.blocks import Attention, FeedForward, Sequences, hide, index_positions, story_positions
from divid.lgmr.config import LGMRConfig


class LocalAttention(nn.Module):
    """Steps attend within their own window, so the cost grows linearly with the video's length."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.attention = Attention(config)

    def forward(self, steps: Tensor, mask: Tensor) -> Tensor:
        """`steps` is [batch, windows, window, hidden], and `mask` [batch, windows, window]."""
        return self.attention(Sequences(steps.flatten(0, 1), index_positions(steps), mask.flatten(0, 1))).view_as(steps)


class GlobalAttention(nn.Module):
    """Each window is pooled by attention, the windows attend to each other, and each step gets its window's news."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.score = nn.Linear(config.hidden_size, 1, bias=False)
        self.attention = Attention(config)

    def forward(self, steps: Tensor, mask: Tensor) -> Tensor:
        """Shapes as in `LocalAttention`."""
        weights = hide(self.score(self.norm(steps)), mask[..., None]).softmax(2)
        pooled = (weights * steps).sum(2)
        sizes = mask.sum(2)
        shares = (sizes.cumsum(1) - sizes / 2) / sizes.sum(1, keepdim=True)
        news = self.attention(Sequences(pooled, story_positions(shares, steps), sizes > 0)) - pooled
        return steps + news[:, :, None]


class EncoderLayer(GradientCheckpointingLayer):
    """Within windows, then across them."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.within, self.across, self.ffn = LocalAttention(config), GlobalAttention(config), FeedForward(config)

    def forward(self, steps: Tensor, mask: Tensor) -> Tensor:
        return self.ffn(self.across(self.within(steps, mask), mask))


class Encoder(nn.Module):
    """From video features to the steps that paragraphs attend to."""

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__()
        self.window = config.window
        self.projection = nn.Linear(sum(config.video_widths), config.hidden_size)
        self.input_norm = nn.LayerNorm(config.hidden_size)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, video: Tensor, mask: Tensor) -> Tensor:
        """[batch, steps, width] to [batch, steps, hidden]."""
        length = video.shape[1]
        padding = -length % self.window
        steps = self.input_norm(self.projection(torch.where(mask[..., None], video, 0)))
        steps = F.pad(steps, (0, 0, 0, padding)).unflatten(1, (-1, self.window))
        mask = F.pad(mask, (0, padding)).unflatten(1, (-1, self.window))
        for layer in self.layers:
            steps = layer(steps, mask)
        return self.norm(steps.flatten(1, 2)[:, :length])
