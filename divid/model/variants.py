"""The rules that choose keyframes (Table 6), and adding your own. Most only rank frames for the native top-k."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from divid.model.context import ForwardContext, Project
from divid.model.layer import Selection
from divid.ops.operators import select_keyframes

__all__ = ["Selection", "register_selection"]

Rule = TypeVar("Rule", bound=type[Selection])

SELECTIONS: dict[str, type[Selection]] = {}
"""The rules that `selection` may name."""


def register_selection(name: str) -> Callable[[Rule], Rule]:
    """A class decorator that makes a `Selection` available as `DividConfig(selection=name)`."""

    def register(rule: Rule) -> Rule:
        if not (isinstance(rule, type) and issubclass(rule, Selection)):
            raise TypeError(f"a selection rule must be a subclass of Selection, not {rule!r}")
        if name in SELECTIONS and SELECTIONS[name].__module__ in (__name__, Selection.__module__):
            raise ValueError(f"{name!r} is one of Divid's own selection rules; choose another name")
        SELECTIONS[name] = rule
        return rule

    return register


register_selection("top_k")(Selection)


def _chunks(scores: Tensor, frames: Tensor, top_k: int) -> Tensor:
    """bool [turns, top_k, most frames]: the frames of each of min(top_k, frames) nearly equal stretches."""
    frame, chunk = (torch.arange(count, device=scores.device) for count in (scores.shape[1], top_k))
    chunk_of_frame = torch.where(frame < frames, frame * frames.clamp(max=top_k) // frames.clamp(min=1), -1)
    return chunk_of_frame[:, None] == chunk[:, None]


def _evenly_spaced(scores: Tensor, frames: Tensor, top_k: int) -> Tensor:
    """bool like `scores`: the middle frames of min(top_k, frames) equal stretches."""
    frame, step = (torch.arange(count, device=scores.device) for count in (scores.shape[1], top_k))
    middles = (2 * step + 1) * frames // (2 * frames.clamp(1, top_k))
    return (middles[:, :, None] == frame).any(1)


@register_selection("uniform")
class Uniform(Selection):
    """Evenly spaced frames, whatever the question."""

    def rank(self, scores: Tensor, frames: Tensor) -> Tensor:
        return _evenly_spaced(scores, frames, self.top_k)


@register_selection("segment")
class BestOfChunk(Selection):
    """The most attended frame of each of k stretches."""

    def rank(self, scores: Tensor, frames: Tensor) -> Tensor:
        if not scores.shape[1]:
            return scores
        chunks = _chunks(scores, frames, self.top_k)
        best = scores[:, None].masked_fill(~chunks, -torch.inf).argmax(-1, keepdim=True)
        return (chunks & (best == torch.arange(scores.shape[1], device=scores.device))).any(1)


@register_selection("weighted")
class WeightedChunks(BestOfChunk):
    """Each of k stretches pooled into one keyframe, weighted by attention. Its index is that of its best frame."""

    needs_every_frame = True

    def forward(
        self, scores: Tensor, features: Tensor, context: ForwardContext, project: Project
    ) -> tuple[Tensor, Tensor]:
        first, frames = context.selection.frame_ranges.chunk(2, dim=1)
        chunks = _chunks(scores, frames, self.top_k)
        weights = scores.clamp(min=torch.finfo(scores.dtype).tiny)[:, None] * chunks
        weights = weights / weights.sum(-1, keepdim=True).masked_fill(~chunks.any(-1, keepdim=True), 1)
        indices, _ = select_keyframes(self.rank(scores, frames).float(), features[:, :1], context.layout, self.top_k)
        # One row of weights for each keyframe, over the frames of all videos.
        columns = (first + torch.arange(scores.shape[1], device=scores.device)).clamp(max=len(features) - 1)
        spread = weights.new_zeros(*weights.shape[:2], len(features))
        spread.scatter_add_(2, columns[:, None].expand_as(weights), weights)
        used = torch.nonzero_static(chunks.any(-1).flatten(), size=len(indices))[:, 0]
        return indices, project(torch.tensordot(spread.flatten(0, 1)[used].to(features.dtype), features, dims=1))


@register_selection("importance")
class Importance(Selection):
    """Frames drawn without replacement in proportion to their attention.

    Outside training the draw is fixed for each layer and frame, so that an answer can be repeated.
    """

    def rank(self, scores: Tensor, frames: Tensor) -> Tensor:
        if self.training:
            return scores / torch.empty_like(scores).exponential_()
        uniform = torch.rand(scores.shape[1], generator=torch.Generator().manual_seed(self.layer), device="cpu")
        return scores / -uniform.log().to(scores.device, non_blocking=True)


@register_selection("debiased")
class Debiased(Selection):
    """Attention divided by what a neutral question gives the same frame, which cancels the pull of its position."""

    needs_neutral_question = True

    def forward(
        self, scores: Tensor, features: Tensor, context: ForwardContext, project: Project
    ) -> tuple[Tensor, Tensor]:
        asked = len(scores) - context.selection.neutral_segments
        if context.selection.neutral_segments:
            context.neutral_scores[self.layer] = scores[asked:]
        if scores.shape[1]:
            neutral = context.neutral_scores[self.layer]
            neutral = (neutral[:, -1] if neutral.ndim == 3 else neutral)[
                context.selection.video_of_segment[:asked], : scores.shape[1]
            ]
            ratios = torch.ones_like(scores)
            ratios[:asked] = scores[:asked] / neutral.clamp(min=torch.finfo(scores.dtype).tiny)
            # The neutral question itself favours no frame. It gets evenly spaced ones, not the first k.
            scores = ratios + 1e-3 * _evenly_spaced(scores, context.selection.frame_ranges[:, 1:], self.top_k)
        return super().forward(scores, features, context, project)
