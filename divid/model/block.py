"""The backbone's decoder layer on packed tokens: all of a layer that is not particular to Divid."""

import importlib.util
import warnings
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from divid.model.backbones.language import backbone_module, head_dim
from divid.model.config import DividConfig
from divid.model.context import Angles, ForwardContext, Rotary
from divid.model.fused_modules import add_mlp, forget_joins, is_int8_mode, join, norm, product, products
from divid.model.kv_cache import KeyValues
from divid.model.packing import Plan
from divid.ops.layout import Layout
from divid.ops.operators import dual_attention, frame_scores


class PackedLayer(GradientCheckpointingLayer):
    """The backbone's layer, under its own weight names. Its text attends as in a plain VLM; subclasses differ."""

    may_narrow_kv: ClassVar[bool] = True
    narrows_kv = False  # An int8 LLM attends in bfloat16, since a decode step reads the whole KV cache.

    def __init__(self, config: DividConfig, index: int) -> None:
        super().__init__()
        block: Any = backbone_module(config.text_config, "DecoderLayer", config.text_config, index)
        self.input_layernorm, self.self_attn = block.input_layernorm, block.self_attn
        self.post_attention_layernorm, self.mlp = block.post_attention_layernorm, block.mlp
        self.index, self.is_last = index, index == config.text_config.num_hidden_layers - 1
        self.votes_by_head = config.distilled
        self.hidden_size, self.head_dim = config.text_config.hidden_size, head_dim(config.text_config)

    def forward(
        self, hidden: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext, *others: ForwardContext
    ) -> Any:
        """Run the layer. `frames` is its table of `Keyframes`; `others` are further caches in one decode step."""
        if others:
            return self.update_together(hidden, frames, rotary, (context, *others))
        updated = self.update(hidden, frames, rotary, context)
        # The keyframes' K and V are computed in here too, because under FSDP only this call has the weights.
        return updated if context.kv_wanted is None else (updated, self.unrotated_kv(hidden[context.kv_wanted]))

    def update(self, hidden: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext) -> Tensor:
        """[video tokens + text tokens, hidden] in and out. The last layer drops video tokens that nobody reads."""
        x, _ = norm(self.input_layernorm, hidden)
        unread = context.plan.videos.tokens - self.video_queries(context.plan)
        attended = self.attend(x, *self.project(x, unread), frames, rotary, context)
        return self.feed_forward(hidden[unread:], product(self.self_attn.o_proj, attended.flatten(1)))

    def update_together(
        self, hidden: Tensor, frames: Tensor, rotary: Rotary, contexts: tuple[ForwardContext, ...]
    ) -> Tensor:
        """A decode step of several caches. They share every product, and each attends to its own video in place."""
        x, _ = norm(self.input_layernorm, hidden)
        q, k, v = self.project(x)
        attended = [
            self.attend(x[own], q[own], k[own], v[own], frames, angles, context)
            for own, angles, context in split_step(rotary, contexts)
        ]
        return self.feed_forward(hidden, product(self.self_attn.o_proj, torch.cat(attended).flatten(1)))

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        if not self.narrows_kv:
            return self.store_and_attend(x, q, k, v, frames, rotary, context)
        stored = None if context.plan.kv is None else context.plan.kv.layers.get(str(self.index))
        dtype = stored[0].dtype if stored else torch.bfloat16 if is_int8_mode() else v.dtype
        return self.store_and_attend(x, q.to(dtype), k.to(dtype), v.to(dtype), frames, rotary, context).to(v.dtype)

    def store_and_attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        plan, video = context.plan, self.video_queries(context.plan)
        q, k, v = context.rotate_and_store(str(self.index), q, k, v, rotary.tokens)
        video_q, text_q = q.split([video, q.shape[0] - video])
        attended = self.attend_video(video_q, k, v, plan)
        if plan.layout is None:
            return attended
        if plan.votes_only:
            scores = head_votes if self.votes_by_head else frame_scores
            context.votes[self.index] = scores(text_q, k, plan.frame_of_row, plan.layout)
            text = temporal_attention(text_q, k, v, context)
        else:
            text = self.attend_text(x[plan.videos.tokens :], text_q, k, v, frames, rotary, context)
        return torch.cat([attended, text]) if video else text

    def attend_video(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """The lead and the video come before the text, and never see it."""
        tokens = q.shape[0]
        if tokens and self.narrows_kv and is_int8_mode():
            return dual_attention(q, k, v, k[:0], v[:0], one_branch(q, spatial=False), plan.videos.as_text)
        return causal_attention(q, k[:tokens], v[:tokens], plan.videos.lengths, plan.videos.bounds) if tokens else q

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        return temporal_attention(q, k, v, context)

    def video_queries(self, plan: Plan) -> int:
        return 0 if self.is_last and not plan.videos.are_read else plan.videos.tokens

    def project(self, x: Tensor, unread: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Unrotated Q, K and V. The first `unread` tokens get no Q."""
        attention = self.self_attn
        if unread:
            return self.split_heads(product(attention.q_proj, x[unread:]), "q_norm"), *self.project_kv(x)
        q, k, v = products([attention.q_proj, attention.k_proj, attention.v_proj], x)
        return self.split_heads(q, "q_norm"), self.split_heads(k, "k_norm"), self.split_heads(v)

    def project_kv(self, x: Tensor) -> KeyValues:
        k, v = (product(linear, x) for linear in (self.self_attn.k_proj, self.self_attn.v_proj))
        return self.split_heads(k, "k_norm"), self.split_heads(v)

    def unrotated_kv(self, hidden: Tensor) -> Tensor:
        """[..., hidden], as it would enter this layer, to its K and V side by side."""
        return torch.cat(self.project_kv(norm(self.input_layernorm, hidden)[0]), dim=-2).flatten(-2)

    def entering(self, frames: Tensor) -> Tensor:
        """Frames' embeddings, with all that the backbone has added to them before this layer."""
        if frames.shape[2] == self.hidden_size:
            return frames
        return frames.unflatten(2, (-1, self.hidden_size))[:, :, : self.index + 1].sum(2)

    def split_heads(self, x: Tensor, head_norm: str = "") -> Tensor:
        heads = x.unflatten(-1, (x.shape[-1] // self.head_dim, self.head_dim))
        module = self.self_attn._modules.get(head_norm)
        return heads if module is None else norm(module, heads)[0].to(x.dtype)

    def feed_forward(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        """The layer's second half, on `hidden + update`."""
        x, total = norm(self.post_attention_layernorm, hidden, update)
        return add_mlp(self.mlp, x, total, may_overwrite=update is not None)

    def linears(self) -> list[Any]:
        """The backbone's products, in the order in which a token meets them."""
        attention = [getattr(self.self_attn, f"{name}_proj") for name in "qkvo"]
        return [*attention, *(getattr(self.mlp, f"{name}_proj", None) for name in ("gate", "up", "down"))]

    def join_weights(self) -> None:
        """Lay Q, K and V side by side, and gate and up, so that each set can be one product."""
        join(self.linears()[:3])
        join(self.linears()[4:6])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves each weight by itself. Weights that it left where they were may be an optimizer's to place."""
        before = [(weight.device, weight.dtype) for weight in self.parameters()]
        super()._apply(fn, recurse)
        if before != [(weight.device, weight.dtype) for weight in self.parameters()]:
            forget_joins(self)
            self.join_weights()
        return self


def split_step(rotary: Rotary, contexts: tuple[ForwardContext, ...]) -> list[tuple[slice, Rotary, ForwardContext]]:
    """Each cache's tokens in a shared decode step, with their angles."""
    parts = [slice(*ends) for ends in pairwise(accumulate((len(c.plan.slots) for c in contexts), initial=0))]
    angles = [Angles(*(table[part] for table in rotary.tokens)) for part in parts]
    return [(part, Rotary(own, own), context) for part, own, context in zip(parts, angles, contexts, strict=True)]


def temporal_attention(
    q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, keys: KeyValues | None = None
) -> Tensor:
    """Attention to lead, video and text. `keys` is only there to fill the layout's key ranges."""
    return dual_attention(q, k, v, *(keys or (k[:0], v[:0])), one_branch(q, spatial=False), context.layout)


def head_votes(q: Tensor, k: Tensor, frame_of_row: Tensor, layout: Layout) -> Tensor:
    """[segments, heads + 1, most frames]: each head's attention for a trained vote, and last the plain `frame_scores`.

    The heads attend with RoPE's slowest features alone. Across a video, the others add noise that goes by position.
    """
    pairs = q.shape[2] // 2
    is_slow = torch.arange(2 * pairs, device=q.device) % pairs >= pairs * 5 // 8
    plain = frame_scores(q, k, frame_of_row, layout).clamp(min=0)
    return torch.cat([frame_scores_by_head(q * is_slow, k, frame_of_row, layout), plain[:, None]], 1)


def frame_scores_by_head(q: Tensor, k: Tensor, frame_of_row: Tensor, layout: Layout) -> Tensor:
    """[segments, heads, most frames]: `frame_scores` before its mean over heads."""
    segments, scores = layout.segments, []
    most = max(len(segment.frames) for segment in segments)
    with torch.autocast(q.device.type, enabled=False):
        for s, own in zip(segments, q.split([s.queries for s in segments]), strict=True):
            if not s.voters:
                scores.append(q.new_zeros(q.shape[1], most, dtype=torch.float32))
                continue
            text = slice(s.text.start, s.text.stop - s.queries + s.voters)
            keys = torch.cat([k[s.video.start : s.video.stop], k[s.lead.start : s.lead.stop], k[text]]).float()
            grouped = own[: s.voters].float().unflatten(1, (k.shape[1], -1)) * q.shape[2] ** -0.5
            logits = torch.einsum("qhgd,khd->hgqk", grouped, keys).flatten(0, 1)
            logits[..., -s.voters :] += logits.new_full((s.voters, s.voters), -torch.inf).triu(1)
            weights = logits.softmax(2)[..., : len(s.video)].mean(1)
            owners = frame_of_row[s.video.start : s.video.stop, None] - s.frames.start
            scores.append(weights @ (owners == torch.arange(most, device=q.device)).float())
    return torch.stack(scores)


def one_branch(q: Tensor, *, spatial: bool) -> Tensor:
    """Router logits that give one branch exactly."""
    router_logits = q.new_zeros(q.shape[0], 2)
    router_logits[:, int(not spatial)].fill_(-torch.inf)
    return router_logits


_HALF = (torch.bfloat16, torch.float16)


def _flash_attn_works() -> bool:
    if importlib.util.find_spec("flash_attn") is None or not torch.cuda.is_available():
        return False
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except ImportError as error:  # Usually a build for another release of PyTorch.
        warnings.warn(f"flash-attn does not load ({error}), so video tokens use PyTorch's attention", stacklevel=1)
        return False
    return True


_HAS_FLASH_ATTN = _flash_attn_works()


def causal_attention(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], bounds: Tensor) -> Tensor:
    """The lead's and the video's attention, from a library and with no materialised mask.

    It attends within each run of packed [tokens, heads, head_dim]. `bounds` is 0 and the running sum of `lengths`.
    """
    if _HAS_FLASH_ATTN and q.is_cuda and _has_flash_kernel(v):
        return with_flash_attn(q, k, v, lengths, bounds)
    return with_sdpa(q, k, v, lengths)


def _has_flash_kernel(v: Tensor) -> bool:
    fits = v.dtype in _HALF and v.shape[-1] % 8 == 0 and v.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(v.device) >= (8, 0)


def with_flash_attn(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], bounds: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    longest = max(lengths)
    # Under autocast, a norm on q and k leaves them in float32.
    return flash_attn_varlen_func(q.to(v.dtype), k.to(v.dtype), v, bounds, bounds, longest, longest, causal=True)


def with_sdpa(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    if q.is_cuda and not _has_flash_kernel(v):  # SDPA's other fused kernel has no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if min(lengths) == max(lengths):
        return _attend(q, k, v, len(lengths))
    runs = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([_attend(*run, 1) for run in runs])


def _attend(q: Tensor, k: Tensor, v: Tensor, videos: int) -> Tensor:
    q, k, v = (x.unflatten(0, (videos, -1)).transpose(1, 2) for x in (q, k, v))
    if q.is_cuda and _has_flash_kernel(v):
        # Left to choose on an H100, PyTorch takes cuDNN, which compiles a kernel for each new length of video.
        out = torch.ops.aten._scaled_dot_product_flash_attention(q.to(v.dtype), k.to(v.dtype), v, is_causal=True)[0]
    else:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)
