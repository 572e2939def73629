"""A video's index: which frames a player shows, when, and which packets each one needs."""

from dataclasses import dataclass

import numpy as np

from divid.video.clock import packet_times
from divid.video.container import format_of, open_container, video_streams
from divid.video.local import LocalFile
from divid.video.packets import DAMAGED, HIDDEN, KEY, Packets, scan
from divid.video.sampling import TOLERANCE_S
from divid.video.types import Indices, Seconds


@dataclass(frozen=True, eq=False)
class Index:
    """Packets are numbered in decoding order, and frames in the order shown."""

    format: str
    codec: str
    video_streams: int
    other_streams: int  # Those of them that are videos too, and not cover art.
    stream_index: int
    table: np.ndarray  # A row a packet.
    packet_times: Seconds
    keys: Indices  # The packets at which decoding can begin.
    packet_of_frame: Indices
    duration: float
    notes: tuple[str, ...]  # What the user must be told about this file.


def spoiled_by(packet: int, keys: Indices, times: Seconds) -> Indices:
    """The packets that may depend on this one: up to the next keyframe, and that keyframe's leading B-frames."""
    stops = [*keys[np.searchsorted(keys, packet, side="right") :][:2], len(times), len(times)]
    following = np.arange(stops[0], stops[1])
    leading = following[times[following] < times[stops[0]]] if len(following) else following
    return np.concatenate([np.arange(packet, stops[0]), leading])


def build_index(file: LocalFile) -> Index:
    """Read every packet of the file once."""
    notes: list[str] = []
    with open_container(file) as container:
        packets = scan(file, container)
        times = packet_times(file, container, packets, notes)
        flags = packets.table["flags"]
        keys = np.flatnonzero((flags & (KEY | DAMAGED) == KEY) & ~np.isnan(times))
        if not (flags & KEY).any():
            keys = np.zeros(1, np.intp)

        listed = (flags & HIDDEN == 0) & (times >= -TOLERANCE_S)
        shown = listed.copy()
        if len(keys):  # A recording may begin between two keyframes.
            shown[: keys[0]] = False
            shown &= times >= times[keys[0]]
        damaged = np.flatnonzero(flags & DAMAGED)
        for packet in damaged[np.unique(np.searchsorted(keys, damaged), return_index=True)[1]]:
            shown[spoiled_by(packet, keys, times)] = False
        if not len(keys) or not shown.any():
            raise ValueError(f"{file.name}: no frame can be decoded; the file is damaged or cut off")

        order = np.flatnonzero(shown)
        order = order[np.argsort(times[order], kind="stable")]
        order = order[np.diff(times[order], append=np.inf) > 2 * TOLERANCE_S]  # Of equal times, the last is seen.
        duration = float(times[order[-1]]) + _last_length_s(packets, times, order)

        if packets.cut:
            promised_s = packets.promised_s or 0
            promise = f" of the {promised_s:.2f} s in its header" if promised_s > duration else ""
            notes.append(f"is cut off or damaged; only the first {duration:.2f} s{promise} can be read")
        elif len(damaged):
            notes.append(damage_note(times[damaged]))
        return Index(
            format=format_of(container),
            codec=packets.stream.codec.canonical_name,
            video_streams=len(container.streams.video),
            other_streams=len(video_streams(file.name, container)) - 1,
            stream_index=packets.stream.index,
            table=packets.table,
            packet_times=times,
            keys=keys,
            packet_of_frame=order,
            duration=duration,
            notes=tuple(notes),
        )


def damage_note(times: Seconds) -> str:
    """Tell of damage to the packets with these times."""
    known = times[~np.isnan(times)]
    where = f" from {known.min():.2f} s" if len(known) else ""
    return f"is damaged{where}; frames that cannot be decoded are left out"


def _last_length_s(packets: Packets, times: Seconds, order: Indices) -> float:
    """How long the last frame stays on screen."""
    stream = packets.stream
    assert stream.time_base is not None
    stated_s = float(int(packets.table["length"][order[-1]]) * stream.time_base)
    if stated_s > 0:
        return stated_s
    if len(order) > 1:
        return float(np.median(np.diff(times[order])))
    return float(1 / (stream.guessed_rate or 25))
