"""Which packed rows need logits. The head is as costly as several layers, so it runs on no others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divid.model.rows.batch import IGNORED, Piece
from divid.model.rows.planner import Packed


class Wanted(NamedTuple):
    """Rows of the decoder's output: first those that predict a label, then those whose logits are returned."""

    rows: Tensor
    labels: Tensor
    shape: tuple[int, int]  # batch, returned columns

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits of `rows` as those that predict `labels`, and those to return."""
        predicted, returned = logits.split([self.labels.shape[0], self.shape[0] * self.shape[1]])
        return predicted, returned.unflatten(0, self.shape) if self.shape[1] else None


def wanted_rows(pieces: Sequence[Piece], packed: Packed, length: int, logits_to_keep: int | None) -> Wanted:
    """Find the rows, and tell the plan if any is a video's.

    A padding column stands for the last token before it, so that either side may be padded.
    """
    unasked = logits_to_keep is None and pieces[0].labels is not None
    columns = np.arange(0 if unasked else length)[-(logits_to_keep or 0) :]
    predictors, labels, returned = [], [np.zeros(0, np.int64)], []
    for sequence, (piece, rows) in enumerate(zip(pieces, packed.rows_of, strict=True)):
        if piece.labels is not None:
            labelled = np.flatnonzero(piece.labels[1:] != IGNORED)
            predictors.append(rows[labelled])
            labels.append(piece.labels[1:][labelled])
        if not len(rows):
            raise ValueError(f"attention_mask leaves sequence {sequence} no token")
        returned.append(rows[np.maximum(np.searchsorted(piece.columns, columns, side="right") - 1, 0)])
    plan, rows = packed.plan, np.concatenate(predictors + returned)
    plan.video_output = bool((rows < plan.video_rows).any())
    rows -= 0 if plan.video_output else plan.video_rows
    there = [torch.from_numpy(x).to(packed.tokens.device, non_blocking=True) for x in (rows, np.concatenate(labels))]
    return Wanted(there[0], there[1], (len(pieces), len(columns)))
