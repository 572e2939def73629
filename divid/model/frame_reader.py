"""Reads videos at the size that a tower takes, and turns their pictures into its frames."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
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
        """The videos and images of one message. They share a grid, which is that of the first."""
        clips = list[Clip]()
        for one in media:
            size = partial(self._size_like, clips[0]) if clips else self.geometry.size_for
            clips.append(self.read(one.source, num_frames, size=size, **one.options))
        return clips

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

    def _size_like(self, first: Clip, shown: Size) -> Size:
        size, own = (first.frames.shape[1], first.frames.shape[2]), self.geometry.size_for(shown)
        if not 0.8 < own[0] * size[1] / (own[1] * size[0]) < 1.25:
            warnings.warn(
                f"a video or image of {shown[1]} x {shown[0]} is stretched to {size[1]} x {size[0]}, the shape of the "
                "first in its message; pad them to one aspect to avoid that",
                stacklevel=1,
            )
        return size
