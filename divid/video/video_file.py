"""A video file, read with PyAV."""

import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache
from itertools import islice
from queue import SimpleQueue

import numpy as np

from divid.video.arguments import check_frame_size
from divid.video.decoder import Decoder, Outcome, Run, plan
from divid.video.index import Index, build_index, damage_note
from divid.video.local import LocalFile
from divid.video.picture import FrameConverter, Orientation, shown_size
from divid.video.types import Indices, Pictures, Pixels, Size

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
        self.told: list[str] = []
        self.lost = np.zeros(len(self.times), bool)
        check_frame_size(self.name, self.size)
        self.notes = [f"{self.name}: {note}" for note in self.index.notes]
        self._found_damage = False

    def note_other_streams(self) -> None:
        """Tell of further videos in the file, such as a dashcam's rear view."""
        if others := self.index.other_streams:
            told = f"has {others + 1} video streams, and all but stream {self.index.stream_index} are left out"
            self.notes.append(f"{self.name}: {told}; copy each into a file of its own with ffmpeg -map")

    def pictures(self, frames: Indices, size: Size) -> Pictures:
        """Decode these frames. They come a GOP at a time, because its later packets can show damage to them."""
        packets = self.index.packet_of_frame[frames]
        frame_of_packet = dict(zip(packets.tolist(), frames.tolist(), strict=True))
        with closing(self._decode(plan(self.index, packets), size)) as outcomes:
            for outcome in outcomes:
                if lost := [*outcome.damaged, *outcome.empty]:
                    self.lost |= np.isin(self.index.packet_of_frame, lost)
                if outcome.damaged and not self._found_damage:
                    self._found_damage = True
                    self.notes.append(f"{self.name}: {damage_note(self.index.packet_times[list(outcome.damaged)])}")
                for packet in sorted(outcome.found, key=frame_of_packet.__getitem__):
                    yield frame_of_packet[packet], outcome.found.pop(packet)

    def _decode(self, runs: list[Run], size: Size) -> Generator[Outcome[Pixels], None, None]:
        """Each run's outcome, in order."""
        pixels = sum(run.wanted[-1] - int(self.index.keys[run.key]) + 1 for run in runs) * self.size[0] * self.size[1]
        threads = max(min(_thread_limit(), len(runs), pixels // _PIXELS_PER_THREAD), 1)
        idle: SimpleQueue[tuple[Decoder, FrameConverter]] = SimpleQueue()

        def decode(run: Run) -> Outcome[Pixels]:
            decoder, converter = idle.get()
            try:
                return decoder.decode(run, converter)
            finally:
                idle.put((decoder, converter))

        with ExitStack() as held:
            for _ in range(threads):
                idle.put((held.enter_context(Decoder(self.file, self.index)), FrameConverter(size, self.orientation)))
            if threads == 1:
                yield from map(decode, runs)
                return
            pool = ThreadPoolExecutor(threads)
            held.callback(pool.shutdown, cancel_futures=True)  # After Ctrl-C or an error, each thread ends its run.
            jobs = (pool.submit(decode, run) for run in runs)
            begun = deque(islice(jobs, 2 * threads))
            while begun:
                yield begun.popleft().result()
                begun.extend(islice(jobs, 1))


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
