"""From a stream's timestamps to the second at which a player shows each packet."""

from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from divid.video.container import BARE_FORMATS, format_of, numbered, only_stream, open_container, packets_of
from divid.video.damage import NEW_CLOCK_S
from divid.video.local import LocalFile
from divid.video.packets import DAMAGED, UNKNOWN, Packets
from divid.video.types import Indices, Seconds

_RESTARTING_FORMATS = ("mpegts", "mpeg", "flv", "live_flv")  # Recordings in these are joined byte for byte.
_TRIAL_PACKETS = 48


def packet_times(file: LocalFile, container: InputContainer, packets: Packets, notes: list[str]) -> Seconds:
    """When each packet is shown, or NaN if it holds no frame. Guesses are added to `notes`."""
    stream, table, kind = packets.stream, packets.table, format_of(container)
    assert stream.time_base is not None
    pts, dts = (np.where(table[field] == UNKNOWN, np.nan, table[field]) for field in ("pts", "dts"))
    zero = _zero(container, stream)

    counted = True  # The stamps are only a count of packets, in decoding order.
    if kind in BARE_FORMATS:
        rate = stream.codec_context.framerate or stream.guessed_rate or 25
        notes.append(f"has no timestamps, so its times assume {float(rate):g} frames a second")
        pts = dts = np.arange(len(table)) * float(1 / (rate * stream.time_base))
        zero = 0
    elif kind == "avi":  # It stores only the order of decoding; FFmpeg invents the rest.
        pts = dts = _filled(dts, table["length"])
    elif kind == "mpeg" and _slips(dts, table["length"]):
        dts = dts[0] + np.cumsum(table["length"]) - table["length"]
    else:
        counted = False

    if kind in _RESTARTING_FORMATS:
        limit = float(NEW_CLOCK_S / stream.time_base) if kind.startswith("mpeg") else np.inf
        shift = _clock_shifts(pts, _filled(dts, table["length"]), limit)
        if shift.any():
            notes.append("its clock jumps, as in joined recordings; the pieces are played one after the other")
        pts, dts = pts + shift, dts + shift

    if not stream.codec_context.has_b_frames:
        pts = _filled(np.where(np.isnan(pts), dts, pts), table["length"])
    elif counted or not _tells_the_order(file, stream, kind, pts):
        # The stamps still give the rhythm: the nth frame out of the decoder takes the nth of them.
        rhythm = pts if kind == "matroska" else _filled(dts, table["length"])
        first = rhythm.min() if stream.start_time is None or np.isnan(pts).all() else np.nanmin(pts)
        order = np.fromiter(dict.fromkeys(_display_order(file, stream.index)), np.intp)
        holes_before = np.cumsum(table["flags"] & DAMAGED)
        order = order[np.argsort(holes_before[order], kind="stable")]  # No frame may cross a hole.
        pts = np.full(len(table), np.nan)
        pts[order] = np.sort(rhythm[order]) - rhythm.min() + first
    return (pts - zero) * stream.time_base.numerator / stream.time_base.denominator


def _zero(container: InputContainer, stream: VideoStream) -> float:
    """The container's start, in the stream's ticks."""
    assert stream.time_base is not None
    microsecond = float(1 / (av.time_base * stream.time_base))
    zero = (container.start_time or 0) * microsecond
    starts_it = stream.start_time is not None and abs(stream.start_time - zero) <= microsecond
    return (stream.start_time or 0) if starts_it else zero  # The container's figure is rounded.


def _filled(ticks: Seconds, lengths: Indices) -> Seconds:
    """Fill each missing stamp by adding packet lengths to the last known one."""
    missing = np.isnan(ticks)
    if not missing.any():
        return ticks
    elapsed = np.cumsum(lengths) - lengths
    if missing.all():
        return elapsed.astype(np.float64)
    anchor = np.maximum.accumulate(np.where(missing, np.argmin(missing), np.arange(len(ticks))))
    return ticks[anchor] + elapsed - elapsed[anchor]


def _slips(dts: Seconds, lengths: Indices) -> bool:
    """Whether a clock steps back but stays within a few frames of a count.

    MPEG-PS stamps blocks of bytes, and where frames are tiny FFmpeg gives some stamps to the wrong frame.
    """
    drift = dts - dts[0] - (np.cumsum(lengths) - lengths)
    return bool((np.diff(dts) < 0).any() and np.abs(drift).max() <= 4 * lengths.max())


def _clock_shifts(pts: Seconds, dts: Seconds, limit: float) -> Seconds:
    """What to add to each packet's stamps so that every piece begins where the last one ended."""
    steps = np.diff(dts)
    jumps = np.flatnonzero((steps < 0) | (steps > limit)) + 1
    shifts = np.zeros(len(dts))
    shown = np.where(np.isnan(pts), dts, pts)
    for before, first, stop in zip([0, *jumps], jumps, [*jumps[1:], len(dts)], strict=False):
        length = np.median(steps[before : first - 1]) if first - before > 1 else abs(np.median(steps))
        shifts[first:stop] = shown[before:first].max() + shifts[before] + length - shown[first:stop].min()
    return shifts


def _tells_the_order(file: LocalFile, stream: VideoStream, kind: str, pts: Seconds) -> bool:
    """Whether the stamps of a stream that may have B-frames say in which order its frames are shown."""
    if np.isnan(pts).any():
        return False
    if kind in ("mov", "matroska", "flv", "mpegts") and (np.diff(pts) < 0).any():
        return True
    # A careless remux numbers the packets in decoding order. The decoder's first frames give that away.
    return bool((np.diff(pts[list(islice(_display_order(file, stream.index), _TRIAL_PACKETS))]) >= 0).all())


def _display_order(file: LocalFile, stream_index: int) -> Iterator[int]:
    """Decode from the start, and yield the number of the packet that each frame came from."""
    with open_container(file) as container:
        stream = only_stream(container, stream_index, skip_loop_filter="all", skip_idct="all")  # No pixel is used.
        decoder = stream.codec_context
        for number, packet in enumerate(packets_of(container, [stream])):
            try:
                yield from (frame.pts for frame in decoder.decode(numbered(packet, number)) if frame.pts is not None)
            except av.FFmpegError:
                yield number  # It keeps its place in time. Reading it will report the damage.
        yield from (frame.pts for frame in decoder.decode(None) if frame.pts is not None)
