"""The memory behind a cache. Videos' rows come first and never change; conversations borrow blocks after them."""

import weakref
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.rows.frames import Frames
from divid.model.rows.projecting import KeptProjections

KeyValues = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Block:
    """Rows lent to one sequence's text. They are free again once nothing refers to the block."""

    rows: range


class RowStore:
    """Every layer's K and V in one numbering of rows, which the kernels read in place.

    Attributes:
        rows: K and V, each [capacity, kv_heads, head_dim], by the name that a layer writes under.
        frames: The videos' frames.
        probe_scores: By layer, what the rules' probe gave each video's frames, if they have one.
        projections: The keyframes that earlier questions have projected.
    """

    def __init__(self, frame_of_row: Tensor, frames: Frames, spare_rows: int = 0) -> None:
        self.video_rows = len(frame_of_row)
        self.frame_of_row = F.pad(frame_of_row, (0, spare_rows), value=-1)
        self.frames = frames
        self.rows: dict[str, KeyValues] = {}
        self.probe_scores: dict[int, Tensor] = {}
        self.projections: KeptProjections | None = None
        self._lent: weakref.WeakSet[Block] = weakref.WeakSet()

    @property
    def capacity(self) -> int:
        return self.frame_of_row.shape[0]

    def lend(self, sizes: list[int]) -> list[Block]:
        """A block of each size, in the first gap that holds it. The store grows if there is none."""
        blocks, taken = [], sorted((block.rows.start, block.rows.stop) for block in self._lent)
        start = self.video_rows
        for size in sizes:
            while taken and taken[0][0] < start + size:
                start = max(start, taken.pop(0)[1])
            blocks.append(Block(range(start, start + size)))
            start += size
        if start > self.capacity:
            self._grow(max(start, 2 * self.capacity - self.video_rows))
        self._lent.update(blocks)
        return blocks

    def rows_for(self, name: str, like: Tensor) -> KeyValues:
        """All rows of one layer. The first call makes them, for rows `like` these."""
        if name not in self.rows:
            self.rows[name] = (
                like.new_empty(self.capacity, *like.shape[1:]),
                like.new_empty(self.capacity, *like.shape[1:]),
            )
        k, v = self.rows[name]
        return k[: self.capacity], v[: self.capacity]  # A growth may have been interrupted.

    def write(self, name: str, slots: Tensor, k: Tensor, v: Tensor) -> KeyValues:
        """Put new rows at `slots`, and return all rows."""
        all_k, all_v = self.rows_for(name, v)
        return all_k.index_copy_(0, slots, k.to(all_k.dtype)), all_v.index_copy_(0, slots, v.to(all_v.dtype))

    def copy(self, sources: list[range], targets: list[Block]) -> None:
        """Copy each run of rows to the start of its block, in every layer."""
        pairs = [
            (row, block.rows[i]) for rows, block in zip(sources, targets, strict=True) for i, row in enumerate(rows)
        ]
        if pairs:
            index = torch.tensor(pairs).T.to(self.frame_of_row.device, non_blocking=True)
            for pair in self.rows.values():
                source, target = index.to(pair[0].device)
                for rows in pair:
                    rows[target] = rows[source]

    def _grow(self, capacity: int) -> None:
        def grown(rows: Tensor) -> Tensor:
            larger = rows.new_empty(capacity, *rows.shape[1:])
            larger[: self.capacity] = rows[: self.capacity]
            return larger

        for name, (k, v) in self.rows.items():  # One layer at a time, so that the video is never held twice.
            self.rows[name] = grown(k), grown(v)
        self.frame_of_row = F.pad(self.frame_of_row, (0, capacity - self.capacity), value=-1)
