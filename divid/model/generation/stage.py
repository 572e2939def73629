"""Memory that never moves, for a captured step to read. Any cache that fits is copied onto it, once an answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from divid.model.rows.cache import Conversation, DividCache
from divid.model.rows.frames import Frames
from divid.model.rows.plan import Plan
from divid.model.rows.store import RowStore
from divid.ops.layout import Layout, Segment, overwrite


class Bucket(NamedTuple):
    """A stage's sizes. They are powers of two, so that most questions on most videos share one."""

    sequences: int
    video_rows: int  # of all videos together, with their leads
    key_rows: int  # of all sequences together
    lead: int  # These four are the most for one sequence.
    video: int
    text: int
    keys: int

    @classmethod
    def of(cls, store: RowStore, conversations: Sequence[Conversation]) -> Self:
        sequences, keys = _round_up(len(conversations)), _round_up(max(len(c.keys) for c in conversations), 512)
        return cls(
            sequences=sequences,
            video_rows=_round_up(store.video_rows, 1024),
            key_rows=max(sequences * keys, _round_up(max(c.keys.stop for c in conversations))),
            lead=_round_up(max(len(c.prefix.lead) for c in conversations), 64),
            video=_round_up(max(len(c.prefix.video) for c in conversations), 1024),
            text=_round_up(max(len(c.block.rows) for c in conversations), 512),
            keys=keys,
        )

    @property
    def rows(self) -> int:
        return self.video_rows + self.sequences * self.text


class Stage:
    """The rows of K and V, the keyframes and the plan of one bucket. Sequences past the batch's own are blanks."""

    def __init__(self, bucket: Bucket, like: Plan, layers: int) -> None:
        assert like.store is not None
        self._bucket, row = bucket, next(iter(like.store.rows.values()))[0]
        self._rows = row.new_empty(2 * len(like.store.rows), bucket.rows, *row.shape[1:])
        self._keys = row.new_empty(2 * layers, bucket.key_rows, *row.shape[1:])
        self._starts = range(bucket.video_rows, bucket.rows, bucket.text)
        self.tokens = torch.zeros(bucket.sequences, dtype=torch.int64, device=row.device)
        store = RowStore(torch.full((bucket.rows,), -1, dtype=torch.int32, device=row.device), Frames(row.new_empty(0)))
        store.rows = {name: (self._rows[2 * i], self._rows[2 * i + 1]) for i, name in enumerate(like.store.rows)}
        widest: dict[str, Any] = {"lead": range(bucket.lead), "video": range(bucket.video), "keys": range(bucket.keys)}
        segments = [Segment(**widest, text=range(start, start + 1), queries=1) for start in self._starts]
        self.plan = replace(
            like,
            positions=torch.zeros_like(self.tokens),
            slots=torch.zeros_like(self.tokens),
            layout=Layout(segments, row.device, bucket.text - 1),
            store=store,
            frame_of_row=store.frame_of_row,
            selects=False,
            old_keyframes={layer: (self._keys[2 * layer], self._keys[2 * layer + 1]) for layer in range(layers)},
            new_keyframes={},
            probe_scores={},
        )

    def load(self, cache: DividCache, plan: Plan, conversations: Sequence[Conversation]) -> None:
        """Take on the step that `plan` is about to run, after which the cache holds `conversations`."""
        assert cache.store is not None and self.plan.layout is not None
        cache._settle()
        sources = np.zeros(self._bucket.rows, np.int64)
        sources[: cache.store.video_rows] = np.arange(cache.store.video_rows)
        segments = [Segment(text=range(start, start + 1), queries=1) for start in self._starts]
        for index, (c, start) in enumerate(zip(conversations, self._starts, strict=False)):
            text = range(start, start + c.text_rows)
            sources[text.start : text.stop] = c.text
            segments[index] = Segment(lead=c.prefix.lead, video=c.prefix.video, text=text, keys=c.keys, queries=1)
        there = torch.from_numpy(sources).to(self.tokens.device, non_blocking=True)
        for target, rows in zip(self._rows, (rows for pair in cache.store.rows.values() for rows in pair), strict=True):
            torch.index_select(rows, 0, there, out=target)
        if used := max(c.keys.stop for c in conversations):
            keys = [rows[:used] for layer in sorted(cache.keyframes) for rows in cache.keyframes[layer]]
            torch._foreach_copy_(self._keys[:, :used].unbind(), keys)
        overwrite(self.plan.layout, segments)
        self.plan.slots.copy_(torch.tensor([segment.text[-1] for segment in segments]), non_blocking=True)
        self.plan.positions[: len(conversations)] = plan.positions

    def advance(self) -> None:
        """Move on by one token."""
        assert self.plan.layout is not None
        self.plan.layout.advance()
        torch._foreach_add_([self.plan.positions, self.plan.slots], 1)

    def new_rows(self, sequences: int) -> Tensor:
        """A copy of the K and V that the step has written, for the cache."""
        return self._rows.index_select(1, self.plan.slots[:sequences])


def _round_up(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length()) if count else 0
