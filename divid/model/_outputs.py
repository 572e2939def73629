"""Which packed rows need logits. The head is as costly as several layers, so it runs on no others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._batch import IGNORED, Piece
from ._video_rows import Indices


class Wanted(NamedTuple):
    """Packed rows: those that predict a label, with the labels, and those whose logits are returned."""

    predictors: Indices
    labels: Indices
    returned: Indices  # [batch, columns]


def wanted_rows(pieces: Sequence[Piece], rows_of: Sequence[Indices], columns: Indices) -> Wanted:
    """A padding column stands for the last token before it, so that either side may be padded."""
    predictors, labels, returned = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], []
    for sequence, (piece, rows) in enumerate(zip(pieces, rows_of, strict=True)):
        if piece.labels is not None:
            labelled = np.flatnonzero(piece.labels[1:] != IGNORED)
            predictors.append(rows[labelled])
            labels.append(piece.labels[1:][labelled])
        if not len(rows):
            raise ValueError(f"attention_mask leaves sequence {sequence} no token")
        returned.append(rows[np.maximum(np.searchsorted(piece.columns, columns, side="right") - 1, 0)])
    return Wanted(np.concatenate(predictors), np.concatenate(labels), np.stack(returned))
