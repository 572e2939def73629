"""The decoder layer: Section 3.2 of the paper, Eq. 4 to 7."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from divid.model.config import DividConfig
from divid.model.rows.block import PackedLayer
from divid.model.rows.plan import Plan
from divid.model.rows.positions import Rotary
from divid.model.rows.store import KeyValues
from divid.ops.operators import dual_attention, frame_scores, select_keyframes

Project = Callable[[Tensor], Tensor]


class DividLayer(PackedLayer):
    """The text attends to every frame in low resolution and to k keyframes in high, and a router mixes the two."""

    def __init__(self, config: DividConfig, index: int, selection: "Selection", router: nn.Module) -> None:
        super().__init__(config, index)
        hidden = config.text_config.hidden_size
        self.keyframe_projector = None if config.contextual_keyframes else KeyframeProjector(hidden, hidden)
        self.selection, self.router = selection, router

    def keyframes(self, q: Tensor, k: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> KeyValues:
        """K and V of each turn's keyframes: chosen when the turn starts, and cached for its answer."""
        assert plan.layout is not None
        if not plan.selects:
            return plan.old_keyframes[self.index]
        scores = frame_scores(q, k, plan.frame_of_row, plan.layout)  # Eq. 4
        indices, keyframes = self.selection(scores, features, plan, self.project_keyframes)  # Eq. 5
        plan.record_choice(self.index, scores, indices)
        rows, angles = plan.key_rows(keyframes, indices, rotary)
        key_k, key_v = rows.reshape(len(rows), 2, *k.shape[1:]).unbind(1)
        return plan.remember_keyframes(self.index, angles.rotate(key_k), key_v)

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        assert plan.layout is not None
        key_k, key_v = self.keyframes(q, k, features, plan, rotary)
        router_logits = self.router(x)  # Eq. 6
        plan.record_gates(self.index, router_logits)
        return dual_attention(q, k, v, key_k, key_v, router_logits, plan.layout)  # Eq. 7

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

    def __init__(self, top_k: int, layer: int) -> None:
        super().__init__()
        self.top_k, self.layer = top_k, layer

    @staticmethod
    def _probe(config: DividConfig) -> list[int]:
        """The tokens of a question whose scores the rule needs beside the prompt's, if any."""
        return []

    def rank(self, scores: Tensor, frames: Tensor) -> Tensor:
        """Give each frame a priority; the `top_k` highest of each turn become its keyframes.

        Args:
            scores: float32 [turns, most frames]: the prompt's attention on each frame, -inf as padding.
            frames: [turns, 1]: how many frames each turn's video has. Priorities past them are ignored.
        """
        return scores

    def forward(self, scores: Tensor, features: Tensor, plan: Plan, project: Project) -> tuple[Tensor, Tensor]:
        """The keyframes' indices, and `project` of their features."""
        assert plan.layout is not None
        priority = plan.shortlisted(self.rank(scores, plan.frame_ranges[:, 1:]).float())
        choose = partial(select_keyframes, priority, layout=plan.layout, top_k=self.top_k)
        return plan.projecting.take(self.layer, choose, features, project)


class SoftRouter(nn.Linear):
    """Eq. 6: two logits for each token, temporal first. It starts as the config's `spatial_gate` for all of them."""


class KeyframeProjector(nn.Linear):
    """Maps keyframes into one layer's space. It starts as the identity."""
