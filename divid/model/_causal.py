"""Ordinary causal attention for lead and video rows, from a library and never with a materialised mask."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_FLASH_ATTN = importlib.util.find_spec("flash_attn") is not None
_HALF = (torch.bfloat16, torch.float16)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], bounds: Tensor) -> Tensor:
    """Attend within each run of packed [rows, heads, head_dim]. `bounds` is 0 and the running sum of `lengths`."""
    if _HAS_FLASH_ATTN and q.is_cuda and v.dtype in _HALF:
        return with_flash_attn(q, k, v, lengths, bounds)
    return with_sdpa(q, k, v, lengths)


def with_flash_attn(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], bounds: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    longest = max(lengths)
    # Under autocast, a norm on q and k leaves them in float32.
    return flash_attn_varlen_func(q.to(v.dtype), k.to(v.dtype), v, bounds, bounds, longest, longest, causal=True)


def with_sdpa(q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...]) -> Tensor:
    if q.is_cuda and v.dtype not in _HALF:  # The one fused kernel for float32 has no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if min(lengths) == max(lengths):
        return _attend(q, k, v, len(lengths))
    runs = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([_attend(*run, 1) for run in runs])


def _attend(q: Tensor, k: Tensor, v: Tensor, videos: int) -> Tensor:
    q, k, v = (x.unflatten(0, (videos, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)
