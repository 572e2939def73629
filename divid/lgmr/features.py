"""The model's inputs: checked features, streams joined in time, and padded batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from divid.data.values import Span

MAX_STEPS = 2**16
MAX_TOKENS = 2**12


@dataclass(frozen=True)
class Text:
    """A paragraph's features, [tokens, width]. Where its text is known, each word has its count of tokens."""

    features: Tensor
    words: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Example:
    """A video's steps, [steps, width], which evenly cover `start` to `end`, and its paragraphs."""

    video: Tensor
    start: float
    end: float
    texts: tuple[Text, ...]
    spans: tuple[tuple[Span, ...], ...] = ()

    def alone(self) -> list["Example"]:
        """Each paragraph as a synopsis of its own."""
        return [replace(self, texts=(text,), spans=self.spans[i : i + 1]) for i, text in enumerate(self.texts)]


def checked(array: object, width: int | None, unit: str, name: str) -> Tensor:
    """Features as float32 [length, width]. `unit` is "step" or "token"; `name` begins each message."""
    limit = {"step": MAX_STEPS, "token": MAX_TOKENS}[unit]
    if isinstance(array, Tensor):
        array = array.detach().cpu().float().numpy()
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise ValueError(f"{name}: features must be an array of numbers, not {found}")
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(f"{name}: has shape {list(array.shape)}; features are [{unit}s, width]")
    if width is not None and array.shape[1] != width:
        advice = "transpose them" if len(array) == width else "give features of the encoder that it was made for"
        raise ValueError(f"{name}: the features are {array.shape[1]} wide, but the model takes {width}; {advice}")
    if not len(array):
        raise ValueError(f"{name}: is empty; it needs at least one {unit}")
    if len(array) > limit:
        raise ValueError(f"{name}: has {len(array):,} {unit}s; the limit is {limit:,}")
    with np.errstate(over="ignore"):
        features = np.array(array, np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(features).all(1))):
        raise ValueError(
            f"{name}: {unit} {bad[0]} holds NaN or infinity (1 of {len(bad):,}); extract the features again"
        )
    return torch.from_numpy(features)


def join_streams(streams: Sequence[Tensor]) -> Tensor:
    """Pool every stream to the first one's length, and put them side by side."""
    first, *others = streams
    return torch.cat([first, *(F.adaptive_avg_pool1d(other.T, len(first)).T for other in others)], dim=1)


def collate(examples: Sequence[Example]) -> dict[str, Tensor]:
    """The arguments of `LGMR.forward`, with labels if the examples have spans."""
    counts = [len(example.texts) for example in examples]

    def by_video(paragraphs: Tensor) -> Tensor:
        return pad_sequence(list(paragraphs.split(counts)), batch_first=True)

    video, video_mask = _pad([example.video for example in examples])
    text, text_mask = _pad([text.features for example in examples for text in example.texts])
    batch = {"video": video, "video_mask": video_mask, "text": by_video(text), "text_mask": by_video(text_mask)}
    if all(example.spans for example in examples):
        most = max(len(spans) for example in examples for spans in example.spans)
        shares = [
            (np.array(spans + spans[:1] * (most - len(spans))) - example.start) / (example.end - example.start)
            for example in examples
            for spans in example.spans
        ]
        batch["labels"] = by_video(torch.from_numpy(np.stack(shares)).float().clamp(0, 1))
    return batch


def _pad(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(sequences, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
