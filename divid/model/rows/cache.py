"""The KV cache: a batch of conversations over one store of video rows."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import Cache

from divid.model.rows.positions import Placement
from divid.model.rows.store import Block, KeyValues, RowStore


@dataclass(frozen=True, kw_only=True)
class Prefix:
    """Where one video's lead and rows lie in the store. A sequence with no video has the empty prefix."""

    lead: range = range(0)
    video: range = range(0)
    frames: range = range(0)
    index: int = 0  # among the store's prefixes
    placement: Placement | None = None  # where positions have three axes

    @property
    def length(self) -> int:
        return len(self.lead) + len(self.video)

    @property
    def text_start(self) -> int:
        """The position of the text's first row."""
        return self.length if self.placement is None else self.placement.text_start


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What one sequence of the batch has seen so far."""

    prefix: Prefix
    block: Block = Block(range(0))  # noqa: RUF009 (immutable)
    text_rows: int = 0
    keys: range = range(0)  # the last turn's rows of the cache's keyframes
    notes: dict[Any, Any] = field(default_factory=dict, compare=False)  # what the layers left for the last turn
    voting: bool = False  # whether the last row was a voter

    @property
    def text(self) -> range:
        return self.block.rows[: self.text_rows]

    @property
    def length(self) -> int:
        return self.prefix.length + self.text_rows


class DividCache(Cache):
    """What `forward` and `generate` keep between calls. Copies and beams share the videos' rows.

    Args:
        spare_rows: Text rows to make room for from the start. Past them the store grows, which moves its rows.
    """

    is_compileable = False  # Keeps `generate` from building masks and compiling by itself.
    is_croppable = False

    def __init__(self, spare_rows: int = 0) -> None:
        super().__init__(layers=[])
        self.spare_rows = spare_rows
        self.reset()

    def reset(self) -> None:
        """Forget everything."""
        self.store: RowStore | None = None
        self.conversations: list[Conversation] = []
        self.keyframes: dict[int, KeyValues] = {}  # by layer, rotated
        self.columns = 0  # tokens seen, padding included
        self.decoding: Any = None  # the plan that single-token steps reuse
        self.unwritten: list[Tensor] = []  # each replayed step's [store's tensors, sequences, kv_heads, head_dim]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many columns of `input_ids` the cache has seen."""
        return self.columns

    def fork(self, indices: Iterable[int] | None = None) -> Self:
        """A cache of these conversations, or of all, that goes on by itself. Only text rows are copied."""
        self._settle()
        forked = copy.copy(self)
        forked._keep(range(len(self.conversations)) if indices is None else indices)
        return forked

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._keep(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._keep(torch.arange(len(self.conversations))[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep(index for index in range(len(self.conversations)) for _ in range(repeats))

    def crop(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError("a Divid cache cannot be cropped, so assisted decoding does not work; fork it to go back")

    def _settle(self) -> None:
        """Write the rows that replayed steps made into the store. An answer that is not continued never needs to."""
        if self.store is not None and (steps := len(self.unwritten)):
            slots = torch.tensor([list(c.text[-steps:]) for c in self.conversations]).flatten()
            slots, rows = slots.to(self.unwritten[0].device, non_blocking=True), torch.stack(self.unwritten, dim=2)
            for name, (k, v) in zip(self.store.rows, rows.flatten(1, 2).unflatten(0, (-1, 2)), strict=True):
                self.store.write(name, slots, k, v)
        self.unwritten = []

    def _keep(self, indices: Iterable[int]) -> None:
        if self.store is None:
            return
        self._settle()
        kept = [self.conversations[index] for index in indices]
        blocks = self.store.lend([len(conversation.block.rows) for conversation in kept])
        self.store.copy([conversation.text for conversation in kept], blocks)
        self.conversations = [replace(c, block=block) for c, block in zip(kept, blocks, strict=True)]
        self.decoding = None
