"""A batch's frames as the language model gets them, and the cache of what has been computed for single frames."""

from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from divid.model.batch import Sequence
from divid.model.shortlist import Floats, differences
from divid.model.tower import Tower
from divid.progress import progress


class FrameStore(Protocol):
    """Where what was computed for a frame outlasts the process."""

    def get(self, frame: int) -> list[Tensor] | None: ...

    def put(self, frame: int, values: list[Tensor]) -> None: ...


class FrameCache:
    """Tensors [frames, ...] that are filled a frame at a time, on demand. Their other frames hold anything.

    Attributes:
        tables: Empty until the first frame is there.
        done: The frames that are there.
        store: If set, it is asked before a frame is computed, and told after.
    """

    def __init__(self, frames: int) -> None:
        self.tables: list[Tensor] = []
        self.done: set[int] = set()
        self.store: FrameStore | None = None
        self._frames = frames

    def missing(self, frames: Iterable[int]) -> list[int]:
        """Those of `frames` that are neither here nor in the store."""
        for frame in sorted(set(frames := list(frames)) - self.done):
            if self.store is not None and (values := self.store.get(frame)):
                self.put([frame], values)
        return sorted(set(frames) - self.done)

    def put(self, frames: list[int], values: abc.Sequence[Tensor]) -> None:
        """Fill in `frames` from the start of one tensor for each table."""
        with torch.inference_mode(False):  # They outlive the caller's mode.
            self.tables = self.tables or [value.new_empty(self._frames, *value.shape[1:]) for value in values]
        index = torch.tensor(frames).to(values[0].device, non_blocking=True)
        for table, value in zip(self.tables, values, strict=True):
            table.index_copy_(0, index.to(table.device), value[: len(frames)].to(table))
        self.done.update(frames)

    def fill(self, frames: list[int], compute: Callable[[list[int]], list[Tensor]], count: int) -> None:
        """Compute `frames`, always `count` at a time: a product's rounding may depend on its shape."""
        with progress("Encoding keyframes", len(frames)) as advance:
            for first in range(0, len(frames), count):
                chunk = frames[first : first + count]
                self.put(chunk, compute(chunk + chunk[-1:] * (count - len(chunk))))
                for frame in chunk:
                    if self.store is not None:
                        self.store.put(frame, [table[frame : frame + 1] for table in self.tables])
                advance(len(chunk))


class JointKeys(NamedTuple):
    """By layer: one shortlist's unrotated K and V side by side, and the same as attention takes them."""

    tables: list[Tensor]
    rotated: dict[int, tuple[Tensor, Tensor]]


class Frames:
    """What is computed for a frame depends on that frame alone: not on its company, nor on what was asked before.

    Attributes:
        features: [frames, patches, hidden], which the temporal branch is pooled from. A backbone that adds more to a
            frame's tokens after each of its first layers has those beside them, so it is several times as wide.
        videos: The lead and the tokens of each video that the frames belong to.
        source: What the frames in full come from: pixels, or the tower's features. None if `features` are in full.
        same_as: For each frame, the first of its run of unchanged ones.
        full: The frames in full.
        contextual: Their K and V in each layer, where those come from a pass through the language model.
        joint: The K and V in each layer of the latest shortlists that went through it together.
        projected: Their K and V by layer, where those come from the layer's projector.
    """

    def __init__(
        self,
        features: Tensor,
        videos: abc.Sequence[Sequence] = (),
        source: Tensor | None = None,
        same_as: Iterable[int] | None = None,
    ) -> None:
        self.features, self.videos, self.source = features, videos, source
        self.same_as = list(range(len(features)) if same_as is None else same_as)
        self.full, self.contextual = FrameCache(len(features)), FrameCache(len(features))
        self.joint: dict[tuple[int, ...], JointKeys] = {}
        self.projected: dict[int, FrameCache] = {}
        self._unlike: dict[range, Floats] = {}

    def __len__(self) -> int:
        return len(self.features)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def unlike(self, video: range) -> Floats:
        """The `differences` of one video's frames."""
        if video not in self._unlike:
            self._unlike[video] = differences(self.features[video.start : video.stop])
        return self._unlike[video]


class FrameEncoder:
    """Runs the tower and the connector: on every frame at first, and in full on those that a question needs."""

    def __init__(self, tower: Tower, connector: nn.Module, dtype: torch.dtype) -> None:
        self._tower, self._connector, self._dtype, self._config = tower, connector, dtype, tower.config

    def encode_batch(
        self, sequences: list[Sequence], pixel_values: Tensor | None, tower_features: Tensor | None
    ) -> tuple[list[Sequence], Frames]:
        """The batch's frames, and its sequences as they refer to those."""
        config, tower = self._config, self._tower
        source = tower_features if pixel_values is None else pixel_values
        if source is None or not len(source):
            return sequences, Frames(self.connect(tower.no_features()))
        per_video = config.shortlist or config.contextual_keyframes or config.change_threshold
        if not (per_video or any(sequence.framing.grid for sequence in sequences)):
            return sequences, Frames(self.connect(source if pixel_values is None else tower(source)))

        # Each video gets frames of its own, since a keyframe's context is its video's lead.
        videos, sources, features, seen = dict[object, Sequence](), list[Tensor](), [], dict[range, Tensor]()
        for sequence in sequences:
            if (frames := sequence.frames) and sequence.video_key not in videos:
                first, own = sum(map(len, sources)), source[frames.start : frames.stop]
                videos[sequence.video_key] = replace(sequence.video(), frames=range(first, first + len(own)))
                if pixel_values is None:  # Without coarse patches of their own, the fine ones are pooled.
                    own, coarse = own[:, : tower.grid**2], own[:, tower.grid**2 :]
                    seen[frames] = coarse if coarse.shape[1] else own
                elif frames not in seen:
                    seen[frames] = tower.encode_frames(tower.frames_of(own, sequence.framing.grid))
                sources.append(own)
                features.append(seen[frames])
        sequences = [replace(s, frames=videos[s.video_key].frames) if s.frames else s for s in sequences]
        source = sources[0] if len(sources) == 1 else torch.cat(sources)
        return sequences, self.frames(list(videos.values()), torch.cat(features), source)

    def frames(self, videos: list[Sequence], features: Tensor, source: Tensor | None) -> Frames:
        """The frames of `videos`, from `Tower.encode_frames` and the pixels or features that this was given."""
        config, same_as = self._config, list(range(len(features)))
        if config.shortlist and config.change_threshold:  # An unchanged frame has repeated the features before it.
            repeats = (features[1:] == features[:-1]).flatten(1).all(1).tolist()
            for frame in (frame for video in videos for frame in video.frames[1:] if repeats[frame - 1]):
                same_as[frame] = same_as[frame - 1]
        return Frames(self.connect(features), videos, source if config.shortlist else None, same_as)

    def in_full(self, frames: Frames, wanted: Iterable[int]) -> Tensor:
        """[all frames, patches, hidden], in which those `wanted` are there in full."""
        if (source := frames.source) is None:
            return frames.features
        tower, cache, wanted = self._tower, frames.full, list(wanted)
        grids = [video.framing.grid for video in frames.videos for _ in video.frames]

        def compute(chunk: list[int]) -> list[Tensor]:
            if source.ndim == 3:
                return [self.connect(source[chunk])]
            runs = [tower(source[list(run)], tower.size, grid) for grid, run in groupby(chunk, grids.__getitem__)]
            return [self.connect(runs[0] if len(runs) == 1 else torch.cat(runs))]

        if missing := cache.missing(frames.same_as[frame] for frame in wanted):
            count = tower.chunk(tower.size)
            cache.fill(missing, compute, min(count, len(missing)) if tower.learns else count)
        if repeats := sorted(set(wanted) - cache.done):
            cache.put(repeats, [cache.tables[0][[frames.same_as[frame] for frame in repeats]]])
        return cache.tables[0] if cache.tables else frames.features[:0]

    def connect(self, tower_features: Tensor) -> Tensor:
        device = next(self._connector.parameters()).device
        offloaded = hasattr(self._connector, "_hf_hook")  # Then accelerate moves the input.
        return self._connector(tower_features.to(None if offloaded else device, self._dtype, non_blocking=True))
