"""The backbone's decoder layer on packed rows: all of a layer that is not particular to Divid."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from divid.model.backbones.language import backbone_module, head_dim
from divid.model.config import DividConfig
from divid.model.rows.branches import temporal_attention
from divid.model.rows.causal import causal_attention
from divid.model.rows.glue import add_mlp, forget_joins, join, norm, products
from divid.model.rows.plan import Plan
from divid.model.rows.positions import Rotary
from divid.model.rows.store import KeyValues
from divid.ops.operators import frame_scores


class PackedLayer(GradientCheckpointingLayer):
    """The backbone's layer, under its own weight names. A subclass says how the text attends."""

    def __init__(self, config: DividConfig, index: int) -> None:
        super().__init__()
        block: Any = backbone_module(config.text_config, "DecoderLayer", config.text_config, index)
        self.input_layernorm, self.self_attn = block.input_layernorm, block.self_attn
        self.post_attention_layernorm, self.mlp = block.post_attention_layernorm, block.mlp
        self.index, self.is_last = index, index == config.text_config.num_hidden_layers - 1
        self.hidden_size, self.head_dim = config.text_config.hidden_size, head_dim(config.text_config)
        self.kv_width = 2 * config.text_config.num_key_value_heads * self.head_dim

    def forward(self, hidden: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Any:
        """`update`. In the keyframes' own pass their K and V come too: under FSDP, only this call has the weights."""
        updated = self.update(hidden, features, plan, rotary)
        return updated if plan.keyframe_rows is None else (updated, self.unrotated_kv(hidden[plan.keyframe_rows]))

    def update(self, hidden: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Tensor:
        """[video rows + text rows, hidden] in and out. The last layer drops video rows that nobody reads."""
        x, _ = norm(self.input_layernorm, hidden)
        video = self.video_queries(plan)
        q, k, v = self.project(x, unread := plan.video_rows - video)
        q, all_k, all_v = plan.rotate_and_remember(str(self.index), q, k, v, rotary.rows)

        attended, text_q = q.split([video, q.shape[0] - video])
        attended = self.attend_video(attended, all_k, all_v, plan)
        if plan.layout is not None:
            attend = self.scout if plan.votes is not None else self.attend_text
            text = attend(x[plan.video_rows :], text_q, all_k, all_v, features, plan, rotary)
            attended = torch.cat([attended, text]) if video else text
        return self.feed_forward(hidden[unread:], self.self_attn.o_proj(attended.flatten(1)))

    def video_queries(self, plan: Plan) -> int:
        return 0 if self.is_last and not plan.video_output else plan.video_rows

    def project(self, x: Tensor, unread: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Unrotated Q, K and V. The first `unread` rows get no Q."""
        attention = self.self_attn
        if unread:
            return self.split_heads(attention.q_proj(x[unread:]), "q_norm"), *self.project_kv(x)
        q, k, v = products([attention.q_proj, attention.k_proj, attention.v_proj], x)
        return self.split_heads(q, "q_norm"), self.split_heads(k, "k_norm"), self.split_heads(v)

    def project_kv(self, x: Tensor) -> KeyValues:
        return self.split_heads(self.self_attn.k_proj(x), "k_norm"), self.split_heads(self.self_attn.v_proj(x))

    def unrotated_kv(self, frames: Tensor) -> Tensor:
        """[frames, patches, hidden], as they would enter this layer, to their K and V side by side."""
        return torch.cat(self.project_kv(norm(self.input_layernorm, frames)[0]), dim=2).flatten(2)

    def entering(self, frames: Tensor) -> Tensor:
        """Frames' embeddings, with all that the backbone has added to them before this layer."""
        if frames.shape[2] == self.hidden_size:
            return frames
        return frames.unflatten(2, (-1, self.hidden_size))[:, :, : self.index + 1].sum(2)

    def split_heads(self, x: Tensor, head_norm: str = "") -> Tensor:
        heads = x.unflatten(-1, (x.shape[-1] // self.head_dim, self.head_dim))
        module = self.self_attn._modules.get(head_norm)
        return heads if module is None else norm(module, heads)[0].to(x.dtype)

    def attend_video(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """Lead and video rows come before the text and never see it."""
        rows = q.shape[0]
        return causal_attention(q, k[:rows], v[:rows], plan.video_lengths, plan.video_bounds) if rows else q

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        raise NotImplementedError

    def scout(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Tensor:
        """The text's attention before any frame is seen in full: it only votes."""
        assert plan.layout is not None and plan.votes is not None
        plan.votes[self.index] = frame_scores(q, k, plan.frame_of_row, plan.layout)
        return temporal_attention(q, k, v, plan)

    def feed_forward(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        """The layer's second half, on `hidden + update`."""
        x, total = norm(self.post_attention_layernorm, hidden, update)
        return add_mlp(self.mlp, x, total, may_overwrite=update is not None)

    def join_weights(self) -> None:
        """Lay Q, K and V side by side, and gate and up, so that each set can be one product."""
        join([getattr(self.self_attn, f"{name}_proj") for name in "qkv"])
        join([getattr(self.mlp, f"{name}_proj", None) for name in ("gate", "up")])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves each weight by itself. Weights that it left where they were may be an optimizer's to place."""
        before = [(weight.device, weight.dtype) for weight in self.parameters()]
        super()._apply(fn, recurse)
        if before != [(weight.device, weight.dtype) for weight in self.parameters()]:
            forget_joins(self)
            self.join_weights()
        return self
