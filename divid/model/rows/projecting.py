"""When keyframes are projected. Before rotation, their K and V depend only on the layer and the frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from divid.model.rows.frames import FrameTables

Choose = Callable[[Tensor], tuple[Tensor, Tensor]]  # from a tensor [frames, ...] to the chosen indices and their rows
Project = Callable[[Tensor], Tensor]

_FRAMES_A_GPU_CHUNK = 32


class KeptProjections:
    """A video's projected keyframes, for as many of the first layers as `limit_bytes` holds."""

    def __init__(self, frames: int, layer_bytes: int, limit_bytes: int) -> None:
        self._frames, self._most_layers = frames, limit_bytes // max(layer_bytes, 1)
        self._layers: dict[int, FrameTables] = {}

    def of_layer(self, layer: int) -> FrameTables | None:
        return self._layers.setdefault(layer, FrameTables(self._frames)) if layer < self._most_layers else None


@dataclass(frozen=True, kw_only=True)
class Projecting:
    """One call's cheapest way to its keyframes' K and V."""

    candidates: Sequence[int]  # the frames that some turn may choose
    all_first: bool  # whether projecting every frame is less work than projecting each turn's keyframes
    kept: KeptProjections | None = None

    def take(self, layer: int, choose: Choose, features: Tensor, project: Project) -> tuple[Tensor, Tensor]:
        """The indices that `choose` picks, and `project` of those frames."""
        if self.kept is not None and not torch.compiler.is_compiling() and (kept := self.kept.of_layer(layer)):
            if kept.missing(self.candidates):
                # A GPU projects all candidates sooner than the host could learn which ones were chosen.
                on_cpu = features.device.type == "cpu"
                needed = choose(features[:, :1])[0].tolist() if on_cpu else self.candidates
                count = 1 if on_cpu else min(_FRAMES_A_GPU_CHUNK, len(features))
                kept.fill(needed, lambda frames: [project(_rows(features, frames))], count)
            return choose(kept.tables[0])
        if self.all_first:
            return choose(project(features))
        indices, keyframes = choose(features)
        return indices, project(keyframes)


def _rows(features: Tensor, frames: list[int]) -> Tensor:
    if frames == list(range(frames[0], frames[0] + len(frames))):
        return features[frames[0] : frames[0] + len(frames)]
    return features[torch.tensor(frames).to(features.device, non_blocking=True)]
