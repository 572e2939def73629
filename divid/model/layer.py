"""The decoder layer: Section 3.2 of the paper, Eq. 4 to 7."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from divid.model.block import PackedLayer
from divid.model.config import DividConfig
from divid.model.context import ForwardContext, Project, Rotary
from divid.model.fused_modules import is_bare, is_int8_mode
from divid.model.kv_cache import KeyValues
from divid.ops.int8_llm import route
from divid.ops.operators import dual_attention, frame_scores, select_keyframes


class DividLayer(PackedLayer):
    """The text attends to every frame in low resolution and to k keyframes in high, and a router mixes the two."""

    def __init__(self, config: DividConfig, index: int, selection: "Selection", router: nn.Module) -> None:
        super().__init__(config, index)
        hidden = config.text_config.hidden_size
        self.keyframe_projector = None if config.contextual_keyframes else KeyframeProjector(hidden, hidden)
        self.selection, self.router = selection, router

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        key_k, key_v = self.keyframes(q, k, frames, rotary, context)
        router_logits = self.route(x)  # Eq. 6
        context.record_gates(self.index, router_logits)
        return dual_attention(q, k, v, key_k, key_v, router_logits, context.layout)  # Eq. 7

    def route(self, x: Tensor) -> Tensor:
        if self.narrows_kv and is_int8_mode() and type(self.router) is SoftRouter and is_bare(self.router):
            return route(x, self.router.weight, self.router.bias)
        return self.router(x)

    def keyframes(self, q: Tensor, k: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext) -> KeyValues:
        """K and V of each turn's keyframes: chosen when the turn starts, and cached for its answer."""
        if context.plan.selection is None:
            return context.cached_keys[self.index]
        scores = frame_scores(q, k, context.plan.frame_of_row, context.layout)  # Eq. 4
        indices, keyframes = self.selection(scores, frames, context, self.project_keyframes)  # Eq. 5
        context.record_choice(self.index, scores, indices)
        rotated = {} if context.keyframes.rotated is None else context.keyframes.rotated
        if self.index not in rotated:
            tokens, angles = context.key_tokens(keyframes, indices, rotary)
            key_k, key_v = tokens.reshape(len(tokens), 2, *k.shape[1:]).unbind(1)
            key_k = angles.rotate(key_k)
            rotated[self.index] = (key_k.to(k.dtype), key_v.to(k.dtype)) if self.narrows_kv else (key_k, key_v)
        return context.store_keys(self.index, *rotated[self.index])

    def project_keyframes(self, frames: Tensor) -> Tensor:
        """[frames, patches, hidden] to their unrotated K and V side by side. Keyframes need no Q and no FFN."""
        if self.keyframe_projector is None:  # Contextual keyframes are K and V already.
            return frames
        return self.unrotated_kv(self.keyframe_projector(self.entering(frames)))


class Selection(nn.Module):
    """Eq. 5: the k frames with the most attention. For another rule, override `rank`.

    Attributes:
        top_k: How many keyframes a turn gets, if its video has as many frames.
        layer: The index of the layer that this instance serves.
    """

    needs_neutral_question: ClassVar[bool] = False
    needs_every_frame: ClassVar[bool] = False  # which rules out a shortlist

    def __init__(self, top_k: int, layer: int) -> None:
        super().__init__()
        self.top_k, self.layer = top_k, layer

    def rank(self, scores: Tensor, frames: Tensor) -> Tensor:
        """Give each frame a priority; the `top_k` highest of each turn become its keyframes.

        Args:
            scores: float32 [turns, most frames]: the prompt's attention on each frame, -inf as padding.
            frames: [turns, 1]: how many frames each turn's video has. Priorities past them are ignored.
        """
        return scores

    def forward(
        self, scores: Tensor, frames: Tensor, context: ForwardContext, project: Project
    ) -> tuple[Tensor, Tensor]:
        """The keyframes' indices, and `project` of those frames."""
        plan = context.selection
        priority = self.rank(scores, plan.frame_ranges[:, 1:]).float()
        if plan.shortlist is not None:  # NaN ranks last.
            priority = priority.nan_to_num(-torch.inf).where(plan.shortlist, torch.nan)
        choose = partial(select_keyframes, priority, layout=context.layout, top_k=self.top_k)
        return context.keyframes.take(self.layer, plan.keyframes, choose, frames, project)


class SoftRouter(nn.Linear):
    """Eq. 6: two logits for each token, temporal first. It starts as the config's `spatial_gate` for all of them."""


class KeyframeProjector(nn.Linear):
    """Maps keyframes into one layer's space. It starts as the identity."""
