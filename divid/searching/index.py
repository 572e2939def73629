"""A video's index: one embedding every few seconds, in parts that are made once and kept in the cache."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from divid.searching.encoder import Matcher
from divid.searching.likeness import Floats
from divid.storage.disk_cache import DiskCache, cache_home, cache_limit_bytes, digest
from divid.storage.files import disk_state
from divid.storage.versions import check_version
from divid.video.fingerprint import cached_fingerprint, fingerprint
from divid.video.read import frames_at
from divid.video.sources import files_of, open_reel
from divid.video.types import Clip, Reel, Seconds, Size, Source, Times, leaves_out

Window = tuple[float, float]

EVERY_S = 2.0
_FEWEST_FRAMES = 16  # A short video is sampled more densely.
_BETWEEN = -1  # The number of a further part with the frames between those, for a video that has under twice as many.
_FRAMES_A_PART = 64  # A kill loses at most these.
_VERSION = 1
_HEADER = "divid_index"


@dataclass(frozen=True)
class _Part:
    rows: NDArray[np.float16]
    extent: Window  # from the video's first frame to its end
    warnings: list[str]  # what the reader had said by then, without the file's name, which may change


class Index:
    """Without `cache`, the parts stay in memory and the disk is left alone.

    Attributes:
        gaps: What `embeddings` has found that it could not index, such as the rest of a cut file.
    """

    def __init__(
        self,
        matcher: Matcher,
        source: Source,
        *,
        times: Times | None = None,
        every: float = EVERY_S,
        cache: bool = True,
    ) -> None:
        self.matcher, self._source, self._times, self._every = matcher, source, times, every
        self._disk = DiskCache(cache_home() / "index", cache_limit_bytes()) if cache else None
        self._held: dict[int, _Part] = {}
        self.gaps: list[str] = []
        self._state = self._disk_state()

    @cached_property
    def reel(self) -> Reel:
        """The video itself. An index that is whole does not open it."""
        from divid.video.video_file import Video  # Asking about frames in memory must work without PyAV.

        if isinstance(reel := open_reel(self._source, times=self._times), Video):
            reel.note_other_streams()
        return reel

    def check_unchanged(self) -> None:
        """Call it after reading frames. Another file under the same name may decode without any error."""
        if self._disk_state() != self._state:
            raise ValueError(f"{self._name}: has changed since it was opened")

    def embeddings(
        self, advance: Callable[[float], object] = lambda share: None, window: Window | None = None
    ) -> tuple[Seconds, NDArray[np.float16]]:
        """The edges of the steps of time, and the embedding of the frame in the middle of each.

        What the index lacks is made now, and `advance` is told each part's share.
        """
        parts, told, wanted = [], set[str](), None
        if window is not None:
            moments = _moments(self._extent, self._count(self._extent))
            first, last = np.searchsorted(moments, window).clip(1, len(moments) - 1) - (1, 0)
            wanted = range(first // _FRAMES_A_PART, last // _FRAMES_A_PART + 1)
        for part in self._parts(wanted):
            said = self.reel.told if "reel" in vars(self) else []
            for text in (self._name + note for note in part.warnings if note not in told):
                if text not in said:
                    warnings.warn(text, stacklevel=1)
            self.gaps += [self._name + note for note in part.warnings if note not in told and leaves_out(note)]
            told.update(part.warnings)
            parts.append(part.rows)
            advance(len(part.rows) / self._count(part.extent) if wanted is None else 1 / len(wanted))
        rows, skipped = np.concatenate(parts), 0 if wanted is None else wanted.start * _FRAMES_A_PART
        edges = np.linspace(*part.extent, self._count(part.extent) + 1)[skipped:][: len(rows) + 1]
        if (count := self._count(part.extent)) < 2 * _FEWEST_FRAMES:
            moments = np.linspace(*part.extent, 2 * count + 1)[1:-1]
            rows = np.insert(rows, range(1, count), self._between(moments[1::2], part).rows, axis=0)
            edges = np.r_[edges[0], (moments[:-1] + moments[1:]) / 2, edges[-1]]
        if window is None:
            return edges, rows
        first = int(np.clip(np.searchsorted(edges, window[0], "right") - 1, 0, len(rows) - 1))
        stop = int(np.clip(np.searchsorted(edges, window[1]), first + 1, len(rows)))
        return edges[first : stop + 1].clip(*window), rows[first:stop]

    def frames_at(self, moments: Seconds, size: Size) -> Clip:
        clip = frames_at(self.reel, moments, size)
        self.check_unchanged()
        return clip

    def logits_at(self, text: Floats, moments: Seconds) -> Floats:
        """Look at other moments than the index's own."""
        frames = self.frames_at(moments, self.matcher.size).frames
        return self.matcher.logits(text[None], self.matcher.embed_frames(frames))[0]

    def _between(self, moments: Seconds, first: _Part) -> _Part:
        if (part := self._stored(_BETWEEN)) is None:
            rows = self.matcher.embed_frames(self.frames_at(moments, self.matcher.size).frames)
            self._store(_BETWEEN, part := _Part(rows, first.extent, []))
        return part

    def _parts(self, wanted: range | None) -> Iterator[_Part]:
        """These parts, or all, in turn. While one is encoded, a thread decodes the next."""
        number, stop = (0, 1) if wanted is None else (wanted.start, wanted.stop)
        decoding: dict[int, Future[Clip]] = {}
        with ThreadPoolExecutor(1, "divid-index") as thread:
            while number < stop:
                if (part := self._stored(number)) is None:
                    moments = _moments(self._extent, self._count(self._extent))
                    for ahead in (number, number + 1):
                        own = moments[ahead * _FRAMES_A_PART :][:_FRAMES_A_PART]
                        if len(own) and ahead not in decoding:
                            decoding[ahead] = thread.submit(frames_at, self.reel, own, self.matcher.size)
                    rows = self.matcher.embed_frames(decoding[number].result().frames)
                    self.check_unchanged()
                    notes = [text.removeprefix(self._name) for text in self.reel.told]
                    self._store(number, part := _Part(rows, self._extent, notes))
                decoding.pop(number, None)
                number, stop = number + 1, stop if wanted else math.ceil(self._count(part.extent) / _FRAMES_A_PART)
                yield part

    @property
    def _extent(self) -> Window:
        return float(self.reel.times[0]), self.reel.duration

    @property
    def _name(self) -> str:
        return str(Path(self._source)) if isinstance(self._source, str | os.PathLike) else ""

    def _count(self, extent: Window) -> int:
        return max(math.ceil((extent[1] - extent[0]) / self._every), _FEWEST_FRAMES)

    def _stored(self, number: int) -> _Part | None:
        return self._held.get(number) if self._disk is None else self._disk.get(digest(self._key, number), _read)

    def _store(self, number: int, part: _Part) -> None:
        if self._disk is None:
            self._held[number] = part
        else:
            self._disk.put(digest(self._key, number), lambda path: _write(part, path))

    @cached_property
    def _key(self) -> str:
        is_file = bool(self._name) and Path(self._name).is_file() and self._times is None
        content = cached_fingerprint(Path(self._name)) if is_file else fingerprint(self._source, times=self._times)
        self.check_unchanged()
        return digest(_VERSION, self.matcher.identity, self._every, content)

    def _disk_state(self) -> list[object]:
        return [disk_state(path) for path in files_of(self._source)]


def _moments(extent: Window, count: int) -> Seconds:
    return np.linspace(*extent, 2 * count + 1)[1::2]


def _write(part: _Part, path: Path) -> None:
    header = {"version": _VERSION, "extent": part.extent, "warnings": part.warnings}
    save_file({"rows": part.rows}, path, {_HEADER: json.dumps(header)})


def _read(path: Path) -> _Part:
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()[_HEADER])
        check_version(header["version"], _VERSION, "index")
        return _Part(file.get_tensor("rows"), tuple(header["extent"]), header["warnings"])
