"""From samples to the model's inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.utils.data import Dataset, get_worker_info

from divid.data.prompts import Prompts
from divid.data.samples import Sample
from divid.data.tasks import to_messages
from divid.data.text_files import OnError, stop
from divid.model.batch import IGNORED
from divid.model.processing import DividProcessor
from divid.model.prompt import Tokens, pad
from divid.speech.subtitles import read_subtitles
from divid.speech.transcript import within
from divid.storage.files import StrPath
from divid.training.features import FeatureCache, Frames, decode
from divid.training.items import items_of

_KEPT_BYTES = 256 << 20  # A small data set stays in memory, once its features are known.
_BYTES_A_TOKEN = 24


@dataclass
class Item:
    """Samples of one video, tokenized, with the frames that they share."""

    frames: Frames | None = None
    samples: list[Sample] = field(default_factory=list)
    sequences: list[Tokens] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why samples are missing from the above


class VideoDataset(Dataset[Item]):
    """A data set for `collate`. An item is one video with several of its samples, which then share its tokens.

    Args:
        samples: A file of samples, or the samples themselves. Repeat one to train on it more often.
        processor: The model's.
        samples_per_video: The most samples in an item. A video with more makes several items.
        max_length: A sample with more tokens is an error. Nothing is ever cut off.
        on_error: Gets the ValueError of each bad sample, which is then left out. By default it is raised.
        seed: Decides which samples of a video go together.
    """

    def __init__(
        self,
        samples: StrPath | Iterable[Sample],
        processor: DividProcessor,
        *,
        samples_per_video: int = 8,
        max_length: int = 8192,
        on_error: OnError = stop,
        seed: int = 0,
    ) -> None:
        if samples_per_video < 1:
            raise ValueError(f"samples_per_video is {samples_per_video}; it must be at least 1")
        self._groups = items_of(samples, samples_per_video, seed, on_error)
        self._processor, self._max_length, self._on_error = processor, max_length, on_error
        self._shares_videos = samples_per_video > 1

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def total_dataset_length(self) -> int:
        """What Accelerate takes for the length. It cuts an evaluation's last batch down to one row for each item left.

        An item has a row for each of its samples. One process repeats no item to fill a batch, so 0 has it cut nothing.
        """
        return len(self) if torch.distributed.is_initialized() or not self._shares_videos else 0

    def __getitem__(self, index: int) -> Item:
        item = self._load(self._groups[index])
        for problem in item.problems:
            self._on_error(ValueError(problem))
        return item

    def _frames(self, sample: Sample) -> Frames:
        return decode(sample, self._processor)

    def _load(self, samples: list[Sample]) -> Item:
        try:
            item = Item(None if samples[0].source is None else self._frames(samples[0]))
        except (ValueError, OSError) as error:
            in_order = sorted(samples, key=lambda sample: sample.line or 0)
            return Item(problems=[f"{sample.where}: {error}" for sample in in_order])
        for sample in samples:
            try:
                item.sequences.append(self._tokenize(sample, item.frames))
                item.samples.append(sample)
            except (ValueError, OSError) as error:
                item.problems.append(f"{sample.where}: {error}")
        return item

    def _tokenize(self, sample: Sample, frames: Frames | None) -> Tokens:
        if problems := sample.span_problems(None if frames is None else frames.duration):
            raise ValueError("; ".join(problems))
        messages = to_messages(sample, self._processor.prompts)
        speech = speech_of(sample, self._processor.prompts)
        tokens = self._processor.builder.conversation(messages, None if frames is None else frames.times, speech=speech)
        if not all(learnt := [message.loss for message in sample.messages if message.role == "assistant"]):
            turns = accumulate(voter and not before for before, voter in pairwise([False, *tokens.voters]))
            tokens.labels = [
                label if learnt[turn - 1] else IGNORED for label, turn in zip(tokens.labels, turns, strict=True)
            ]
        if len(tokens.ids) > self._max_length:
            raise ValueError(
                f"{len(tokens.ids):,} tokens are over the limit of {self._max_length:,}; "
                "shorten the text, use fewer frames or raise max_length"
            )
        return tokens


class RecipeDataset(VideoDataset):
    """Reads features where the cache has them. Problems stay in the item, for a worker's error would be a traceback."""

    def __init__(self, *args: Any, cache: FeatureCache | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.cache = cache
        self._kept: dict[int, Item] = {}
        self._room = _KEPT_BYTES

    @property
    def samples(self) -> list[Sample]:
        return [sample for index in range(len(self)) for sample in self._groups[index]]

    def __getitem__(self, index: int) -> Item:
        if index in self._kept:
            return self._kept[index]
        item = self._load(self._groups[index])
        # A tensor that a worker has sent holds a file descriptor, so workers keep none.
        if item.frames is not None and item.frames.are_features and get_worker_info() is None:
            size = item.frames.values.nbytes + _BYTES_A_TOKEN * sum(len(tokens.ids) for tokens in item.sequences)
            if size <= self._room:
                self._kept[index] = item
                self._room -= size
        return item

    def _frames(self, sample: Sample) -> Frames:
        return super()._frames(sample) if self.cache is None else self.cache.read(sample, self._processor)


def speech_of(sample: Sample, prompts: Prompts) -> str:
    """The text that follows the sample's frames, if it has subtitles."""
    said = () if sample.subtitles is None else read_subtitles(sample.subtitles)
    return prompts.write_transcript(within(said, sample.start or 0, sample.end or math.inf))


def collate(items: Sequence[Item]) -> dict[str, Any]:
    """The model's arguments for some items of a `VideoDataset`. Its padding is dropped before the first layer."""
    batch, videos = collate_text(items)
    if videos:
        batch["pixel_values"] = torch.cat([frames.values for frames in videos])
    return batch


def collate_text(items: Sequence[Item]) -> tuple[dict[str, Any], list[Frames]]:
    """All arguments but the frames, and the distinct videos in the order that those refer to."""
    videos: list[Frames] = []
    first_frames: dict[object, int] = {}
    sequences, firsts, frames = [], [], 0
    for item in items:
        for sample, tokens in zip(item.samples, item.sequences, strict=True):
            if item.frames is not None and sample.video_key not in first_frames:
                first_frames[sample.video_key] = frames
                frames += len(item.frames.times)
                videos.append(item.frames)
            sequences.append(tokens)
            firsts.append(first_frames.get(sample.video_key, 0))
    if not sequences:  # All were left out. The other processes wait for this one's gradients, so it computes zeros.
        sequences, firsts = [Tokens(ids=[0], voters=[True], labels=[IGNORED])], [0]
    return pad(sequences, firsts, pad_id=0), videos
