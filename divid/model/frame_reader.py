"""Reads videos at the size that a tower takes, and turns their pictures into its frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.geometry import FrameTimes, Geometry, Size
from divid.model.messages import Media
from divid.video.read import stream_frames
from divid.video.stream import FrameStream
from divid.video.types import Clip, Source


@dataclass(frozen=True)
class FrameReader:
    """`DividProcessor.reader` is the one for its model."""

    geometry: Geometry
    num_frames: int
    writes_time: bool  # whether the prompt has a timestamp before each frame

    @property
    def tells_seconds(self) -> bool:
        """Whether the model can know when a frame appears, and not only in which order."""
        return self.writes_time or self.geometry.positions_tell_seconds

    def read(self, source: Source, num_frames: int | None = None, **options: Any) -> Clip:
        """A video's pictures, at the tower's size. The options are those of `read_frames`."""
        return self.stream(source, num_frames, ahead=0, **options).clip()

    def stream(self, source: Source, num_frames: int | None = None, **options: Any) -> FrameStream:
        """The same, of which nothing has been decoded yet."""
        count = self.num_frames if num_frames is None else num_frames
        return stream_frames(source, count, **{"size": self.geometry.size_for, **options})

    def read_all(self, media: Sequence[Media], num_frames: int | None) -> list[Clip]:
        """The videos and images of one message. They share the first one's grid, in which each keeps its aspect."""
        clips = [self.read(one.source, num_frames, **one.options) for one in media]
        return [_letterboxed(clip, (clips[0].frames.shape[1], clips[0].frames.shape[2])) for clip in clips]

    def times(self, *videos: Sequence[float], size: Size | None = None) -> FrameTimes:
        """The model's frames, from the times of each video's pictures. With no `size`, they have the most tokens."""
        return self.geometry.times(videos, size, self.writes_time)

    def times_of(self, *clips: Clip) -> FrameTimes:
        """The same for pictures that have been read."""
        size = (clips[0].frames.shape[1], clips[0].frames.shape[2]) if clips else None
        return self.times(*(clip.times.tolist() for clip in clips), size=size)

    def pixels_of(self, *clips: Clip) -> Tensor:
        """The clips' `pixel_values`. They stay uint8 until the tower, at a quarter of the memory."""
        videos = (torch.tensor(clip.frames).permute(0, 3, 1, 2) for clip in clips)
        return torch.cat([self.geometry.pixel_values(torch.stack(list(self.geometry.frames(v)))) for v in videos])


def _letterboxed(clip: Clip, size: Size) -> Clip:
    """The clip as large as fits into `size`, between black bars."""
    if (own := clip.frames.shape[1:3]) == size:
        return clip
    scale = min(size[0] / own[0], size[1] / own[1])
    height, width = (max(round(side * scale), 1) for side in own)
    pixels = F.interpolate(
        torch.tensor(clip.frames).permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True
    )
    left, top = (size[1] - width) // 2, (size[0] - height) // 2
    pixels = F.pad(pixels, (left, size[1] - width - left, top, size[0] - height - top))
    return Clip(pixels.permute(0, 2, 3, 1).contiguous().numpy(), clip.times, clip.duration)
