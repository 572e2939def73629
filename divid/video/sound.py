"""A file's sound track and its embedded subtitles, on the clock of its pictures."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition

from divid.video.container import format_of, open_container, packets_of
from divid.video.damage import NEW_CLOCK_S
from divid.video.local import LocalFile
from divid.video.types import Samples

_GAP_S = 0.1  # Where the stamps run ahead of the samples by more, something is missing.


def has_sound(file: LocalFile) -> bool:
    with open_container(file) as container:
        return bool(container.streams.audio)


def sound(
    file: LocalFile, rate: int, notes: list[str], start: float, end: float, layout: str = "mono"
) -> Iterator[Samples]:
    """The sound from `start` to `end`, in pieces. Gaps are silent, and damage is added to `notes`."""
    with open_container(file) as container:
        stream, position = _only(container, list(container.streams.audio)), round(start * rate)
        if stream.codec_context is None:
            notes.append(f"{file.name}: PyAV has no decoder for its sound track, so nothing is heard")
            return
        zero = (container.start_time or 0) / av.time_base
        damaged = f"{file.name}: its sound track is damaged, and the parts that cannot be decoded are left out"
        joined = format_of(container) in ("mpegts", "mpeg", "flv", "live_flv")  # Their clock may begin anew.
        if start and not joined:
            with suppress(av.FFmpegError):  # Then it is read from its beginning.
                container.seek(int(max(zero + start - 1, 0) * av.time_base))
        stop, clock = round(end * rate), None  # Where the samples so far have ended.
        for time, samples in _decoded(container, stream, rate, layout):
            if samples is None:
                notes += [damaged] * (damaged not in notes)
                continue
            ahead = 0.0 if time is None else time - zero - (clock or 0) / rate
            if clock is not None and (ahead < -1 or (format_of(container).startswith("mpeg") and ahead > NEW_CLOCK_S)):
                zero, ahead = zero + ahead, 0
            clock = (clock or 0) + (round(ahead * rate) if clock is None or ahead > _GAP_S else 0)
            for first in range(position, min(clock, stop), rate):
                yield np.zeros((len(samples), min(min(clock, stop) - first, rate)), np.float32)
            if (new := samples[:, max(position - clock, 0) : max(stop - clock, 0)]).size:
                yield new
            clock += samples.shape[1]
            if (position := max(position, clock)) >= stop:
                break


def embedded_subtitles(file: LocalFile) -> list[tuple[float, float, str]]:
    """The start, end and text of each cue. Subtitles that are pictures, or only for foreign speech, do not count."""
    with open_container(file) as container:
        streams = [
            stream
            for stream in container.streams.subtitles
            if stream.codec_context is not None
            and stream.codec.text_sub
            and not stream.disposition & Disposition.forced
        ]
        if not streams:
            return []
        stream, zero, cues = _only(container, streams), (container.start_time or 0) / av.time_base, []
        for packet in (packet for packet in packets_of(container, [stream]) if packet.pts is not None):
            start = float(packet.pts * stream.time_base) - zero
            with suppress(av.FFmpegError):  # One damaged cue does not cost the others.
                words = b" ".join(part.dialogue for part in stream.decode(packet)).decode(errors="replace")
                cues.append((start, start + float((packet.duration or 0) * stream.time_base), words))
        return cues


def _only(container: InputContainer, streams: list[Any]) -> Any:
    """The one that a player would take. All other streams are passed over."""
    chosen = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    for stream in container.streams:
        stream.discard = Discard.default if stream is chosen else Discard.all
    return chosen


def _decoded(
    container: InputContainer, stream: Any, rate: int, layout: str
) -> Iterator[tuple[float | None, Samples | None]]:
    """Each frame's time and samples. Damage has neither."""
    resamplers = dict[object, av.AudioResampler]()
    try:
        for packet in packets_of(container, [stream]):
            try:
                for frame in stream.decode(packet):
                    kind = frame.format.name, frame.layout.name, frame.sample_rate  # A broadcast may change these.
                    if kind not in resamplers:
                        resamplers[kind] = av.AudioResampler("fltp", layout, rate)
                    time, frame.pts = frame.time, None
                    if parts := [part.to_ndarray() for part in resamplers[kind].resample(frame)]:
                        yield time, np.nan_to_num(np.concatenate(parts, axis=1)).clip(-1, 1)
            except (av.FFmpegError, ValueError):
                yield None, None
    except av.FFmpegError:
        yield None, None
