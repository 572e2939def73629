"""Reads a padded batch into one checked piece a sequence. This is the only place where the host reads inputs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from divid.model.rows.cache import DividCache
from divid.model.rows.frames import Indices
from divid.model.rows.grids import Framing

IGNORED = -100

# Wrappers such as PEFT pass these along as None or False.
_UNSUPPORTED = ("inputs_embeds", "position_ids", "output_attentions", "output_hidden_states")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One sequence's new tokens, without padding: lead, video and text, in that order."""

    tokens: Indices
    voters: NDArray[np.bool_]
    columns: Indices  # where each stands in the padded batch
    labels: Indices | None = None
    lead_rows: int = 0
    video_rows: int = 0
    frames: range = range(0)
    framing: Framing | None = None

    @property
    def prefix_rows(self) -> int:
        return self.lead_rows + self.video_rows

    @property
    def video_key(self) -> tuple[range, int, bytes, Framing | None]:
        """Equal for sequences that can share their lead and video rows."""
        return self.frames, self.lead_rows, self.tokens[: self.prefix_rows].tobytes(), self.framing

    def video(self) -> Self:
        """The lead and the video alone."""
        return self._rows(slice(self.prefix_rows))

    def text(self) -> Self:
        """What follows them."""
        text = self._rows(slice(self.prefix_rows, None))
        return replace(text, lead_rows=0, video_rows=0, frames=range(0), framing=None)

    def then(self, voters: Indices) -> Self:
        """The lead and the video, followed by another question."""
        tokens = np.concatenate([self.tokens[: self.prefix_rows], voters])
        columns = np.arange(len(tokens))
        return replace(self, tokens=tokens, voters=columns >= self.prefix_rows, columns=columns, labels=None)

    def _rows(self, rows: slice) -> Self:
        labels = None if self.labels is None else self.labels[rows]
        return replace(
            self, tokens=self.tokens[rows], voters=self.voters[rows], columns=self.columns[rows], labels=labels
        )

    @classmethod
    def of(cls, tokens: ArrayLike, *, voting: bool = False, **layout: Any) -> Self:
        """A sequence that Divid itself puts together."""
        ids = np.asarray(tokens, np.int64)
        return cls(tokens=ids, voters=np.full(len(ids), voting), columns=np.arange(len(ids)), **layout)


def check_call(input_ids: Tensor, cache: Any, logits_to_keep: Any, others: dict[str, Any]) -> None:
    """Refuse what can be refused without reading a tensor."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f"Divid does not take {name}: it packs and numbers rows itself, and stores no attention")
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids must be a tensor of integers, not {getattr(input_ids, 'dtype', type(input_ids))}")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, length], and not empty")
    if cache is not None and not isinstance(cache, DividCache):
        raise TypeError(f"cache must be one that Divid returned, not a {type(cache).__name__}")
    if cache is not None and cache.store is not None and len(cache.conversations) != input_ids.shape[0]:
        raise ValueError(f"the cache holds {len(cache.conversations)} sequences, and input_ids {input_ids.shape[0]}")
    if not (logits_to_keep is None or (isinstance(logits_to_keep, int) and logits_to_keep >= 0)):
        raise ValueError(f"logits_to_keep is {logits_to_keep!r}; it must be a number of last columns, or 0 for all")


def read_batch(
    input_ids: Tensor,
    attention_mask: Tensor | None,
    voter_mask: Tensor | None,
    video_layout: Tensor | None,
    frame_layout: Tensor | None,
    labels: Tensor | None,
    *,
    past_columns: int,
    frames: int,
    vocabulary: int,
    keeps_aspect: bool,
) -> list[Piece]:
    """Check the arguments of `forward`. Tensors on a GPU cost one wait here; tensors on the CPU cost none."""
    batch, length = input_ids.shape
    tokens = _on_host("input_ids", input_ids, (batch, length))
    real = _mask("attention_mask", attention_mask, (batch, length), past_columns, default=True)
    voters = _mask("voter_mask", voter_mask, (batch, length), past_columns, default=False)
    targets = None if labels is None else _on_host("labels", labels, (batch, length))
    _check_tokens("input_ids", tokens[real], vocabulary)
    if targets is not None:
        _check_tokens("labels", targets[targets != IGNORED], vocabulary)
    if video_layout is None and frames:
        raise ValueError("frames were given without video_layout; pass all that the processor returns")
    videos = (
        np.zeros((batch, 4), np.int64) if video_layout is None else _on_host("video_layout", video_layout, (batch, 4))
    )
    if frames and keeps_aspect != (frame_layout is not None):
        raise ValueError(
            f"this model {'needs' if keeps_aspect else 'takes no'} frame_layout; pass what its processor returns"
        )
    framings = _on_host("frame_layout", frame_layout, (frames, 3)) if frames and frame_layout is not None else None

    pieces = []
    for row, (lead_rows, video_rows, first_frame, stop_frame) in enumerate(videos.tolist()):
        columns = np.flatnonzero(real[row])
        piece = Piece(
            tokens=tokens[row, columns],
            voters=voters[row, columns],
            columns=columns,
            labels=None if targets is None else targets[row, columns],
            lead_rows=lead_rows,
            video_rows=video_rows,
            frames=range(first_frame, stop_frame),
        )
        _check_piece(row, piece, frames)
        if framings is not None and piece.frames:
            piece = replace(piece, framing=_framing(row, framings[first_frame:stop_frame]))
        pieces.append(piece)
    if len(used := set().union(*{piece.frames for piece in pieces})) < frames:
        raise ValueError(
            f"video_layout uses {len(used)} of the {frames} frames given; do not slice or join the processor's "
            "outputs, but give it the list of conversations"
        )
    return pieces


def _framing(row: int, frames: Indices) -> Framing:
    (height, width), ticks = frames[0, :2].tolist(), frames[:, 2]
    if (frames[:, :2] != (height, width)).any() or min(height, width) < 1 or ticks.min() < 0:
        raise ValueError(
            f"frame_layout must give all frames of sequence {row} one height and width, in rows, and each a position "
            "in time that is not negative"
        )
    return Framing((height, width), tuple(ticks.tolist()))


def _on_host(name: str, tensor: Tensor, *shapes: tuple[int, int]) -> Indices:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tuple(tensor.shape) not in shapes:
        allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {allowed}")
    return tensor.detach().cpu().to(torch.int64).numpy()


def _mask(name: str, mask: Tensor | None, shape: tuple[int, int], past: int, *, default: bool) -> NDArray[np.bool_]:
    """A mask over the new tokens. It may also cover the cached ones before them."""
    if mask is None:
        return np.full(shape, default)
    return _on_host(name, mask, shape, (shape[0], past + shape[1]))[:, -shape[1] :] != 0


def _check_tokens(name: str, tokens: Indices, vocabulary: int) -> None:
    if len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ValueError(f"{name} holds {wrong[0]}; tokens run from 0 to {vocabulary - 1}")


def _check_piece(row: int, piece: Piece, frames: int) -> None:
    prefix = piece.prefix_rows
    if min(piece.lead_rows, piece.video_rows) < 0 or bool(piece.video_rows) != bool(piece.frames):
        raise ValueError(f"video_layout[{row}] must be lead rows, video rows, first frame and past-the-last frame")
    if piece.lead_rows and not piece.video_rows:
        raise ValueError(f"video_layout[{row}] has a lead but no video; a sequence of text alone has four zeros")
    if prefix > len(piece.tokens):
        raise ValueError(
            f"sequence {row} has {len(piece.tokens)} tokens, but its video ends at {prefix}: "
            "a video must arrive in one call, so do not truncate it or prefill it in chunks"
        )
    if piece.frames and not 0 <= piece.frames.start < piece.frames.stop <= frames:
        raise ValueError(
            f"sequence {row} needs frames {piece.frames.start} to {piece.frames.stop - 1}, "
            f"but pixel_values or tower_features holds {frames}"
        )
    if piece.voters[:prefix].any():
        raise ValueError(f"voter_mask of sequence {row} marks a lead or video row; only the text after them can vote")
    if piece.labels is not None:
        prompt = piece.voters.copy()
        prompt[:prefix] = True
        if len(leaks := piece.columns[prompt & (piece.labels != IGNORED)]):
            raise ValueError(
                f"labels[{row}, {leaks[0]}] is on a voter or on the video; that would leak it through the keyframes, "
                f"so set it to {IGNORED}"
            )
