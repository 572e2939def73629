"""How pictures become frames, how many tokens a frame has, and where those tokens stand.

These classes describe square frames on a single axis of positions. A backbone that differs subclasses them, as
`backbones/qwen_geometry.py` does.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from divid.model.config import DividConfig
from divid.model.messages import Media
from divid.video.read import stream_frames
from divid.video.stream import FrameStream
from divid.video.types import Clip, Source

Indices = NDArray[np.int64]
Grid = tuple[int, int]  # height and width, in tokens
Size = tuple[int, int]  # height and width, in pixels


class Placement(NamedTuple):
    """The rotary positions of one video."""

    positions: Indices  # of its lead and its tokens: [tokens], or [tokens, 3] on three axes
    text_start: int  # of the first token after it
    keyframes: Indices | None = None  # [frames, keyframe_grid ** 2, 3], if a keyframe keeps a place of its own


@dataclass(frozen=True)
class Framing:
    """What the model must know of one video beyond its tokens. For square frames that is nothing."""

    @property
    def grid(self) -> Grid | None:
        """The grid of a frame in full, where that depends on the video."""
        return None

    def tokens(self, room: int) -> int:
        """How many tokens a frame has where there is room for so many."""
        return room

    def still(self) -> Self:
        """The framing of one of the frames by itself."""
        return self

    def frame_layout(self) -> list[tuple[int, int, int]]:
        """This video's part of the model's `frame_layout` argument."""
        return []

    def place(self, length: int, frame_places: Indices, frame_tokens: "FrameTokens") -> Placement:
        """Number a lead and its video, of `length` tokens together, in which the frames fill `frame_places`."""
        return Placement(np.arange(length), length)


SQUARE = Framing()


class FrameTimes(list[float]):
    """The time of each frame of some videos that play in turn.

    Attributes:
        videos: Each one's number of frames, and its duration in seconds.
    """

    def __init__(
        self, times: Iterable[float] = (), framing: Framing = SQUARE, videos: Sequence[tuple[int, float]] = ()
    ) -> None:
        super().__init__(times)
        self.framing, self.videos = framing, videos or [(len(self), max(self, default=0.0))]


@dataclass(frozen=True, kw_only=True)
class FrameTokens:
    """The most tokens that frames have in a sequence.

    Each frame follows its timestamp. After the last one come Slow-Fast's frames in full, and LLaVA's end token.
    """

    per_frame: int
    slow_frames: int = 0
    per_slow_frame: int = 0
    end_rows: int = 0

    def trailing(self, frames: int, framing: Framing = SQUARE) -> int:
        """How many tokens follow the last of so many frames."""
        return min(self.slow_frames, frames) * framing.tokens(self.per_slow_frame) + self.end_rows

    def slow(self, frames: range) -> Indices:
        """Those of a video's frames that come again in full."""
        count = min(self.slow_frames, len(frames))
        return frames.start + (2 * np.arange(count) + 1) * len(frames) // max(2 * count, 1)

    def sources(self, frames: range, all_frames: int, framing: Framing) -> Indices:
        """Where one video's frame tokens lie in the batch's table of [pooled frames, end token, frames in full]."""
        slow, end = self.slow(frames), all_frames * self.per_frame
        full = slow[:, None] * self.per_slow_frame + np.arange(framing.tokens(self.per_slow_frame))
        pooled = np.array(frames)[:, None] * self.per_frame + np.arange(framing.tokens(self.per_frame))
        return np.concatenate([pooled.ravel(), end + self.end_rows + full.ravel(), end + np.arange(self.end_rows)])


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """A frame is one picture, stretched to a square.

    Attributes:
        size: The side of a frame in full, in pixels.
        pictures: How many pictures make one frame.
    """

    size: int
    pictures: int = 1

    @classmethod
    def of(cls, config: DividConfig) -> Self:
        return cls(size=config.vision_config.image_size)

    @property
    def positions_tell_seconds(self) -> bool:
        """Whether the model can know when a frame appears without a written timestamp."""
        return False

    @property
    def input_names(self) -> list[str]:
        """The arguments of `forward` that describe the frames."""
        return ["pixel_values"]

    def to_dict(self) -> dict[str, Any] | None:
        """What a saved processor must hold besides `size`."""
        return None

    def size_for(self, shown: Size) -> Size:
        """The size at which the tower takes a video that a player shows at the size `shown`."""
        return self.size, self.size

    def times(self, videos: Sequence[Sequence[float]], size: Size | None, written: bool, apart: bool) -> FrameTimes:
        """The frames of videos that play in turn, from their pictures' times and size.

        `written` says whether the prompt holds the times, and `apart` whether text parts one video from the next.
        With no `size`, a frame has the most tokens.
        """
        return FrameTimes(float(time) for video in videos for time in video)

    def part(self, framing: Framing, frames: Sequence[int]) -> Framing:
        """The framing of a video that has only these of the frames."""
        return framing

    def frames(self, pictures: Iterable[Tensor]) -> Iterator[Tensor]:
        """One video's pictures [3, height, width] as the tower's frames, as they arrive."""
        return iter(pictures)

    def pixel_values(self, frames: Tensor) -> Tensor:
        """One video's stacked `frames`, as `forward` takes them."""
        return frames

    def framing(self, frame_layout: Indices | None) -> Framing:
        """Read one video's part of `frame_layout`."""
        if frame_layout is not None:
            raise ValueError("this model takes no frame_layout; pass what its processor returns")
        return SQUARE

    def pool(self, features: Tensor, side: int, framings: Mapping[range, Framing]) -> Tensor:
        """Eq. 2: average a batch's frames down to [frames, side * side, width]."""
        return average_pool(features, side)


@dataclass(frozen=True)
class FrameReader:
    """`DividProcessor.reader` is the one for its model."""

    geometry: Geometry
    num_frames: int
    writes_time: bool  # whether the prompt has a timestamp before each frame
    parts_videos: bool  # whether it has text between one video and the next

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

    def times(self, *videos: Sequence[float], size: Size | None = None, durations: Sequence[float] = ()) -> FrameTimes:
        """The model's frames, from the times of each video's pictures.

        With no `size`, they have the most tokens. With no `durations`, each video ends at its last picture.
        """
        times = self.geometry.times(videos, size, self.writes_time, self.parts_videos)
        counts = [-(-len(video) // self.geometry.pictures) for video in videos]
        ends = durations or [max(video, default=0.0) for video in videos]
        return FrameTimes(times, times.framing, list(zip(counts, ends, strict=True)))

    def times_of(self, *clips: Clip) -> FrameTimes:
        """The same for pictures that have been read."""
        size = (clips[0].frames.shape[1], clips[0].frames.shape[2]) if clips else None
        return self.times(*(clip.times.tolist() for clip in clips), size=size, durations=[c.duration for c in clips])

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


def average_pool(tokens: Tensor, grid: int) -> Tensor:
    """Average [frames, side * side, width] down to [frames, grid * grid, width]."""
    side = isqrt(tokens.shape[1])
    if side == grid:
        return tokens
    if side % grid == 0:
        return tokens.unflatten(1, (grid, side // grid, grid, side // grid)).mean((2, 4)).flatten(1, 2)
    return as_tokens(F.adaptive_avg_pool2d(as_picture(tokens), grid))


def as_picture(tokens: Tensor) -> Tensor:
    side = isqrt(tokens.shape[1])
    return tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2)


def as_tokens(picture: Tensor) -> Tensor:
    return picture.flatten(2).transpose(1, 2).contiguous()


def to_device(parts: Iterable[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Join arrays of integers on the host, and send them without waiting. Positions on one axis may join three."""
    arrays = [np.asarray(part, np.int64) for part in parts]
    if any(array.ndim > 1 for array in arrays):
        arrays = [array if array.ndim > 1 else array[:, None].repeat(3, 1) for array in arrays]
    return torch.from_numpy(np.concatenate(arrays or [np.zeros(0, np.int64)])).to(dtype).to(device, non_blocking=True)
