"""The two losses. Spans are [..., 2], as shares of the video; a paragraph's true ones are [..., spans, 2]."""

import torch
from torch import Tensor

from divid.lgmr.blocks import hide


def localization_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """L1 plus one minus the generalised IoU, against the true span that suits the prediction best."""
    start, end = predicted[..., None, :].unbind(-1)
    true_start, true_end = true.unbind(-1)
    shared = (torch.minimum(end, true_end) - torch.maximum(start, true_start)).clamp(min=0)
    union = (end - start) + (true_end - true_start) - shared
    hull = torch.maximum(end, true_end) - torch.minimum(start, true_start)
    giou = shared / union - (hull - union) / hull
    return ((start - true_start).abs() + (end - true_end).abs() + 1 - giou).amin(-1)


def attention_loss(log_weights: Tensor, true: Tensor, steps: Tensor) -> Tensor:
    """Minus the log of the attention mass inside the true spans.

    `log_weights` is [batch, paragraphs, padded steps], and `steps` counts each video's. A step on a span's edge counts
    by the part of it that is inside, and a step that holds a whole span counts in full.
    """
    start, end = (true * steps[:, None, None, None])[..., None, :].unbind(-1)
    left = torch.arange(log_weights.shape[-1], device=true.device)
    inside = ((torch.minimum(end, left + 1) - torch.maximum(start, left)) / (end - start).clamp(1e-9, 1)).amax(-2)
    return -hide(log_weights + inside.clamp(min=1e-9).log(), inside > 0).logsumexp(-1)
