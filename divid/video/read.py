"""The reader's entry points."""

from collections.abc import Callable

import numpy as np

from divid.video.arguments import check_clip_size, checked_count, checked_size, checked_times, checked_window
from divid.video.sampling import on_screen, spread_evenly
from divid.video.sources import open_reel
from divid.video.stream import FrameStream
from divid.video.types import Clip, Reel, Seconds, Size, Source, Times, VideoInfo, tell


def read_frames(
    source: Source,
    count: int,
    *,
    size: Size | None = None,
    start: float | None = None,
    end: float | None = None,
    times: Times | None = None,
    reader: str = "pyav",
) -> Clip:
    """Read up to `count` frames, spread evenly in time, each with the time at which a player shows it.

    No frame is given twice, so a short video, or one with long stills, gives fewer.

    Args:
        source: The path of a video, an image or a folder of frames; a file's bytes; a PIL image; a uint8 RGB array,
            [frames, height, width, 3] or [height, width, 3]; a `Clip`; or a list of parts to play one after the
            other, each a path or `{"path": ..., "start": ..., "end": ...}`.
        count: The most frames to return.
        size: The (height, width) to stretch them to. None keeps the size that a player shows.
        start: Where the window begins, in seconds. Times and the duration stay those of the whole video.
        end: Where the window ends.
        times: The second at which each frame of an array, a folder or a list of images appears.
        reader: "pyav", or "decord" for the files on which its times are right.

    Raises:
        OSError: The file is missing or unreadable.
        ValueError: It holds no video, or an argument is out of range.
    """
    size = checked_size(size)
    return stream_frames(source, count, size=size, start=start, end=end, times=times, reader=reader, ahead=0).clip()


def stream_frames(
    source: Source,
    count: int,
    *,
    size: Size | Callable[[Size], Size] | None = None,
    start: float | None = None,
    end: float | None = None,
    times: Times | None = None,
    reader: str = "pyav",
    ahead: int = 16,
) -> FrameStream:
    """The frames of `read_frames`, one at a time. Inside the stream's `with` block, a thread keeps `ahead` ready.

    `size` may be a function of the size that a player shows.
    """
    count, size = checked_count(count), size if callable(size) else checked_size(size)
    start_s, end_s = checked_window(start, end)
    reel = open_reel(source, times=times, reader=reader)
    if start_s >= reel.duration:
        raise ValueError(f"{reel.name}: start is {start_s:g} s, but the video ends at {reel.duration:g} s")
    if end_s <= reel.times[0]:
        raise ValueError(f"{reel.name}: end is {end_s:g} s, but the first frame appears at {reel.times[0]:g} s")
    end_s, size = min(end_s, reel.duration), size(reel.size) if callable(size) else size
    return FrameStream(
        reel, lambda shown: spread_evenly(shown, count, start_s, end_s, presampled=reel.presampled), size, ahead
    )


def read_at(
    source: Source, moments: Times, *, size: Size | Callable[[Size], Size] | None = None, times: Times | None = None
) -> Clip:
    """Read the frame on screen at each moment: one for each, in the order given, with the frame's own time.

    Moments before the first frame give the first, and moments after the last give the last.
    """
    moments_s, size = checked_times("moments", moments), size if callable(size) else checked_size(size)
    checked_count(len(moments_s))
    reel = open_reel(source, times=times)
    return frames_at(reel, moments_s, size(reel.size) if callable(size) else size)


def frames_at(reel: Reel, moments_s: Seconds, size: Size | None) -> Clip:
    """`read_at`, on a source that is open."""
    each_once = FrameStream(reel, lambda shown: np.unique(on_screen(shown, moments_s)), size)
    clip = each_once.clip()
    places = on_screen(clip.times, moments_s)
    if np.array_equal(places, np.arange(len(clip.times))):
        return clip
    check_clip_size(reel.name, len(places), each_once.size)
    return Clip(clip.frames[places], clip.times[places], clip.duration)


def frame_times(source: Source, *, times: Times | None = None) -> Seconds:
    """The second at which every frame appears."""
    return tell(open_reel(source, times=times)).times.copy()


def probe(source: Source, *, times: Times | None = None) -> VideoInfo:
    """Measure any source that `read_frames` takes, from its packets and not from its header's claims."""
    reel = tell(open_reel(source, times=times))
    return VideoInfo(duration=reel.duration, frame_count=len(reel.times), width=reel.size[1], height=reel.size[0])
