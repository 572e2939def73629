"""The attention of the lead and the video: ordinary and causal, from a library, and with no materialised mask."""

import importlib.util
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """Attend within each run of packed [tokens, heads, head_dim]. `bounds` is 0 and the running sum of `lengths`."""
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
