"""The decoder layer: Section 3.2 of the paper, on packed rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops import dual_attention, frame_scores
from ._backbones import backbone_module
from ._causal import causal_attention
from ._config import DividConfig
from ._plan import Plan
from ._rotary import Angles, Rotary
from ._store import KeyValues
from .variants._routers import make_router
from .variants._selection import SELECTIONS


class PackedLayer(GradientCheckpointingLayer):
    """The backbone's layer, under its own weight names. A subclass says how the text attends."""

    def __init__(self, config: DividConfig, index: int) -> None:
        super().__init__()
        block: Any = backbone_module(config.text_config, "DecoderLayer", config.text_config, index)
        self.input_layernorm, self.self_attn = block.input_layernorm, block.self_attn
        self.post_attention_layernorm, self.mlp = block.post_attention_layernorm, block.mlp
        self.index, self.is_last = index, index == config.text_config.num_hidden_layers - 1
        self.head_dim = config._head_dim

    def forward(self, hidden: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Tensor:
        """[video rows + text rows, hidden] in and out. The last layer drops video rows that nobody reads."""
        x = self.input_layernorm(hidden)
        k, v = self.project_kv(x)
        k = rotary.rows.rotate(k)
        all_k, all_v = plan.remember(str(self.index), k, v)

        video = self.video_queries(plan)
        hidden, x = hidden[plan.video_rows - video :], x[plan.video_rows - video :]
        q = self.project_q(x, rotary.rows)
        video_q, text_q = q.split([video, q.shape[0] - video])
        attended = self.attend_video(video_q, k, v, plan)
        if plan.layout is not None:
            text = self.attend_text(x[video:], text_q, all_k, all_v, features, plan, rotary)
            attended = torch.cat([attended, text]) if video else text
        return self.feed_forward(hidden + self.self_attn.o_proj(attended.flatten(1)))

    def video_queries(self, plan: Plan) -> int:
        return 0 if self.is_last and not plan.video_output else plan.video_rows

    def project_q(self, x: Tensor, angles: Angles) -> Tensor:
        return angles.rotate(self.split_heads(self.self_attn.q_proj(x), "q_norm"))

    def project_kv(self, x: Tensor) -> KeyValues:
        return self.split_heads(self.self_attn.k_proj(x), "k_norm"), self.split_heads(self.self_attn.v_proj(x))

    def split_heads(self, x: Tensor, norm: str = "") -> Tensor:
        heads = x.unflatten(-1, (x.shape[-1] // self.head_dim, self.head_dim))
        return getattr(self.self_attn, norm)(heads).to(x.dtype) if hasattr(self.self_attn, norm) else heads

    def attend_video(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """Lead and video rows come before the text and never see it."""
        rows = q.shape[0]
        return causal_attention(q, k[:rows], v[:rows], plan.video_lengths, plan.video_bounds) if rows else q

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        raise NotImplementedError

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class KeyframeProjector(nn.Linear):
    """Maps keyframes into one layer's space. It starts as the identity."""


class DividLayer(PackedLayer):
    """The text attends to every frame in low resolution and to k keyframes in high, and a router mixes the two."""

    def __init__(self, config: DividConfig, index: int) -> None:
        super().__init__(config, index)
        self.keyframe_projector = KeyframeProjector(config.text_config.hidden_size, config.text_config.hidden_size)
        self.selection = SELECTIONS[config.selection](config.num_keyframes, index)
        self.router = make_router(config)

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        assert plan.layout is not None
        key_k, key_v = self.keyframes(q, k, features, plan, rotary)
        router_logits = self.router(x)  # Eq. 6
        plan.record_gates(self.index, router_logits)
        return dual_attention(q, k, v, key_k, key_v, router_logits, plan.layout)  # Eq. 7

    def keyframes(self, q: Tensor, k: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> KeyValues:
        """K and V of each turn's keyframes: chosen when the turn starts, and cached for its answer."""
        assert plan.layout is not None
        if not plan.selects:
            return plan.old_keyframes[self.index]
        scores = frame_scores(q.detach(), k.detach(), plan.frame_of_row, plan.layout)  # Eq. 4
        indices, keyframes = self.selection(scores, features, plan, self.project_keyframes)  # Eq. 5
        plan.record_choice(self.index, scores, indices)
        key_k, key_v = keyframes.flatten(0, 1).unflatten(1, (2, k.shape[1], self.head_dim)).unbind(1)
        return plan.remember_keyframes(self.index, rotary.keyframes.rotate(key_k), key_v)

    def project_keyframes(self, frames: Tensor) -> Tensor:
        """[frames, patches, hidden] to their unrotated K and V side by side. Keyframes need no Q and no FFN."""
        return torch.cat(self.project_kv(self.input_layernorm(self.keyframe_projector(frames))), dim=2).flatten(2)
