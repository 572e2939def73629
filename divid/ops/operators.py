"""The public operators: each checks its arguments, chooses a back end and calls it."""

import operator
import sys

import torch
from torch import Tensor

from divid.ops import library, reference
from divid.ops.backends import runs_natively
from divid.ops.checks import check_float, check_heads, check_rows, check_shape, check_tensors, checked_scale
from divid.ops.dispatch import in_transform, needs_gradient
from divid.ops.layout import Layout, check_count


def frame_scores(
    q: Tensor,
    k: Tensor,
    frame_of_row: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """The attention that each segment's voters pay to each of its frames (Eq. 4). It has no gradient.

    Args:
        q: [queries, heads, head_dim], all segments' queries in order.
        k: [rows, kv_heads, head_dim].
        frame_of_row: int32 [rows]: the frame that each row of `k` shows, or -1. A frame's rows are adjacent.
        layout: Which rows each segment sees.
        scale: What multiplies the logits; by default `head_dim ** -0.5`.
        backend: "cuda", "cpu" or "torch"; by default `DIVID_BACKEND`, or else the fastest that fits.

    Returns:
        float32 [segments, most frames]: the mean over heads and voters, and -inf past a segment's frames.
    """
    name = "frame_scores"
    check_tensors(name, layout, q=q, k=k, frame_of_row=frame_of_row)
    q, k = _autocast(q.detach(), k.detach())
    check_heads(name, layout, q, k)
    if frame_of_row.dtype != torch.int32:
        raise TypeError(f"{name}: frame_of_row is {frame_of_row.dtype}; it must be torch.int32")
    check_shape(name, "frame_of_row", frame_of_row, (k.shape[0],), "one value for each row of k")
    head_dim = operator.index(q.shape[2])
    scale = checked_scale(name, scale, head_dim)
    if runs_natively(name, backend, q.device, q.dtype, head_dim):
        return library.frame_scores(q, k, frame_of_row, layout._table, layout._bounds, scale)
    return reference.frame_scores(q, k, frame_of_row, layout, scale)


def select_keyframes(
    scores: Tensor, features: Tensor, layout: Layout, top_k: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's `top_k` best frames, in time order (Eq. 5). Gradients flow to `features`.

    A segment with fewer frames gives them all. Ties go to the earlier frame, and NaN ranks last.

    Args:
        scores: [segments, most frames], as `frame_scores` gives them.
        features: [frames, patches, hidden].
        layout: Which frames each segment has.
        top_k: How many frames a segment keeps.
        backend: "cuda", "cpu" or "torch"; by default `DIVID_BACKEND`, or else the fastest that fits.

    Returns:
        The int64 `indices` of all segments' keyframes, segment after segment, and `features[indices]`.
    """
    name = "select_keyframes"
    check_tensors(name, layout, scores=scores, features=features)
    check_float(name, "scores", scores)
    check_shape(name, "scores", scores, (layout._bounds[0], layout._bounds[-1]), "segments, most frames")
    check_float(name, "features", features)
    if features.ndim != 3:
        raise ValueError(f"{name}: features has shape {list(features.shape)}; it must be [frames, patches, hidden]")
    check_rows(name, "features", features, layout._needed_frames)
    check_count(f"{name}: top_k", top_k, 0, sys.maxsize)
    scores, top_k = scores.detach(), min(top_k, layout._bounds[-1])
    # The kernels rank in float32, which would turn close float64 scores into ties.
    dtype = scores.dtype if scores.dtype == torch.float64 else features.dtype
    if runs_natively(name, backend, features.device, dtype, None):
        selected = sum([min(top_k, frames) for frames in layout._frame_counts])
        keyframes, indices = library.select_keyframes(scores, features, layout._table, layout._bounds, top_k, selected)
        return indices, keyframes
    return reference.select_keyframes(scores, features, layout, top_k)


def dual_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_k: Tensor,
    key_v: Tensor,
    router_logits: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Temporal and spatial attention, mixed by the router (Eq. 6 and 7). Gradients flow to all six tensors.

    The temporal branch sees a segment's lead, video and text, and the spatial branch its lead, keys and text.

    Args:
        q: [queries, heads, head_dim], all segments' queries in order.
        k: [rows, kv_heads, head_dim]. Rows in no range may hold anything.
        v: Like `k`.
        key_k: [key rows, kv_heads, head_dim], the keyframes' keys.
        key_v: Like `key_k`.
        router_logits: [queries, 2], temporal first. A logit of -inf gives the other branch exactly.
        layout: Which rows each segment sees.
        scale: What multiplies the logits; by default `head_dim ** -0.5`.
        backend: "cuda", "cpu" or "torch"; by default `DIVID_BACKEND`, or else the fastest that fits.

    Returns:
        A tensor like `q`.
    """
    name = "dual_attention"
    check_tensors(name, layout, q=q, k=k, v=v, key_k=key_k, key_v=key_v, router_logits=router_logits)
    q, k, v, key_k, key_v = _autocast(q, k, v, key_k, key_v)
    check_heads(name, layout, q, k, v=v, key_k=key_k, key_v=key_v)
    check_rows(name, "key_k", key_k, layout._needed_keys)
    check_shape(name, "v", v, k.shape, "like k")
    check_shape(name, "key_v", key_v, key_k.shape, "like key_k")
    check_float(name, "router_logits", router_logits)
    check_shape(name, "router_logits", router_logits, (q.shape[0], 2), "queries, branches")
    head_dim = operator.index(q.shape[2])
    scale = checked_scale(name, scale, head_dim)
    tensors = (q, k, v, key_k, key_v, router_logits)
    if runs_natively(name, backend, q.device, q.dtype, head_dim):
        for_backward = needs_gradient(*tensors) or in_transform()  # Under vmap, a tensor hides that it needs one.
        return library.dual_attention(*tensors, layout._table, layout._bounds, scale, for_backward)[0]
    return reference.dual_attention(*tensors, layout, scale)


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Autocast treats the operators as it treats SDPA: everything but float64 takes its dtype."""
    device_type = "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
