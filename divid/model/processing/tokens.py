"""Tokenized sequences, and padding them into the model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from divid.model.rows.batch import IGNORED
from divid.model.rows.grids import Framing


@dataclass
class Tokens:
    """One sequence: lead, video, then turns."""

    ids: list[int] = field(default_factory=list)
    voters: list[bool] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    lead_rows: int = 0
    video_rows: int = 0
    frames: int = 0
    framing: Framing | None = None

    def add(self, ids: list[int], *, voting: bool = False, labelled: bool = False) -> None:
        self.ids += ids
        self.voters += [voting] * len(ids)
        self.labels += ids if labelled else [IGNORED] * len(ids)


def pad(sequences: Sequence[Tokens], first_frames: Sequence[int], pad_id: int, side: str = "left") -> dict[str, Tensor]:
    """All of `forward`'s arguments but the frames. `first_frames` says where each sequence's frames start in those."""
    if side not in ("left", "right"):
        raise ValueError(f"padding_side is {side!r}; choose left or right")
    length = max(len(sequence.ids) for sequence in sequences)

    def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        table = np.full((len(rows), length), filler, np.int64)
        for line, row in zip(table, rows, strict=True):
            start = length - len(row) if side == "left" else 0
            line[start : start + len(row)] = row
        return torch.from_numpy(table)

    layouts = [
        (s.lead_rows, s.video_rows, first, first + s.frames) if s.frames else (0, 0, 0, 0)
        for s, first in zip(sequences, first_frames, strict=True)
    ]
    framings = {first: s.framing for s, first in zip(sequences, first_frames, strict=True) if s.framing}
    frames = [(*framing.grid, tick) for _, framing in sorted(framings.items()) for tick in framing.ticks]
    return {
        "input_ids": padded([s.ids for s in sequences], pad_id),
        "attention_mask": padded([[1] * len(s.ids) for s in sequences], 0),
        "voter_mask": padded([s.voters for s in sequences], 0),
        "video_layout": torch.tensor(layouts),
        **({"frame_layout": torch.tensor(frames)} if frames else {}),
        "labels": padded([s.labels for s in sequences], IGNORED),
    }
