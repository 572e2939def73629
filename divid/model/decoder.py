"""The language model: its embeddings and the loop over layers."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from divid.model.backbones.language import backbone_module
from divid.model.config import DividConfig
from divid.model.rows.frames import Frames
from divid.model.rows.grids import pool_each
from divid.model.rows.plan import Plan
from divid.model.rows.planner import Packed
from divid.model.rows.positions import Rotary
from divid.model.tower import pool
from divid.model.variants.choice import make_layer


class Decoder(nn.Module):
    """The backbone's decoder, under its own weight names, with Divid's layers."""

    def __init__(self, config: DividConfig) -> None:
        super().__init__()
        text = config.text_config
        self.embed_tokens = nn.Embedding(text.vocab_size, text.hidden_size, text.pad_token_id)
        self.video_end = nn.Embedding(1, text.hidden_size) if config.video_end_row else None
        self.layers = nn.ModuleList(make_layer(config, index) for index in range(text.num_hidden_layers))
        self.norm = backbone_module(text, "RMSNorm", text.hidden_size, eps=text.rms_norm_eps)
        self.rotary_emb = backbone_module(text, "RotaryEmbedding", text)

    def embed(self, packed: Packed, frames: Frames) -> Tensor:
        """The tokens' embeddings (Eq. 3), with pooled frames in their places (Eq. 2)."""
        hidden = self.embed_tokens(packed.tokens)
        if not (packed.plan.video_rows or self.training):
            return hidden
        side, grids = isqrt(packed.geometry.per_frame), packed.grids
        table = [(pool_each(frames.features, side, grids) if grids else pool(frames.features, side)).flatten(0, 1)]
        if self.video_end is not None:
            table.append(self.video_end(packed.tokens.new_zeros(1)))
        if packed.geometry.slow_frames:
            table.append(frames.for_layer(0).flatten(0, 1))
        rows = torch.cat([part.to(hidden) for part in table]).index_select(0, packed.frame_sources.to(hidden.device))
        first, *deeper = rows.split(hidden.shape[1], dim=1)
        packed.plan.deeper = tuple(deeper)
        return hidden.index_copy(0, packed.plan.frame_rows.to(hidden.device), first)

    def forward(self, hidden: Tensor, frames: Frames, plan: Plan) -> Tensor:
        """The last layer's rows, before the final norm: the text's, after the videos' if the plan wants those."""
        rotary = Rotary.at(plan.positions, plan.keyframe_positions if plan.selects else None, self.rotary_emb, hidden)
        for index, layer in enumerate(self.layers):  # Positional arguments: reentrant checkpointing tracks no others.
            hidden = plan.deepen(index, layer(hidden, frames.for_layer(index), plan, rotary))
        return hidden

    def join_weights(self) -> None:
        """Let each layer lay its weights out for fewer products."""
        layer: Any
        for layer in self.layers:
            layer.join_weights()
