"""Reads a padded batch into checked sequences. This is the only place where the host reads the model's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from divid.model.geometry import SQUARE, Framing, Geometry, Indices

IGNORED = -100
"""The label of a token that has no loss."""


@dataclass(frozen=True)
class Text:
    """Tokens that follow a video."""

    tokens: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    voters: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))

    def __add__(self, other: "Text") -> "Text":
        return Text(np.concatenate([self.tokens, other.tokens]), np.concatenate([self.voters, other.voters]))


@dataclass(frozen=True, kw_only=True)
class Sequence:
    """One sequence's new tokens, without padding: lead, video and text, in that order."""

    tokens: Indices
    voters: NDArray[np.bool_]
    columns: Indices  # where each token stands in the padded batch
    labels: Indices | None = None
    lead_tokens: int = 0
    video_tokens: int = 0
    frames: range = range(0)
    framing: Framing = SQUARE

    @classmethod
    def of(cls, tokens: ArrayLike, **layout: Any) -> Self:
        """A sequence that Divid itself puts together. It has no voters."""
        ids = np.asarray(tokens, np.int64)
        return cls(tokens=ids, voters=np.zeros(len(ids), bool), columns=np.arange(len(ids)), **layout)

    @classmethod
    def video_of(cls, tokens: list[int], lead_tokens: int, frames: int, framing: Framing) -> Self:
        """A lead and a video with no text, alone in their batch."""
        video_tokens = len(tokens) - lead_tokens
        return cls.of(tokens, lead_tokens=lead_tokens, video_tokens=video_tokens, frames=range(frames), framing=framing)

    @property
    def prefix_tokens(self) -> int:
        return self.lead_tokens + self.video_tokens

    @property
    def video_key(self) -> tuple[range, int, bytes, Framing]:
        """Equal for sequences that can share their lead and video."""
        return self.frames, self.lead_tokens, self.tokens[: self.prefix_tokens].tobytes(), self.framing

    def video(self) -> Self:
        """The lead and the video alone."""
        return self._part(slice(self.prefix_tokens))

    def text(self) -> Self:
        """What follows the video."""
        text = self._part(slice(self.prefix_tokens, None))
        return replace(text, lead_tokens=0, video_tokens=0, frames=range(0), framing=SQUARE)

    def then(self, text: Text) -> Self:
        """The lead and the video, followed by other text."""
        tokens = np.concatenate([self.tokens[: self.prefix_tokens], text.tokens])
        voters = np.concatenate([np.zeros(self.prefix_tokens, bool), text.voters])
        return replace(self, tokens=tokens, voters=voters, columns=np.arange(len(tokens)), labels=None)

    def _part(self, part: slice) -> Self:
        labels = None if self.labels is None else self.labels[part]
        return replace(
            self, tokens=self.tokens[part], voters=self.voters[part], columns=self.columns[part], labels=labels
        )


def turns_of(voters: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """How many tokens and voters each turn has. Tokens before the first run of voters come first, with none."""
    starts = 1 + np.flatnonzero(voters[1:] & ~voters[:-1])
    for start, stop in pairwise([0, *starts.tolist(), len(voters)]):
        if stop > start:
            yield stop - start, int(voters[start:stop].sum())


@dataclass(frozen=True)
class Batch:
    """The arguments of `forward`, which describes them."""

    input_ids: Tensor
    attention_mask: Tensor | None = None
    voter_mask: Tensor | None = None
    labels: Tensor | None = None
    logits_to_keep: int | None = None
    video_layout: Tensor | None = None
    frame_layout: Tensor | None = None
    pixel_values: Tensor | None = None
    tower_features: Tensor | None = None

    def __post_init__(self) -> None:
        ids, keep = self.input_ids, self.logits_to_keep
        if not isinstance(ids, Tensor) or ids.is_floating_point():
            raise TypeError(f"input_ids must be a tensor of integers, not {getattr(ids, 'dtype', type(ids))}")
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"input_ids has shape {list(ids.shape)}; it must be [batch, length], and not empty")
        if not (keep is None or (isinstance(keep, int) and keep >= 0)):
            raise ValueError(f"logits_to_keep is {keep!r}; it must be a number of last columns, or 0 for all")

    @property
    def length(self) -> int:
        return self.input_ids.shape[1]

    @property
    def is_one_token(self) -> bool:
        """Whether each sequence just goes on by one token, so that the host need not read anything."""
        return self.length == 1 and all(x is None for x in (self.attention_mask, self.voter_mask, self.labels))

    def logit_columns(self) -> Indices:
        """The columns whose logits are returned."""
        unasked = self.logits_to_keep is None and self.labels is not None
        return np.arange(0 if unasked else self.length)[-(self.logits_to_keep or 0) :]

    def sequences(self, *, past: int, frames: int, vocabulary: int, geometry: Geometry) -> list[Sequence]:
        """Read and check the tensors, which follow `past` cached columns. Those on a GPU cost one sync here."""
        shape = batch, _ = self.input_ids.shape[0], self.length
        tokens = _on_host("input_ids", self.input_ids, shape)
        real = _mask("attention_mask", self.attention_mask, shape, past, default=True)
        voters = _mask("voter_mask", self.voter_mask, shape, past, default=False)
        labels = None if self.labels is None else _on_host("labels", self.labels, shape)
        _check_tokens("input_ids", tokens[real], vocabulary)
        if labels is not None:
            _check_tokens("labels", labels[labels != IGNORED], vocabulary)
        if self.video_layout is None and frames:
            raise ValueError("frames were given without video_layout; pass all that the processor returns")
        videos = np.zeros((batch, 4), np.int64)
        if self.video_layout is not None and not past:
            videos = _on_host("video_layout", self.video_layout, (batch, 4))
        given = self.frame_layout
        frame_layout = _on_host("frame_layout", given, (frames, 3)) if frames and given is not None else None

        sequences = []
        for index, (lead_tokens, video_tokens, first_frame, stop_frame) in enumerate(videos.tolist()):
            columns = np.flatnonzero(real[index])
            sequence = Sequence(
                tokens=tokens[index, columns],
                voters=voters[index, columns],
                columns=columns,
                labels=None if labels is None else labels[index, columns],
                lead_tokens=lead_tokens,
                video_tokens=video_tokens,
                frames=range(first_frame, stop_frame),
            )
            _check_sequence(index, sequence, frames)
            if sequence.frames:
                own = None if frame_layout is None else frame_layout[first_frame:stop_frame]
                sequence = replace(sequence, framing=geometry.framing(own))
            sequences.append(sequence)
        if len(used := set().union(*{sequence.frames for sequence in sequences})) < frames:
            raise ValueError(
                f"video_layout uses {len(used)} of the {frames} frames given; do not slice or join the processor's "
                "outputs, but give it the list of conversations"
            )
        return sequences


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


def _check_sequence(index: int, sequence: Sequence, frames: int) -> None:
    prefix = sequence.prefix_tokens
    if min(sequence.lead_tokens, sequence.video_tokens) < 0 or bool(sequence.video_tokens) != bool(sequence.frames):
        raise ValueError(
            f"video_layout[{index}] must be lead tokens, video tokens, first frame and past-the-last frame"
        )
    if sequence.lead_tokens and not sequence.video_tokens:
        raise ValueError(f"video_layout[{index}] has a lead but no video; a sequence of text alone has four zeros")
    if prefix > len(sequence.tokens):
        raise ValueError(
            f"sequence {index} has {len(sequence.tokens)} tokens, but its video ends at {prefix}: "
            "a video must arrive in one call, so do not truncate it or prefill it in chunks"
        )
    if sequence.frames and not 0 <= sequence.frames.start < sequence.frames.stop <= frames:
        raise ValueError(
            f"sequence {index} needs frames {sequence.frames.start} to {sequence.frames.stop - 1}, "
            f"but pixel_values or tower_features holds {frames}"
        )
    if sequence.voters[:prefix].any():
        raise ValueError(
            f"voter_mask of sequence {index} marks a lead or video token; only the text after them can vote"
        )
    if sequence.labels is not None:
        prompt = sequence.voters.copy()
        prompt[:prefix] = True
        if len(leaks := sequence.columns[prompt & (sequence.labels != IGNORED)]):
            raise ValueError(
                f"labels[{index}, {leaks[0]}] is on a voter or on the video; that would leak it through the keyframes, "
                f"so set it to {IGNORED}"
            )
