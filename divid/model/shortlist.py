"""Which frames a question sees in full: those that its attention singles out, then others that stand for the rest.

Attention favours frames by their place, so only what a question adds to a neutral question's attention counts. A
question about the whole video adds little to any one frame, and its shortlist spreads out.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

Floats = NDArray[np.float32]

_STANDS_OUT = 0.4  # Of the attention on an average frame. Questions about a whole video seldom add more to one.
_LIKELY = 0.08  # The probability, by a trained vote, from which a frame is worth a place.
_MOVING = 4.0  # What moving a keyframe costs, for each frame squared, in units of `differences`.
_REACHING = 0.2  # The same for the distance between a singled-out frame and the place that it takes.


class LearnedVote(nn.Module):
    """How much each head's attention says of the frames that decide a question. `divid distill` trains it.

    Its weights are a buffer, because no label's loss reaches them.
    """

    weight: Tensor

    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(layers, heads))

    def chances(self, attention: Tensor, neutral: Tensor) -> Tensor:
        """Each frame's probability of deciding the question. What is left to 1 is that none does."""
        gains = vote_gains(attention, neutral)
        return vote_logits(self.weight.to(gains.device), gains).softmax(0)[:-1]


def vote_gains(attention: Tensor, neutral: Tensor) -> Tensor:
    """What a question's attention gains on the neutral question's. All three are [layers, heads, frames]."""
    return (attention + 1e-5).log() - (neutral + 1e-5).log()


def vote_logits(weight: Tensor, gains: Tensor) -> Tensor:
    """[..., frames + 1], from `vote_gains`. The last class is that no frame stands out."""
    logits = (weight.float()[..., None] * gains).sum((-3, -2))
    return F.pad(logits - logits.mean(-1, keepdim=True), (0, 1), value=math.log(logits.shape[-1]))


def likely_frames(chances: Tensor) -> list[int]:
    """The frames that a trained vote singles out, best first."""
    own = chances.detach().cpu().numpy()
    return [frame for frame in np.argsort(-own, kind="stable").tolist() if own[frame] > max(_LIKELY, 1.5 * own.mean())]


def attended_frames(attention: Floats, neutral: Floats) -> list[int]:
    """The same with no training, from attentions [layers, frames]."""
    excess = (attention - neutral).sum(0) / neutral.sum(0).mean()
    excess -= np.median(excess)
    return [frame for frame in np.argsort(-excess, kind="stable").tolist() if excess[frame] > _STANDS_OUT]


def differences(features: Tensor) -> Floats:
    """[frames, frames]: how unlike each other a video's frames look. The mean is 1."""
    looks = features.detach().flatten(1).float()
    squares = torch.cdist(looks, looks, compute_mode="donot_use_mm_for_euclid_dist").square().cpu().numpy()
    return squares / (squares.mean() or 1)


def covering_shortlist(singled_out: Sequence[int], unlike: Floats, same_as: Sequence[int], count: int) -> list[int]:
    """Up to half the places go to frames that are `singled_out`, and the rest to evenly spaced ones.

    A singled-out frame takes the place of the nearest of those, or of the next if the nearest alone shows its scene.
    Each other one moves a little if it then shows a scene that would go unseen. Otherwise even spacing keeps answers
    closer to the source's than typical frames do.
    """
    frames, fixed = len(unlike), _distinct(singled_out, same_as)[: -(-count // 2)]
    count = min(count, frames)
    even = ((2 * np.arange(count) + 1) * frames // (2 * count)).tolist()
    for frame in sorted(fixed, key=lambda frame: frame not in even):
        lost = [unlike[fixed + even[:at] + even[at + 1 :]].min(0).sum() for at in range(len(even))]
        even.remove(frame if frame in even else even[np.argmin(lost + _REACHING * np.square(np.array(even) - frame))])
    chosen = list(even)
    for place, usual in enumerate(even):
        others = fixed + chosen[:place] + chosen[place + 1 :]
        unseen = np.minimum(unlike, unlike[others].min(0, initial=np.inf)).sum(1)
        unseen[others] = np.inf
        chosen[place] = int((unseen + _MOVING * np.square(np.arange(frames) - usual)).argmin())
    return sorted(fixed + chosen)


def spaced_shortlist(singled_out: Sequence[int], same_as: Sequence[int], count: int) -> list[int]:
    """For keyframes that pass alone: all that are `singled_out`, then others as far as can be from those chosen."""
    frames, looks, chosen = np.arange(len(same_as)), np.asarray(same_as), list[int]()
    while len(chosen) < min(count, len(frames)):
        unseen = ~np.isin(looks, looks[chosen])  # A second frame that looks the same is taken only for want of others.
        free = frames[unseen if unseen.any() else ~np.isin(frames, chosen)]
        # The video's ends count as mirrors, so that the choice falls in the middle of a stretch.
        distances = [2 * free + 1, 2 * (len(frames) - free) - 1, *(abs(free - frame) for frame in chosen)]
        farthest = int(free[np.min(distances, axis=0).argmax()])
        chosen.append(next((frame for frame in singled_out if frame in free), farthest))
    return sorted(chosen)


def with_fillers(shortlist: Sequence[int], unlike: Floats, count: int) -> dict[int, int]:
    """The shortlist and `count` frames in its widest gaps, in time order, each with the keyframe that it shows.

    That is the more alike of the two around it, so that nothing appears out of its order.
    """
    shown = {}
    for frame in spaced_shortlist(shortlist, range(len(unlike)), len(shortlist) + count):
        around = shortlist[max(bisect_left(shortlist, frame) - 1, 0) : bisect_left(shortlist, frame) + 1]
        shown[frame] = frame if frame in shortlist else around[int(unlike[frame, around].argmin())]
    return shown


def _distinct(frames: Sequence[int], same_as: Sequence[int]) -> list[int]:
    first = dict[int, int]()
    for frame in frames:
        first.setdefault(same_as[frame], frame)
    return list(first.values())
