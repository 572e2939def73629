"""A batch's frames, whose high resolution is made when a question first needs it, and kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from divid.model.keyframes.context import Context, contextual_keyframes
from divid.model.rows.frames import Frames, FrameTables
from divid.model.rows.grids import Grid
from divid.progress import progress

_CONTEXTS_A_GPU_CHUNK = 8


class Shelf(Protocol):
    """Where what was made on demand outlasts the process."""

    def get(self, name: str, frame: int) -> list[Tensor] | None: ...

    def put(self, name: str, frame: int, values: list[Tensor]) -> None: ...


class Supply(Frames):
    """What is made for a frame depends on that frame alone: not on its company, nor on what was asked before.

    Attributes:
        source: What the frames in full come from: pixels, or the tower's features. None if `features` are those.
        same_as: For each frame, the first of its run of unchanged ones.
        grids: Each frame's, where frames keep their aspect.
        made: The frames in full, as "whole", and their contextual K and V in each layer, as "keyframes".
    """

    def __init__(
        self,
        features: Tensor,
        source: Tensor | None,
        same_as: Sequence[int],
        contexts: Sequence[Context] | None,
        grids: Sequence[Grid | None],
    ) -> None:
        super().__init__(features)
        self.source, self.same_as, self._contexts, self.grids = source, same_as, contexts, grids
        self.made = {"whole": FrameTables(len(features)), "keyframes": FrameTables(len(features))}
        self.preferred: frozenset[int] | None = None
        self.shelf: Shelf | None = None
        self._none = features[:0]

    def for_layer(self, index: int) -> Tensor:
        if self._contexts is None and self.source is None:
            return self.features
        tables = self.made["whole" if self._contexts is None else "keyframes"].tables
        return tables[0 if self._contexts is None else index] if tables else self._none

    @contextmanager
    def only(self, frames: Sequence[int]) -> Iterator[None]:
        """While this lasts, shortlists are made of these frames, if there are enough."""
        self.preferred = frozenset(frames)
        try:
            yield
        finally:
            self.preferred = None

    def provide(self, model: Any, frames: Iterable[int]) -> None:
        """See to it that `for_layer` holds these frames."""
        if (contexts := self._contexts) is None:
            self.whole(model, frames)
            return

        def make(chunk: list[int]) -> list[Tensor]:
            return contextual_keyframes(model, [contexts[frame] for frame in chunk], whole[chunk])

        if missing := self._off_the_shelf(model, "keyframes", frames):
            whole = self.whole(model, missing)
            count = 1 if self.device.type == "cpu" else _CONTEXTS_A_GPU_CHUNK
            self._make("keyframes", missing, make, len(missing) if _learning(model) else count, "Reading keyframes")

    def whole(self, model: Any, frames: Iterable[int]) -> Tensor:
        """[all frames, patches, hidden], in which these frames are there in full."""
        if (source := self.source) is None:
            return self.features
        tower, made, frames = model.tower, self.made["whole"], list(frames)

        def make(chunk: list[int]) -> list[Tensor]:
            if source.ndim == 3:
                return [connect(model, source[chunk])]
            seen = [tower(source[list(run)], tower.size, grid) for grid, run in groupby(chunk, self.grids.__getitem__)]
            return [connect(model, seen[0] if len(seen) == 1 else torch.cat(seen))]

        if missing := self._off_the_shelf(model, "whole", [self.same_as[frame] for frame in frames]):
            count = tower.chunk(tower.size)
            self._make("whole", missing, make, min(count, len(missing)) if tower._learns else count, "Looking closely")
        if repeats := made.missing(frames):
            made.put(repeats, [made.tables[0][[self.same_as[frame] for frame in repeats]]])
        return made.tables[0] if made.tables else self._none

    def restore(self, model: Any, name: str, frames: Sequence[int], values: Sequence[Tensor]) -> None:
        """Take back what was made for `frames` in another process."""
        weights = (
            [layer.input_layernorm.weight for layer in model.model.layers] if name == "keyframes" else [self._none]
        )
        devices = [self.device if weight.is_meta else weight.device for weight in weights]
        self.made[name].put(frames, [value.to(device) for value, device in zip(values, devices, strict=True)])

    def _off_the_shelf(self, model: Any, name: str, frames: Iterable[int]) -> list[int]:
        """Take what the shelf has of these frames, and return those that are still missing."""
        frames = self.made[name].missing(frames)
        for frame in frames:
            if self.shelf is not None and (values := self.shelf.get(name, frame)):
                self.restore(model, name, [frame], values)
        return self.made[name].missing(frames)

    def _make(
        self, name: str, frames: list[int], make: Callable[[list[int]], list[Tensor]], count: int, doing: str
    ) -> None:
        with progress(doing, len(frames)) as advance:
            for first in range(0, len(frames), count):
                self.made[name].fill(chunk := frames[first : first + count], make, count)
                for frame in chunk:
                    if self.shelf is not None:
                        self.shelf.put(name, frame, [table[frame : frame + 1] for table in self.made[name].tables])
                advance(len(chunk))


def connect(model: Any, tower_features: Tensor) -> Tensor:
    """The connector's rows, wherever the features lie."""
    device = next(model.connector.parameters()).device
    offloaded = hasattr(model.connector, "_hf_hook")  # Then accelerate moves the input.
    return model.connector(tower_features.to(None if offloaded else device, model.dtype, non_blocking=True))


def _learning(model: Any) -> bool:
    return model.training and torch.is_grad_enabled()
