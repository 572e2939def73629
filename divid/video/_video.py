"""A video file, read with PyAV."""

import os
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

import numpy as np

from ._decoder import Decoder, Outcome, Run, plan
from ._index import Index, build_index, damage_note
from ._limits import check_frame_size
from ._local import LocalFile
from ._picture import Orientation, Painter, shown_size
from ._types import Indices, Pixels, Size

_MAX_THREADS = 8
_PIXELS_PER_THREAD = 2**25  # Less decoding than this does not repay opening the file again.


class Video:
    """Frames come from an index of the packets. Separate GOPs are decoded on separate threads."""

    presampled = False

    def __init__(self, file: LocalFile) -> None:
        self.file, self.name = file, file.name
        self.index, self.size, self.orientation = (_inspect if isinstance(file.content, bytes) else remembered)(file)
        self.times = np.maximum(self.index.packet_times[self.index.packet_of_frame], 0)
        self.duration = self.index.duration
        self.lost = np.zeros(len(self.times), bool)
        check_frame_size(self.name, self.size)
        self._told_of_damage = False
        for note in self.index.notes:
            warnings.warn(f"{self.name}: {note}", stacklevel=2)

    def pictures(self, frames: Indices, size: Size) -> Iterator[tuple[int, Pixels]]:
        """Decode these frames."""
        packets = self.index.packet_of_frame[frames]
        frame_of_packet = dict(zip(packets.tolist(), frames.tolist(), strict=True))
        outcomes = self._decode(plan(self.index, packets), size)
        damaged = [packet for outcome in outcomes for packet in outcome.damaged]
        empty = [packet for outcome in outcomes for packet in outcome.empty]
        self.lost |= np.isin(self.index.packet_of_frame, damaged + empty)
        if damaged and not self._told_of_damage:
            warnings.warn(f"{self.name}: {damage_note(self.index.packet_times[damaged])}", stacklevel=2)
            self._told_of_damage = True
        for outcome in outcomes:
            for packet, picture in outcome.found.items():
                yield frame_of_packet[packet], picture

    def _decode(self, runs: list[Run], size: Size) -> list[Outcome[Pixels]]:
        waiting = deque(runs)

        def work() -> list[Outcome[Pixels]]:
            painter, outcomes = Painter(size, self.orientation), []
            with Decoder(self.file, self.index) as decoder:
                while run := _take(waiting):
                    outcomes.append(decoder.decode(run, painter))
            return outcomes

        pixels = sum(run.wanted[-1] - int(self.index.keys[run.key]) + 1 for run in runs) * self.size[0] * self.size[1]
        threads = min(_thread_limit(), len(runs), pixels // _PIXELS_PER_THREAD)
        if threads <= 1:
            return work()
        with ThreadPoolExecutor(threads) as pool:
            try:
                return [outcome for job in [pool.submit(work) for _ in range(threads)] for outcome in job.result()]
            finally:
                waiting.clear()  # After Ctrl-C or an error, each thread stops at the end of its run.


def _take(waiting: deque[Run]) -> Run | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _thread_limit() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked) if asked.isdecimal() else cores, cores, _MAX_THREADS)


def _inspect(file: LocalFile) -> tuple[Index, Size, Orientation]:
    """Index the file, and look at an early keyframe, because PyAV shows the display matrix only on a frame."""
    index = build_index(file)
    with Decoder(file, index) as decoder:
        aspect = decoder.stream.sample_aspect_ratio
        for power in range(len(index.keys).bit_length() + 1):  # Ever longer strides, past any damage.
            key = min(2**power, len(index.keys)) - 1
            run = Run(key, [int(index.keys[key])])
            for size, orientation in decoder.decode(
                run, lambda f: (shown_size(f, aspect), Orientation.of(f))
            ).found.values():
                return index, size, orientation
    raise ValueError(f"{file.name}: no frame can be decoded; the file is damaged or encrypted")


remembered = lru_cache(maxsize=8)(_inspect)  # A probe is often followed by reads. A changed file is a new key.
