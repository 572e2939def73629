"""A video as the model has read it."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.backbones.language import check_length
from divid.model.generation.encoding import encode as encode_rows
from divid.model.keyframes.supply import Supply
from divid.model.keyframes.watching import first_look, supply_for
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing.cutting import FrameTimes
from divid.model.processing.processor import DividProcessor
from divid.model.processing.script import Script
from divid.model.rows.batch import Piece
from divid.model.rows.cache import DividCache
from divid.model.rows.grids import Framing, rows_used
from divid.model.running import evaluating, unwrapped
from divid.progress import progress
from divid.video.stream import FrameStream
from divid.video.types import Clip

SPARE_ROWS = 4096
"""Room for the text of sixteen questions and their answers, so that asking does not move the video's rows."""

_THUMBNAIL_SIDE = 96


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Which frames were read, out of which part of the video."""

    times: list[float]
    duration: float
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Encoded:
    timeline: Timeline
    tokens: list[int]  # of the lead and the video
    cache: DividCache  # holds their rows, and no text
    thumbnails: Tensor  # uint8 [frames, height, width, 3]
    warnings: list[str]  # what the reader said of the file

    @property
    def frames(self) -> Supply:
        assert self.cache.store is not None and isinstance(self.cache.store.frames, Supply)
        return self.cache.store.frames

    @property
    def framing(self) -> Framing | None:
        placement = self.cache.conversations[0].prefix.placement
        return None if placement is None else placement.framing


def check_fits(
    model: DividForConditionalGeneration, processor: DividProcessor, frames: Clip | FrameStream, system: str | None
) -> None:
    """Refuse more frames than the model takes, from their times alone."""
    times, text = _times(processor, frames, frames.times.tolist()), model.config.text_config
    check_length(text, len(times) * rows_used(times.framing, processor.video_rows.per_frame), at_least=True)
    check_length(text, len(Script(processor).video(times, system).ids) + 1)


def _times(processor: DividProcessor, frames: Clip | FrameStream, pictures: list[float]) -> FrameTimes:
    size = (frames.frames.shape[1], frames.frames.shape[2]) if isinstance(frames, Clip) else frames.size
    return Script(processor).times(pictures, size=size)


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
    look: Tensor | None = None,
) -> Encoded:
    """Run the tower and the video's rows on `frames`, which were read from `start` to `end`.

    A stream is decoded while the tower works, and not at all if the model could not take so many frames.
    `look` is the tower's features, for a caller that has them.
    """
    model = unwrapped(model)
    script = Script(processor)
    check_fits(model, processor, frames, system)
    seconds, thumbnails, kept = list[float](), list[Tensor](), list[Tensor]()

    def pictures() -> Iterator[Tensor]:
        for time, picture in zip(frames.times, frames.frames, strict=True) if isinstance(frames, Clip) else frames:
            seconds.append(float(time))
            yield torch.tensor(picture).permute(2, 0, 1)

    def watched() -> Iterator[Tensor]:
        for pixels in script.frames(pictures()):
            thumbnails.append(thumbnail(pixels))
            kept.extend([pixels] if model.config.shortlist else [])
            yield pixels

    with evaluating(model):
        with nullcontext() if isinstance(frames, Clip) else frames:
            if look is None:
                look = first_look(model, watched(), len(script.times(frames.times.tolist())))
            else:
                deque(watched(), maxlen=0)
        tokens = script.video(times := _times(processor, frames, seconds), system)
        rows: dict[str, Any] = {"lead_rows": tokens.lead_rows, "video_rows": tokens.video_rows}
        video = Piece.of(tokens.ids, frames=range(len(times)), framing=tokens.framing, **rows)
        with progress("Encoding"):
            supply = supply_for(model, [video], look, script.pixel_values(torch.stack(kept)) if kept else None)
            cache = encode_rows(model, [video], supply, SPARE_ROWS)
    stop = frames.duration if end is None else min(end, frames.duration)
    return Encoded(
        timeline=Timeline(times=list(times), duration=float(frames.duration), start=float(start or 0), end=float(stop)),
        tokens=tokens.ids,
        cache=cache,
        thumbnails=torch.stack(thumbnails),
        warnings=[] if isinstance(frames, Clip) else list(frames.warnings),
    )
