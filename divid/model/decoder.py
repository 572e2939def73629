"""The language model: its embeddings (Eq. 2 and 3) and the loop over layers."""

from collections.abc import Iterable
from math import isqrt
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.backbones.language import backbone_module
from divid.model.block import PackedLayer
from divid.model.config import DividConfig
from divid.model.context import Angles, ForwardContext, Rotary
from divid.model.fused_modules import is_int8_mode
from divid.model.geometry import Geometry
from divid.model.int8_llm import Int8Llm
from divid.model.packing import Plan

_CORRECTION_RANK = 96


class Embeddings(NamedTuple):
    """The decoder's input."""

    tokens: Tensor
    deeper: tuple[Tensor, ...] = ()  # what the backbone adds to the frames' tokens after each of its first layers


class CoarseCorrection(nn.Module):
    """Adapts the temporal branch's tokens to a language model that has only seen frames in full. It starts as nothing.

    All that it adds is in units of each token's own size.
    """

    def __init__(self, config: DividConfig) -> None:
        super().__init__()
        hidden, layers = config.text_config.hidden_size, config.text_config.num_hidden_layers
        self.down, self.up = nn.Linear(hidden, _CORRECTION_RANK), nn.Linear(_CORRECTION_RANK, hidden, bias=False)
        self.by_place = nn.Parameter(torch.zeros(config.temporal_grid**2, hidden))
        self.by_layer = nn.Parameter(torch.zeros(layers - 1, hidden))

    def forward(self, frames: Tensor) -> Tensor:
        """[frames, tokens, hidden] corrected, and beside that what is added after each layer but the last."""
        first = frames[..., : self.up.out_features]
        size = first.float().square().mean(2, keepdim=True).add(1e-12).sqrt().to(first.dtype)
        change = self.up(F.gelu(self.down(first / size))) + self.by_place
        added = size * torch.cat([change, self.by_layer.flatten().expand(*first.shape[:2], -1)], dim=2)
        return added + F.pad(frames, (0, added.shape[2] - frames.shape[2]))


class Decoder(nn.Module):
    """The backbone's decoder, under its own weight names, with the layers of a method."""

    embeddings_require_grad = False  # Reentrant checkpointing gives no gradients unless a layer's input needs one.
    int8: Int8Llm | None = None

    def __init__(self, config: DividConfig, geometry: Geometry, layers: Iterable[PackedLayer]) -> None:
        super().__init__()
        text, self.geometry = config.text_config, geometry
        self.embed_tokens = nn.Embedding(text.vocab_size, text.hidden_size, text.pad_token_id)
        self.video_end = nn.Embedding(1, text.hidden_size) if config.video_end_row else None
        self.correction = CoarseCorrection(config) if config.distilled else None
        self.layers: Any = nn.ModuleList(layers)
        self.norm = backbone_module(text, "RMSNorm", text.hidden_size, eps=text.rms_norm_eps)
        self.rotary_emb = backbone_module(text, "RotaryEmbedding", text)

    def embed(self, plan: Plan, features: Tensor, in_full: Tensor | None = None) -> Embeddings:
        """The tokens' embeddings (Eq. 3), with pooled frames in their places (Eq. 2). Slow-Fast needs `in_full` too."""
        hidden, videos = self.embed_tokens(plan.tokens), plan.videos
        if self.embeddings_require_grad and torch.is_grad_enabled():
            hidden.requires_grad_()
        if not (videos.tokens or self.training):
            return Embeddings(hidden)
        pooled = self.geometry.pool(features, isqrt(videos.frame_tokens.per_frame), videos.framings)
        if self.correction is not None and videos.coarse:
            pooled = self.correction(pooled.to(hidden))
        table = [pooled.flatten(0, 1)]
        if self.video_end is not None:
            table.append(F.pad(self.video_end(plan.tokens.new_zeros(1)), (0, pooled.shape[2] - hidden.shape[1])))
        if videos.frame_tokens.slow_frames and in_full is not None:
            table.append(in_full.flatten(0, 1))
        tokens = torch.cat([part.to(hidden) for part in table]).index_select(0, videos.frame_sources.to(hidden.device))
        first, *deeper = tokens.split(hidden.shape[1], dim=1)
        return Embeddings(hidden.index_copy(0, videos.frame_places.to(hidden.device), first), tuple(deeper))

    def forward(self, embeddings: Embeddings, context: ForwardContext, *others: ForwardContext) -> Any:
        """The last layer's output before the final norm: the text's, after the videos' if the plan reads those.

        With `others`, this is one decode step of several caches. With `context.kv_wanted`, the result is each layer's
        unrotated K and V of those tokens.
        """
        hidden, plan, wanted = embeddings.tokens, context.plan, []
        if self.int8 is not None and is_int8_mode() and (not context.decoding or self.int8.state is None):
            self.int8.refresh(self.layers)
        positions = torch.cat([c.plan.positions for c in (context, *others)]) if others else plan.positions
        angles = key_angles = Angles.at(positions, self.rotary_emb, hidden)
        if plan.selection is not None and plan.layout is not None and not others:
            key_angles = Angles.at(plan.selection.key_positions, self.rotary_emb, hidden)
        rotary = Rotary(angles, key_angles)
        for index, layer in enumerate(self.layers):  # Positional arguments: reentrant checkpointing tracks no others.
            hidden = layer(hidden, context.keyframes.tables[index], rotary, context, *others)
            if context.kv_wanted is not None:
                hidden, kv = hidden
                wanted.append(kv)
            if index < len(embeddings.deeper):
                places = plan.videos.frame_places.to(hidden.device)
                hidden = hidden.index_add(0, places, embeddings.deeper[index].to(hidden))
        return hidden if context.kv_wanted is None else wanted

    def no_keyframes(self) -> list[Tensor]:
        """The tables of a pass that chooses none."""
        return [torch.empty(0, device="cpu")] * len(self.layers)

    def join_weights(self) -> None:
        """Let each layer lay its weights out for fewer products."""
        for layer in self.layers:
            layer.join_weights()
