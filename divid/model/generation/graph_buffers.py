"""Memory that never moves, for a captured step to read. Any caches that fit are copied into it, once an answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from divid.model.context import ForwardContext
from divid.model.frames import Frames
from divid.model.generation.decode import DecodePlan
from divid.model.kv_cache import DividCache, KVCache
from divid.ops.layout import Layout, Segment, overwrite


class Bucket(NamedTuple):
    """The buffers' sizes. They are powers of two, so that most questions on most videos share one bucket."""

    sequences: int
    video_tokens: int  # of all videos together, with their leads
    key_tokens: int  # of all sequences together
    lead: int  # These four are the most for one sequence.
    video: int
    text: int
    keys: int

    @classmethod
    def of(cls, plans: Sequence[DecodePlan]) -> Self:
        all_ = [sequence for plan in plans for sequence in plan.sequences]
        sequences, keys = _round_up(len(all_)), _round_up(max(len(s.keys) for s in all_), 512)
        return cls(
            sequences=sequences,
            video_tokens=_round_up(sum(_kv(plan).video_tokens for plan in plans), 1024),
            key_tokens=max(sequences * keys, _round_up(sum(map(_keys_used, plans)))),
            lead=_round_up(max(len(s.prefix.lead) for s in all_), 64),
            video=_round_up(max(len(s.prefix.video) for s in all_), 1024),
            text=_round_up(max(len(s.block.slots) for s in all_), 512),
            keys=keys,
        )

    @property
    def slots(self) -> int:
        return self.video_tokens + self.sequences * self.text


class GraphBuffers:
    """The K and V, the keyframes and the plan of one bucket. Sequences past the step's own are blanks."""

    def __init__(self, bucket: Bucket, like: DecodePlan, layers: int) -> None:
        names = _kv(like).layers
        self._bucket, sample = bucket, next(iter(names.values()))[0]
        self._kv = sample.new_empty(2 * len(names), bucket.slots, *sample.shape[1:])
        self._keys = sample.new_empty(2 * layers, bucket.key_tokens, *sample.shape[1:])
        self._starts = range(bucket.video_tokens, bucket.slots, bucket.text)
        self.tokens = torch.zeros(bucket.sequences, dtype=torch.int64, device=sample.device)
        no_frame = torch.full((bucket.slots,), -1, dtype=torch.int32, device=sample.device)
        kv = KVCache(no_frame, Frames(sample.new_empty(0)))
        kv.layers = {name: (self._kv[2 * i], self._kv[2 * i + 1]) for i, name in enumerate(names)}
        widest: dict[str, Any] = {"lead": range(bucket.lead), "video": range(bucket.video), "keys": range(bucket.keys)}
        segments = [Segment(**widest, text=range(start, start + 1), queries=1) for start in self._starts]
        plan = replace(
            like.context.plan,
            positions=torch.zeros_like(self.tokens),
            slots=torch.zeros_like(self.tokens),
            layout=Layout(segments, sample.device, bucket.text - 1),
            kv=kv,
            frame_of_row=kv.frame_of_row,
            selection=None,
            sequences=(),
        )
        keys = {layer: (self._keys[2 * layer], self._keys[2 * layer + 1]) for layer in range(layers)}
        self.context = ForwardContext(plan=plan, keyframes=like.context.keyframes, cached_keys=keys)

    def load(self, caches: Sequence[DividCache], plans: Sequence[DecodePlan]) -> None:
        """Take on the step that `plans` are about to run."""
        segments = [Segment(text=range(start, start + 1), queries=1) for start in self._starts]
        first = video_start = key_start = 0  # of the cache at hand
        for cache, plan in zip(caches, plans, strict=True):
            cache.flush()
            kv, count, used = _kv(plan), len(plan.sequences), _keys_used(plan)
            sources = np.zeros((count, self._bucket.text), np.int64)
            for index, sequence in enumerate(plan.sequences):
                sources[index, : sequence.text_tokens] = sequence.text
                segments[first + index] = Segment(
                    lead=_shifted(sequence.prefix.lead, video_start),
                    video=_shifted(sequence.prefix.video, video_start),
                    text=_shifted(range(sequence.text_tokens), self._starts[first + index]),
                    keys=_shifted(sequence.keys, key_start),
                    queries=1,
                )
            tensors = [tensor for pair in kv.layers.values() for tensor in pair]
            videos = self._kv[:, video_start : video_start + kv.video_tokens]
            torch._foreach_copy_(videos.unbind(), [tensor[: kv.video_tokens] for tensor in tensors])
            there = torch.from_numpy(sources.ravel()).to(self.tokens.device, non_blocking=True)
            for target, tensor in zip(self._kv[:, self._starts[first] :][:, : len(there)], tensors, strict=True):
                torch.index_select(tensor, 0, there, out=target)
            if used:
                keys = [tensor[:used] for layer in sorted(cache.keyframes) for tensor in cache.keyframes[layer]]
                torch._foreach_copy_(self._keys[:, key_start : key_start + used].unbind(), keys)
            self.context.plan.positions[first : first + count] = plan.context.plan.positions
            first, video_start, key_start = first + count, video_start + kv.video_tokens, key_start + used
        overwrite(self.context.layout, segments)
        self.context.plan.slots.copy_(torch.tensor([segment.text[-1] for segment in segments]), non_blocking=True)

    def advance(self) -> None:
        """Move on by one token."""
        self.context.layout.advance()
        torch._foreach_add_([self.context.plan.positions, self.context.plan.slots], 1)

    def written(self, sequences: int) -> Tensor:
        """A copy of the K and V that the step has written, for the caches."""
        return self._kv.index_select(1, self.context.plan.slots[:sequences])


def _kv(plan: DecodePlan) -> KVCache:
    assert plan.context.plan.kv is not None
    return plan.context.plan.kv


def _keys_used(plan: DecodePlan) -> int:
    return max(sequence.keys.stop for sequence in plan.sequences)


def _shifted(tokens: range, by: int) -> range:
    return range(tokens.start + by, tokens.stop + by)


def _round_up(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length()) if count else 0
