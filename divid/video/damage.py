"""Finding, without decoding, the cuts and holes that FFmpeg's demuxers pass over in silence."""

import struct

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from divid.video.container import format_of
from divid.video.local import LocalFile
from divid.video.types import Indices

NEW_CLOCK_S = 10  # The ffmpeg command, too, takes a longer step of an MPEG clock for a new clock.
# How far the header of a sound file may overstate its duration, by format.
_SLACK_S = {"matroska": 0.15, "avi": 0.15, "flv": 0.5, "asf": 0.5, "mxf": 0.5, "rm": 0.5}


def is_fragmented(container: InputContainer, video: VideoStream) -> bool:
    """Whether this is an MP4 whose packets are listed piece by piece, and not all in its header."""
    return format_of(container) == "mov" and video.frames < len(video.index_entries)


def promised_duration(container: InputContainer, video: VideoStream, count: int, ends: dict[int, int]) -> float | None:
    """The seconds in the header, if the `count` packets of the video and the last tick of each stream fall short."""
    assert video.time_base is not None
    kind = format_of(container)
    if kind == "mov":
        entries = video.index_entries
        short = count < len(entries) and count < sum(entry.size > 0 for entry in entries)
        return float((video.duration or 0) * video.time_base) if short else None
    if kind == "avi":  # FFmpeg shortens a cut AVI's duration, but keeps the header's count of ticks.
        step = ends[video.index] / count  # A muxer may put empty ticks between frames, and after the last.
        promised_s, found_s = (float(ticks * video.time_base) for ticks in (video.frames, ends[video.index] + step))
    elif kind in _SLACK_S and container.duration:
        promised_s = container.duration / av.time_base
        found_s = max(float(end * (container.streams[index].time_base or 0)) for index, end in ends.items())
    else:
        return None
    return promised_s if found_s < promised_s - _SLACK_S[kind] else None


def boxes_are_whole(file: LocalFile) -> bool:
    """Whether an MP4's top-level boxes lead exactly to the end of the file."""
    with file.open() as data:
        total, offset = data.seek(0, 2), 0
        while offset + 8 <= total:
            data.seek(offset)
            size, name, large_size = struct.unpack(">I4sQ", data.read(16).ljust(16))
            size = {0: total - offset, 1: large_size}.get(size, size)
            if size < 8 or not name.rstrip().isalnum():
                return False
            offset += size
        return offset == total


def before_holes(table: np.ndarray, resumes_at: list[int]) -> list[int]:
    """The packets after which both bytes and time are missing, given the positions that follow unread bytes."""
    packets = []
    for after in np.searchsorted(table["position"], resumes_at).tolist():
        earlier, later = table["pts"][max(after - 16, 0) : after], table["pts"][after : after + 16]
        if len(earlier) and len(later):
            typical = np.median(np.diff(np.sort(np.concatenate([earlier, later]))))
            if later.min() - earlier.max() > 2.5 * typical:
                packets.append(after - 1)
    return packets


def before_joins(table: np.ndarray, keys: Indices, video: VideoStream) -> Indices:
    """The packets of an MPEG-TS file that come just before a keyframe, with no time lost in between.

    Where files were joined, the continuity counter jumps and FFmpeg calls these packets corrupt, though they are whole.
    """
    assert video.time_base is not None
    keys = keys[keys >= 2]
    steps = np.diff(table["dts"].astype(np.float64))
    if len(keys):
        keys = keys[
            (steps[keys - 1] < 1.5 * np.median(steps)) | (steps[keys - 1] > float(NEW_CLOCK_S / video.time_base))
        ]
    return np.concatenate([keys - 1, keys - 2])  # The parser may move the mark back by one.


def restore_avi_clock(table: np.ndarray, video: VideoStream) -> Indices:
    """Take the stamps from an AVI's index, and give the packets before its holes.

    FFmpeg stamps an AVI's packets by counting them, so every one after a hole would be early.
    """
    if len(table) >= len(video.index_entries):
        return np.zeros(0, np.intp)
    listed = {entry.pos + 8: entry.timestamp for entry in video.index_entries}  # The data follows an 8-byte header.
    late = np.array([listed.get(position, dts) - dts for position, dts in table[["position", "dts"]].tolist()])
    late = np.maximum.accumulate(late)
    table["dts"] += late
    return np.flatnonzero(np.diff(late))
