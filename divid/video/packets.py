"""One pass over a file's packets, with no decoding."""

from array import array
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from divid.video.arguments import check_frame_count
from divid.video.container import format_of, packets_of, video_streams
from divid.video.damage import (
    before_holes,
    before_joins,
    boxes_are_whole,
    is_fragmented,
    promised_duration,
    restore_avi_clock,
)
from divid.video.local import LocalFile

UNKNOWN = -(2**63)  # FFmpeg's AV_NOPTS_VALUE.
KEY, HIDDEN, DAMAGED, _ENDS_IN_ZERO = 1, 2, 4, 8
# One row a packet, in decoding order. Times are in ticks of the stream's time base.
_FIELDS = ("pts", "dts", "length", "position", "flags")
ROW = np.dtype([(field, np.int64) for field in _FIELDS])

_ZEROS = bytes(16)  # What an unfinished download or a bad sector leaves; no packet of these codecs begins so.
_NEVER_ZERO = ("h264", "hevc", "av1", "vp8", "vp9", "mpeg4", "mjpeg")
_OVERHEAD = 128  # More bytes than lie between two packets of a sound Matroska or FLV file.


@dataclass(frozen=True)
class Packets:
    """The video stream and its table of `ROW`s."""

    stream: VideoStream
    table: np.ndarray
    cut: bool  # The data stops early.
    promised_s: float | None  # What the header says, if that is how it shows.


def scan(file: LocalFile, container: InputContainer) -> Packets:
    """List the packets of the stream that a player would show."""
    candidates, kind = video_streams(file.name, container), format_of(container)
    rows = {stream.index: array("q") for stream in candidates}
    never_zero = {stream.index for stream in candidates if stream.codec.canonical_name in _NEVER_ZERO}
    # MP4 lists every packet in its header. Elsewhere only the other streams can tell a short video from a cut file.
    streams = list(candidates if kind == "mov" else container.streams)
    for stream in container.streams:
        stream.discard = Discard.default if stream in streams else Discard.all

    ends: dict[int, int] = {}
    next_byte, resumes_at, failed = 0, [], False
    try:
        for packet in packets_of(container, streams):
            index, pts, dts, position = packet.stream_index, packet.pts, packet.dts, packet.pos or 0
            length = packet.duration or 0
            ends[index] = max(ends.get(index, UNKNOWN), (pts or dts or 0) + length)
            if kind in ("matroska", "flv"):
                if 0 < next_byte < position - _OVERHEAD:
                    resumes_at.append(position)
                next_byte = max(next_byte, position) + packet.size + sum(s.data_size for s in packet.iter_sidedata())
            if index in rows:
                flags = KEY * packet.is_keyframe | HIDDEN * packet.is_discard | DAMAGED * packet.is_corrupt
                if index in never_zero:
                    data = memoryview(packet)
                    flags |= DAMAGED * (data[:16] == _ZEROS) | _ENDS_IN_ZERO * (data[-1] == 0)
                rows[index].extend((_known(pts), _known(dts), length, position, flags))
                check_frame_count(file.name, len(rows[index]) // len(_FIELDS))
    except av.FFmpegError:
        failed = True

    def rank(stream: VideoStream) -> tuple[bool, bool, int]:
        count = len(rows[stream.index]) // len(_FIELDS)  # One packet is a thumbnail, however it is marked.
        return count > 1, bool(stream.disposition & Disposition.default), stream.width * stream.height * count

    video = max(candidates, key=rank)
    if not rows[video.index]:
        raise ValueError(f"{file.name}: the video stream has no frames; the file is empty or cut off")
    table = np.frombuffer(rows[video.index], ROW)
    marks = table["flags"]
    if kind == "mpegts":
        marks[before_joins(table, np.flatnonzero(marks & KEY), video)] &= ~DAMAGED
    # A stretch of zeros seldom begins exactly at a packet, and a decoder may not notice a zeroed tail.
    marks[:-1][(marks[:-1] & _ENDS_IN_ZERO != 0) & (marks[1:] & DAMAGED != 0)] |= DAMAGED
    marks[restore_avi_clock(table, video) if kind == "avi" else before_holes(table, resumes_at)] |= DAMAGED
    if kind == "avi":
        ends[video.index] = int(table["dts"][-1] + table["length"][-1])

    promised_s = promised_duration(container, video, len(table), ends)
    cut = failed or promised_s is not None or (is_fragmented(container, video) and not boxes_are_whole(file))
    return Packets(video, table, cut, promised_s)


def _known(ticks: int | None) -> int:
    return UNKNOWN if ticks is None else ticks
