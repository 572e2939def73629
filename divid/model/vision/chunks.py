"""Feeding a video's frames to a tower as they arrive, without those that have not changed."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 4  # Pixels a side: enough to average noise out, and small enough that a cursor or a digit fills one.


def frames_a_chunk(device: torch.device, patches: int) -> int:
    """A chunk's activations should stay near a CPU's cache, and fill a GPU."""
    return max(1, 2048 // patches) if device.type == "cpu" else min(max(1, 8192 // patches), 32)


def in_chunks(
    encode: Callable[[Tensor], Tensor], pictures: Iterable[Tensor], count: int, threshold: Tensor | None
) -> Tensor:
    """`encode` of each picture, `count` at a time. One that differs by at most `threshold` repeats the last result.

    Each is compared with the last that was encoded, not with its neighbour, so that a slow change adds up.
    """
    results, waiting, result_of, last = list[Tensor](), list[Tensor](), list[int](), None
    for picture in pictures:
        if threshold is not None and last is not None and not _has_changed(last, picture, threshold):
            result_of.append(result_of[-1])
            continue
        result_of.append(len(results) * count + len(waiting))
        waiting.append(last := picture)
        if len(waiting) == count:
            results.append(encode(torch.stack(waiting)))
            waiting = []
    encoded = torch.cat(results + ([encode(torch.stack(waiting))] if waiting else []))
    return encoded if len(encoded) == len(result_of) else encoded[result_of]


def same_as(pictures: Sequence[Tensor], threshold: Tensor | None) -> list[int]:
    """For each picture, the one whose result `in_chunks` would give it."""
    firsts = [0]
    for index in range(1, len(pictures)):
        changed = threshold is None or _has_changed(pictures[firsts[-1]], pictures[index], threshold)
        firsts.append(index if changed else firsts[-1])
    return firsts


def _has_changed(before: Tensor, now: Tensor, threshold: Tensor) -> bool:
    """The most changed block decides, so that a small new thing counts however still the rest is."""
    before, now = (picture.detach().to(threshold.device).float() for picture in (before, now))
    blocks = F.avg_pool2d((now - before).abs(), _BLOCK, ceil_mode=True)
    return not (blocks <= threshold).all()
