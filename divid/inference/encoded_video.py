"""A video as the model has read it."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.backbones.language import check_length, length_limit
from divid.model.batch import Sequence
from divid.model.frames import Frames
from divid.model.geometry import FrameTimes
from divid.model.kv_cache import DividCache, KVCache, Prefix
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prefill import encode_video
from divid.model.processing import DividProcessor
from divid.model.running import evaluating, unwrapped
from divid.progress import progress
from divid.speech.transcript import Transcript
from divid.video.stream import FrameStream
from divid.video.types import Clip

SPARE_SLOTS = 4096
"""Room for the text of sixteen questions and their answers, so that asking does not move the video's K and V."""

_THUMBNAIL_SIDE = 160  # The size at which the default encoder takes them, for grounding.


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Which frames were read, out of which part of the video."""

    times: list[float]
    duration: float
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class EncodedVideo:
    """It owns its KV cache and its frames, and lends them to the sequences on it."""

    kv: KVCache
    prefix: Prefix
    tokens: list[int]  # of the lead and the video
    timeline: Timeline
    thumbnails: Tensor  # uint8 [frames, height, width, 3]
    warnings: list[str]  # what the reader said of the file
    transcript: Transcript = ()

    @property
    def frames(self) -> Frames:
        return self.kv.frames

    @property
    def nbytes(self) -> int:
        """The memory that it takes now. Questions add to that."""
        frames, caches = self.frames, [self.frames.full, self.frames.contextual, *self.frames.projected.values()]
        groups = [*self.kv.layers.values(), *(cache.tables for cache in caches)]
        groups += [group for keys in list(frames.joint.values()) for group in (keys.tables, *keys.rotated.values())]
        groups.append([frames.features, self.thumbnails, *([] if frames.source is None else [frames.source])])
        return sum(tensor.nbytes for group in groups for tensor in group)

    def lend(self, sequences: int = 1, room: int = 0) -> DividCache:
        """A cache of new sequences that read this video in place. Their slots are free again when it is dropped.

        Up to `room` tokens long, a sequence never makes the KV cache grow.
        """
        cache = DividCache.on(self.kv, [self.prefix] * sequences)
        if room:
            cache.sequences = [replace(sequence, block=self.kv.lend([room])[0]) for sequence in cache.sequences]
        return cache


def check_fits(
    model: DividForConditionalGeneration, processor: DividProcessor, frames: Clip | FrameStream, system: str | None
) -> int:
    """Refuse more frames than the model takes, from their times alone. Returns how many more tokens it would take."""
    times, text = _times(processor, frames, frames.times.tolist()), model.config.text_config
    check_length(text, len(times) * times.framing.tokens(processor.frame_tokens.per_frame), at_least=True)
    check_length(text, (length := len(processor.builder.video(times, system).ids)) + 1)
    return length_limit(text)[0] - length


def _times(processor: DividProcessor, frames: Clip | FrameStream, pictures: list[float]) -> FrameTimes:
    size = (frames.frames.shape[1], frames.frames.shape[2]) if isinstance(frames, Clip) else frames.size
    return processor.reader.times(pictures, size=size, durations=[frames.duration])


def thumbnail(pixels: Tensor) -> Tensor:
    """One of the tower's frames, small: [height, width, 3]."""
    return F.interpolate(pixels[None, :3], _THUMBNAIL_SIDE, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


def encode(
    model: DividForConditionalGeneration,
    processor: DividProcessor,
    frames: Clip | FrameStream,
    start: float | None = None,
    end: float | None = None,
    system: str | None = None,
    features: Tensor | None = None,
    speech: str = "",
) -> EncodedVideo:
    """Run the tower and the video's tokens on `frames`, which were read from `start` to `end`.

    A stream is decoded while the tower works, and not at all if the model could not take so many frames.
    `features` is the tower's features, for a caller that has them. `speech` is text that follows the frames.
    """
    model = unwrapped(model)
    check_fits(model, processor, frames, system)
    seconds, thumbnails, kept = list[float](), list[Tensor](), list[Tensor]()

    def pictures() -> Iterator[Tensor]:
        for time, picture in zip(frames.times, frames.frames, strict=True) if isinstance(frames, Clip) else frames:
            seconds.append(float(time))
            yield torch.tensor(picture).permute(2, 0, 1)

    def tower_frames() -> Iterator[Tensor]:
        for pixels in processor.geometry.frames(pictures()):
            thumbnails.append(thumbnail(pixels))
            kept.extend([pixels] if model.config.shortlist else [])
            yield pixels

    with evaluating(model):
        with nullcontext() if isinstance(frames, Clip) else frames:
            if features is None:
                features = model.tower.encode_frames(tower_frames(), len(processor.reader.times(frames.times.tolist())))
            else:
                deque(tower_frames(), maxlen=0)
        tokens = processor.builder.video(times := _times(processor, frames, seconds), system, speech)
        video = Sequence.video_of(tokens.ids, tokens.lead_tokens, len(times), tokens.framing)
        with progress("Encoding"):
            pixels = processor.geometry.pixel_values(torch.stack(kept)) if kept else None
            cache = encode_video(model, [video], model.frame_encoder.frames([video], features, pixels), SPARE_SLOTS)
    assert cache.kv is not None
    stop = frames.duration if end is None else min(end, frames.duration)
    return EncodedVideo(
        timeline=Timeline(times=list(times), duration=float(frames.duration), start=float(start or 0), end=float(stop)),
        tokens=tokens.ids,
        kv=cache.kv,
        prefix=cache.sequences[0].prefix,
        thumbnails=torch.stack(thumbnails),
        warnings=[] if isinstance(frames, Clip) else list(frames.warnings),
    )
