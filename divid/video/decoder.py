"""Decoding chosen packets of a video, and as few others as possible."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, Self, TypeVar

import av
import numpy as np
from av.packet import PacketSideData
from av.video.frame import PictureType, VideoFrame
from av.video.stream import VideoStream

from divid.video.container import decoder_of, numbered, only_stream, open_container, packets_of
from divid.video.index import Index, spoiled_by
from divid.video.local import LocalFile
from divid.video.packets import DAMAGED, UNKNOWN
from divid.video.types import Indices

T = TypeVar("T")

_SEEKABLE_FORMATS = ("mov", "matroska")
_WORTH_A_SEEK = 64  # Packets.


@dataclass
class Run:
    """Packets to decode, in rising order, that share the keyframe `index.keys[key]`."""

    key: int
    wanted: list[int]


@dataclass
class Outcome(Generic[T]):
    """Every wanted packet of a run is in one of these."""

    found: dict[int, T] = field(default_factory=dict)
    empty: set[int] = field(default_factory=set)  # They hold no frame of their own: a second field, a hidden reference.
    damaged: set[int] = field(default_factory=set)


def plan(index: Index, packets: Indices) -> list[Run]:
    """Group packets by the keyframe that they need."""
    packets = np.sort(packets)
    keys = np.searchsorted(index.keys, packets, side="right") - 1
    # In an open GOP, a B-frame that is shown before its keyframe needs the previous one too.
    keys = np.maximum(keys - (index.packet_times[packets] < index.packet_times[index.keys[keys]]), 0)
    runs: list[Run] = []
    for key, packet in zip(keys.tolist(), packets.tolist(), strict=True):
        if not runs or index.keys[key] > runs[-1].wanted[-1]:
            runs.append(Run(key, []))
        runs[-1].key = min(runs[-1].key, key)
        runs[-1].wanted.append(packet)
    return runs


class Decoder:
    """One open file and its decoder. Not for sharing by threads."""

    def __init__(self, file: LocalFile, index: Index) -> None:
        self._file, self._index = file, index
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    def decode(self, run: Run, convert: Callable[[VideoFrame], T]) -> Outcome[T]:
        """Decode a run's packets, beginning further back if its keyframe turns out not to be enough."""
        key, step = run.key, 1
        while True:
            outcome, whole_from_s = self._play(int(self._index.keys[key]), run.wanted, convert)
            missing = set(run.wanted) - outcome.found.keys() - outcome.damaged
            if key == 0 or all(self._index.packet_times[packet] > whole_from_s for packet in missing):
                outcome.empty |= missing
                return outcome
            key, step = max(key - step, 0), 2 * step  # Intra refresh, or a container that marks false keyframes.

    def _play(self, first: int, wanted: list[int], convert: Callable[[VideoFrame], T]) -> tuple[Outcome[T], float]:
        """Decode from packet `first`. Also gives the time from which the decoder's pictures were whole."""
        times, decoder = self._index.packet_times, self._codec
        outcome: Outcome[T] = Outcome()
        targets, whole_from_s = set(wanted), np.inf
        unanswered: set[int] = set()

        def blame(packet: int) -> None:
            # The keyframe's leading B-frames lack their references, and nothing that is wanted needs them.
            if packet not in outcome.damaged and not times[packet] < times[first]:
                outcome.damaged.update(spoiled_by(packet, self._index.keys, times).tolist())

        def send(number: int, packet: "av.Packet[Any] | None") -> None:
            nonlocal whole_from_s
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                return blame(number)
            for frame in frames:
                if (source := frame.pts) is None:
                    continue
                unanswered.discard(source)
                if frame.key_frame or frame.pict_type == PictureType.I or self._hides_partial_frames:
                    whole_from_s = min(whole_from_s, times[source])
                if frame.is_corrupt:
                    blame(source)
                elif source in targets and (times[source] >= whole_from_s or first == self._index.keys[0]):
                    outcome.found[source] = convert(frame)

        last = min(wanted[-1] + self._interlaced, len(times) - 1)  # A second field may have a packet of its own.
        self._go_to(first)
        for number in range(first, last + 1):
            packet = self._next()
            if self._index.table["flags"][number] & DAMAGED:
                continue
            while self._carried:
                kind, side_data = self._carried.popitem()
                if not packet.has_sidedata(kind):
                    packet.set_sidedata(side_data)
            skip = self._can_skip and number not in targets
            decoder.skip_frame = "NONREF" if skip else "DEFAULT"
            if not skip:
                unanswered.add(number)
            send(number, numbered(packet, number))
        send(last, None)
        decoder.flush_buffers()

        outcome.found = {packet: value for packet, value in outcome.found.items() if packet not in outcome.damaged}
        outcome.empty = {packet for packet in unanswered if times[packet] > whole_from_s} - outcome.damaged
        return outcome, whole_from_s

    def _open(self) -> None:
        self._stack.close()
        self._container = self._stack.enter_context(open_container(self._file))
        self.stream = stream = only_stream(self._container, self._index.stream_index)
        self._codec = decoder_of(stream)
        self._interlaced = stream.codec_context.field_order > 1  # AV_FIELD_PROGRESSIVE
        self._can_skip = not self._interlaced and _can_skip_unreferenced(stream, self._index.format)
        self._hides_partial_frames = stream.codec.canonical_name == "h264"
        self._packets: Iterator[av.Packet[Any]] = packets_of(self._container, [stream])
        self._position = 0
        self._carried: dict[Any, PacketSideData] = {}

    def _next(self) -> "av.Packet[Any]":
        packet = next(self._packets, None)
        if packet is None or (packet.pos or 0) != self._index.table["position"][self._position]:
            raise ValueError(f"{self._file.name}: changed while it was being read; wait until it is complete")
        self._position += 1
        return packet

    def _pass_over(self, packet: "av.Packet[Any]") -> None:
        """Keep what a packet that is not decoded says about those after it."""
        for kind in ("new_extradata", "palette"):
            if packet.has_sidedata(kind):
                self._carried[kind] = packet.get_sidedata(kind)

    def _go_to(self, number: int) -> None:
        """Make `number` the next packet."""
        if not 0 <= number - self._position < _WORTH_A_SEEK and self._index.format in _SEEKABLE_FORMATS:
            self._seek(number)
        if self._position > number:
            self._open()
        while self._position < number:
            self._pass_over(self._next())

    def _seek(self, number: int) -> None:
        """Seek to the keyframe or before it. Where a seek lands is looked up by byte position, never assumed."""
        table = self._index.table
        self._position = len(table)  # Lost, unless found below.
        if table["pts"][number] == UNKNOWN:
            return
        try:
            self._container.seek(int(table["pts"][number]), stream=self.stream)
            packets = packets_of(self._container, [self.stream])
            landed = next(packets)
        except (av.FFmpegError, StopIteration):
            return
        # An edit list may play the same bytes twice.
        matches = np.flatnonzero((table["position"] == landed.pos) & (table["pts"] == landed.pts))
        if len(matches) == 1:
            self._position, self._packets = int(matches[0]), chain([landed], packets)


def _can_skip_unreferenced(stream: VideoStream, kind: str) -> bool:
    """Whether the frames that FFmpeg calls non-reference are truly needed by no other."""
    codec, setup = stream.codec.canonical_name, stream.codec_context.extradata or b""
    if codec == "hevc":  # There the mark holds only within a temporal layer, so the hvcC box must state just one.
        return len(setup) > 21 and setup[0] == 1 and setup[21] >> 3 & 7 == 1
    return codec in ("h264", "mpeg1video", "mpeg2video") or (codec == "mpeg4" and kind != "avi")
