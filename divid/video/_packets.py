"""One pass over a file's packets, with no decoding: their timestamps, and signs of a cut or damage."""

from array import array
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from ._container import format_of, packets_of, video_streams
from ._limits import MAX_VIDEO_FRAMES

UNKNOWN = -(2**63)  # FFmpeg's AV_NOPTS_VALUE.
KEY, HIDDEN, DAMAGED = 1, 2, 4
# One row a packet, in decoding order. Times are in ticks of the stream's time base.
ROW = np.dtype([(field, np.int64) for field in ("pts", "dts", "length", "position", "flags")])

_ZEROS = bytes(16)  # What an unfinished download or a bad sector leaves; no packet of these codecs begins so.
_NEVER_ZERO = ("h264", "hevc", "av1", "vp8", "vp9", "mpeg4", "mjpeg")
_MATROSKA_OVERHEAD = 128  # More bytes than lie between two sound blocks.
_SLACK_S = 0.5  # How far a sound file's header may overstate its duration.


@dataclass(frozen=True)
class Packets:
    """The video stream, its table of `ROW`s, and what the header promised if the data stops short of that."""

    stream: VideoStream
    table: np.ndarray
    promised_s: float | None


def scan(name: str, container: InputContainer) -> Packets:
    """List the packets of the stream that a player would show."""
    candidates = video_streams(name, container)
    rows = {stream.index: array("q") for stream in candidates}
    zeros_are_damage = {stream.index for stream in candidates if stream.codec.canonical_name in _NEVER_ZERO}
    # MP4 lists every packet in its header. Elsewhere only the other streams can tell a short video from a cut file.
    kind = format_of(container)
    streams = list(candidates if kind == "mov" else container.streams)
    for stream in container.streams:
        stream.discard = Discard.default if stream in streams else Discard.all

    ends: dict[int, int] = {}
    next_byte, holes = 0, []
    try:
        for packet in packets_of(container, streams):
            index, pts, dts, position = packet.stream_index, packet.pts, packet.dts, packet.pos or 0
            length = packet.duration or 0
            ends[index] = max(ends.get(index, UNKNOWN), (pts or dts or 0) + length)
            if kind == "matroska":  # Its demuxer steps over damage in silence.
                if 0 < next_byte < position - _MATROSKA_OVERHEAD:
                    holes.append((next_byte, position))
                side_bytes = sum(side.data_size for side in packet.iter_sidedata())
                next_byte = max(next_byte, position) + packet.size + side_bytes
            if index in rows:
                damaged = packet.is_corrupt or (index in zeros_are_damage and memoryview(packet)[:16] == _ZEROS)
                flags = KEY * packet.is_keyframe | HIDDEN * packet.is_discard | DAMAGED * damaged
                rows[index].extend((_known(pts), _known(dts), length, position, flags))
                if len(rows[index]) > MAX_VIDEO_FRAMES * len(ROW):
                    raise ValueError(f"{name}: is over the limit of {MAX_VIDEO_FRAMES:,} frames; split it")
        stopped = False
    except av.FFmpegError:
        stopped = True

    def rank(stream: VideoStream) -> tuple[bool, bool, int]:
        count = len(rows[stream.index]) // len(ROW)  # One packet is a thumbnail, however it is marked.
        return count > 1, bool(stream.disposition & Disposition.default), stream.width * stream.height * count

    video = max(candidates, key=rank)
    table = np.frombuffer(rows[video.index], ROW)
    if not len(table):
        raise ValueError(f"{name}: the video stream has no frames; the file is empty or cut off")
    _mark_holes(table, holes)
    promised_s = _broken_promise(container, video, len(table), ends)
    return Packets(video, table, 0.0 if stopped and promised_s is None else promised_s)


def _known(ticks: int | None) -> int:
    return UNKNOWN if ticks is None else ticks


def _mark_holes(table: np.ndarray, holes: list[tuple[int, int]]) -> None:
    """Where both bytes and time are missing, blame the packet before the hole, and the one after if it needs it."""
    for _, end in holes:
        after = int(np.searchsorted(table["position"], end))
        if 0 < after < len(table):
            near = table["pts"][max(after - 16, 0) : after + 16]
            gap = table["pts"][after : after + 16].min() - table["pts"][max(after - 16, 0) : after].max()
            if gap > 2.5 * np.median(np.diff(np.sort(near))):
                table["flags"][after - 1] |= DAMAGED


def _broken_promise(container: InputContainer, video: VideoStream, count: int, ends: dict[int, int]) -> float | None:
    """The duration in the header, if the packets fall short of it."""
    assert video.time_base is not None
    kind = format_of(container)
    if kind == "mov":
        return float((video.duration or 0) * video.time_base) if count < len(video.index_entries) else None
    if kind == "avi":  # FFmpeg shortens a cut AVI's duration, but keeps the header's count of ticks.
        promised_s, found_s = (float(ticks * video.time_base) for ticks in (video.frames, ends[video.index]))
    elif kind in ("matroska", "flv", "asf", "mxf", "rm") and container.duration:
        promised_s = container.duration / av.time_base
        found_s = max(float(end * (container.streams[index].time_base or 0)) for index, end in ends.items())
    else:
        return None
    return promised_s if found_s < promised_s - _SLACK_S else None
