"""Chosen frames, one at a time, decoded ahead of whoever uses them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Self, TypeAlias

import numpy as np

from divid.video.arguments import check_clip_size
from divid.video.types import Clip, Indices, Pixels, Reel, Seconds, Size, tell

Frame: TypeAlias = tuple[float, Pixels]  # Its time, and uint8 RGB [height, width, 3].


class FrameStream:
    """Gives `(time, picture)` in time order, once. Nothing is decoded before its `with` block, or before `clip`.

    Attributes:
        times: The times of the frames that are planned. They are those that come, unless the file proves damaged.
            No more than `len(times)` ever come.
        duration: The second at which the whole video's last frame ends.
        size: Each picture's (height, width).
    """

    def __init__(self, reel: Reel, choose: Callable[[Seconds], Indices], size: Size | None, ahead: int = 0) -> None:
        self._reel, self._choose, self._ahead = reel, choose, ahead
        self.size, self.duration = size or reel.size, reel.duration
        planned = self._chosen()
        check_clip_size(reel.name, len(planned), self.size)
        self.times: Seconds = reel.times[planned]
        self._decoding = self._decode(planned)
        self._frames: Iterator[Frame] = self._decoding
        self._held = ExitStack()
        tell(self._reel)

    @property
    def warnings(self) -> list[str]:
        """The text of each warning so far. They are raised too, in the thread that iterates."""
        return self._reel.told

    def __enter__(self) -> Self:
        """Start the thread that keeps `ahead` frames ready."""
        self._held.callback(self._decoding.close)
        if self._ahead:
            thread = ThreadPoolExecutor(1, "divid-frames")
            self._held.callback(thread.shutdown, cancel_futures=True)
            ready = deque(thread.submit(next, self._decoding, None) for _ in range(self._ahead))

            def take() -> Frame | None:
                ready.append(thread.submit(next, self._decoding, None))
                return ready.popleft().result()

            self._frames = iter(take, None)
        return self

    def __exit__(self, *_: object) -> None:
        """Stop decoding, at the end of the GOP in hand, and close the file."""
        self._held.close()

    def __iter__(self) -> Iterator[Frame]:
        for frame in self._frames:
            tell(self._reel)
            yield frame
        tell(self._reel)

    def clip(self) -> Clip:
        """All the frames at once."""
        frames = np.empty((len(self.times), *self.size, 3), np.uint8)
        times: list[float] = []
        with self:
            for time, picture in self:
                frames[len(times)] = picture
                times.append(time)
        return Clip(frames[: len(times)], np.array(times), self.duration)

    def _chosen(self) -> Indices:
        usable = np.flatnonzero(~self._reel.lost)
        if not len(usable):
            raise ValueError(f"{self._reel.name}: no frame can be decoded; the file is damaged")
        return usable[self._choose(self._reel.times[usable])]

    def _decode(self, planned: Indices) -> Generator[Frame, None, None]:
        """Frames go out as they come until one proves lost. From there on they are chosen again, until none is."""
        reel, given = self._reel, 0
        held: dict[int, Pixels] = {}
        wanted = planned
        while len(missing := np.setdiff1d(wanted, list(held))):
            with closing(reel.pictures(missing, self.size)) as pictures:
                for frame, picture in pictures:
                    if frame == planned[given] and not held and not reel.lost.any():
                        given += 1
                        yield float(reel.times[frame]), picture
                    else:
                        held[frame] = picture
            if given == len(planned):
                return
            wanted = self._chosen()
            if given:
                wanted = wanted[wanted > planned[given - 1]]
            wanted = wanted[given - len(planned) :]
        yield from ((float(reel.times[frame]), held[frame]) for frame in wanted.tolist())
