"""Batches that were stacked from sequences processed one by one, as transformers' pipelines make them."""

import torch
from torch import Tensor


def restacked(video_layout: Tensor, frames: int) -> Tensor:
    """The layout, with each sequence's frames after the last one's if all count from 0 and none are shared."""
    if video_layout.ndim != 2 or video_layout.shape[0] < 2 or video_layout.shape[1] != 4:
        return video_layout
    first, stop = video_layout[:, 2], video_layout[:, 3]
    if first.any() or int(stop.sum()) != frames:
        return video_layout
    shift = (stop.cumsum(0) - stop) * (stop > 0)
    return torch.cat([video_layout[:, :2], video_layout[:, 2:] + shift[:, None]], dim=1)
