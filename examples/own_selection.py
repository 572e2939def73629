"""A selection rule of your own: rank a frame by its own attention and its neighbours'."""

import torch.nn.functional as F

from divid.model.variants import Selection, register_selection


@register_selection("smoothed")
class Smoothed(Selection):
    def rank(self, scores, frames):
        padded = F.pad(scores.clamp(min=0), (1, 1))  # A shorter video's row ends in -inf.
        return padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
