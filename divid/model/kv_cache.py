"""The KV cache. An encoded video owns a `KVCache`, and lends blocks of it to the sequences of any `DividCache`."""

import copy
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from divid.model.batch import Text
from divid.model.frames import Frames
from divid.model.geometry import SQUARE, Framing, Indices

KeyValues = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Block:
    """Slots that are lent to one sequence's text. They are free again once nothing refers to the block."""

    slots: range


class KVCache:
    """Every layer's K and V, which the kernels read in place. The videos' slots come first, and never change.

    Attributes:
        layers: K and V, each [capacity, kv_heads, head_dim], by the name that a layer writes under.
        frame_of_row: The frame that each slot belongs to, or -1.
        frames: The videos' frames.
        neutral_scores: By layer, the neutral question's attention on each video's frames, if it was asked.
        lock: Held while slots are lent, which may move K and V. A thread that decodes beside a prefill holds it too.
    """

    def __init__(self, frame_of_row: Tensor, frames: Frames, spare_slots: int = 0) -> None:
        self.video_tokens = len(frame_of_row)
        self.frame_of_row = F.pad(frame_of_row, (0, spare_slots), value=-1)
        self.frames = frames
        self.layers: dict[str, KeyValues] = {}
        self.neutral_scores: dict[int, Tensor] = {}
        self.lock = threading.RLock()
        self._lent: weakref.WeakSet[Block] = weakref.WeakSet()

    @property
    def capacity(self) -> int:
        return self.frame_of_row.shape[0]

    def lend(self, sizes: list[int]) -> list[Block]:
        """A block of each size, in the first gap that holds it. The cache grows if there is none."""
        with self.lock:
            blocks, taken = [], sorted((block.slots.start, block.slots.stop) for block in self._lent)
            start = self.video_tokens
            for size in sizes:
                while taken and taken[0][0] < start + size:
                    start = max(start, taken.pop(0)[1])
                blocks.append(Block(range(start, start + size)))
                start += size
            if start > self.capacity:
                self._grow(max(start, 2 * self.capacity - self.video_tokens))
            self._lent.update(blocks)
        return blocks

    def layer(self, name: str, like: Tensor) -> KeyValues:
        """All of one layer's K and V. The first call allocates them, for tokens `like` these."""
        if name not in self.layers:
            k, v = (like.new_empty(self.capacity, *like.shape[1:]) for _ in "kv")
            self.layers[name] = k, v
        k, v = self.layers[name]
        return k[: self.capacity], v[: self.capacity]  # A growth may have been interrupted.

    def write(self, name: str, slots: Tensor, k: Tensor, v: Tensor) -> KeyValues:
        """Put new tokens at `slots`, and return all of the layer's K and V."""
        all_k, all_v = self.layer(name, v)
        return all_k.index_copy_(0, slots, k.to(all_k.dtype)), all_v.index_copy_(0, slots, v.to(all_v.dtype))

    def copy(self, sources: list[range], targets: list[Block]) -> None:
        """Copy each run of slots to the start of its block, in every layer."""
        runs = zip(sources, targets, strict=True)
        if pairs := [pair for slots, block in runs for pair in zip(slots, block.slots, strict=False)]:
            index = torch.tensor(pairs).T.to(self.frame_of_row.device, non_blocking=True)
            for k, v in self.layers.values():
                source, target = index.to(k.device)
                k[target], v[target] = k[source], v[source]

    def _grow(self, capacity: int) -> None:
        def grown(tensor: Tensor) -> Tensor:
            larger = tensor.new_empty(capacity, *tensor.shape[1:])
            larger[: self.capacity] = tensor[: self.capacity]
            return larger

        for name, (k, v) in self.layers.items():  # One layer at a time, so that the video is never held twice.
            self.layers[name] = grown(k), grown(v)
        self.frame_of_row = F.pad(self.frame_of_row, (0, capacity - self.capacity), value=-1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Prefix:
    """Where one video and its lead lie in the KV cache. A sequence with no video has the empty prefix."""

    lead: range = range(0)
    video: range = range(0)
    frames: range = range(0)
    index: int = 0  # among the cache's videos
    framing: Framing = SQUARE
    text_start: int = 0  # the position of the first token after it
    keyframe_positions: Indices | None = None  # as in `Placement`

    @property
    def length(self) -> int:
        return len(self.lead) + len(self.video)


@dataclass(frozen=True, kw_only=True)
class CachedSequence:
    """What the cache holds of one sequence."""

    prefix: Prefix
    block: Block = Block(range(0))
    text_tokens: int = 0
    keys: range = range(0)  # the last turn's part of `DividCache.keyframes`
    notes: dict[Any, Any] = field(default_factory=dict, compare=False)  # what the layers keep for the last turn
    voting: bool = False  # whether the last token was a voter

    @property
    def text(self) -> range:
        return self.block.slots[: self.text_tokens]

    @property
    def length(self) -> int:
        return self.prefix.length + self.text_tokens


class DividCache(Cache):
    """A batch of sequences on one `KVCache`: what `forward` and `generate` keep between calls.

    Copies and beams share the videos' K and V.

    Args:
        spare_rows: How many text tokens to make room for from the start. Past them the `KVCache` grows, and moves.
    """

    is_compileable = False  # Keeps `generate` from building masks and compiling by itself.
    is_croppable = False

    def __init__(self, spare_rows: int = 0) -> None:
        super().__init__(layers=[])
        self.spare_slots = spare_rows
        self.reset()

    @classmethod
    def on(cls, kv: KVCache, prefixes: Iterable[Prefix]) -> Self:
        """One new sequence for each of these videos of `kv`."""
        cache = cls()
        cache.kv, cache.sequences = kv, [CachedSequence(prefix=prefix) for prefix in prefixes]
        cache.texts = [Text()] * len(cache.sequences)
        cache.columns = max(sequence.length for sequence in cache.sequences)
        return cache

    def reset(self) -> None:
        """Forget everything."""
        self.kv: KVCache | None = None
        self.sequences: list[CachedSequence] = []
        self.keyframes: dict[int, KeyValues] = {}  # by layer, rotated
        self.texts: list[Text] = []  # of each sequence, but for the tokens in `decoded`
        self.decoded: tuple[Tensor, ...] = ()  # each step's tokens, which the host reads only if a later turn votes
        self.columns = 0  # tokens seen, padding included
        self.decode_plan: Any = None  # the `DecodePlan` that single-token steps reuse
        self.unwritten: list[Tensor] = []  # each replayed step's [2 * layers, sequences, kv_heads, head_dim]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many columns of `input_ids` the cache has seen."""
        return self.columns

    def text_of(self, index: int) -> Text:
        """All that has followed one sequence's video."""
        if self.decoded:
            steps, self.decoded = torch.stack(self.decoded, 1).cpu().numpy(), ()
            self.texts = [
                text + Text(new, np.zeros(len(new), bool)) for text, new in zip(self.texts, steps, strict=True)
            ]
        return self.texts[index]

    def fork(self, indices: Iterable[int] | None = None) -> Self:
        """A cache of these sequences, or of all, that goes on by itself. Only their text is copied."""
        self.flush()
        forked = copy.copy(self)
        forked._keep(range(len(self.sequences)) if indices is None else indices)
        return forked

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.fork()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._keep(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._keep(torch.arange(len(self.sequences))[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep(index for index in range(len(self.sequences)) for _ in range(repeats))

    def crop(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ValueError("a Divid cache cannot be cropped, so assisted decoding does not work; fork it to go back")

    def flush(self) -> None:
        """Write the K and V of replayed steps into the `KVCache`. An answer that is not continued never needs to."""
        if self.kv is not None and (steps := len(self.unwritten)):
            slots = torch.tensor([list(sequence.text[-steps:]) for sequence in self.sequences]).flatten()
            slots, new = slots.to(self.unwritten[0].device, non_blocking=True), torch.stack(self.unwritten, dim=2)
            for name, (k, v) in zip(self.kv.layers, new.flatten(1, 2).unflatten(0, (-1, 2)), strict=True):
                self.kv.write(name, slots, k, v)
        self.unwritten = []

    def _keep(self, indices: Iterable[int]) -> None:
        if self.kv is None:
            return
        self.flush()
        indices = list(indices)
        self.texts, kept = [self.text_of(index) for index in indices], [self.sequences[index] for index in indices]
        blocks = self.kv.lend([len(sequence.block.slots) for sequence in kept])
        self.kv.copy([sequence.text for sequence in kept], blocks)
        self.sequences = [replace(sequence, block=block) for sequence, block in zip(kept, blocks, strict=True)]
        self.decode_plan = None
