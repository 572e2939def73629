"""Naming a source by its content, for cache keys."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from divid.storage.disk_cache import DiskCache, cache_home, digest
from divid.storage.files import content_hash, disk_state
from divid.video.arguments import checked_times
from divid.video.local import LocalFile, local_path
from divid.video.parts import checked_parts
from divid.video.sources import unknown_source
from divid.video.types import Clip, Source, Times

_SETTLED_S = 2  # The coarsest clock of a file system. A newer file could change again and keep its times.


def fingerprint(source: Source, *, times: Times | None = None) -> str:
    """A SHA-256, in hexadecimal, of all that decides a source's frames and times. A file's name plays no part."""
    pieces = list(_pieces(source))
    if times is not None:
        pieces += ["times", _hash(checked_times("times", times))]
    return hashlib.sha256("\n".join(pieces).encode()).hexdigest()


def cached_fingerprint(path: Path) -> str:
    """Hours of video take long to hash, so the cache keeps a `fingerprint` for as long as its files are untouched."""
    disk, key = DiskCache(cache_home() / "fingerprints"), digest(disk_state(path))
    if (known := disk.get(key, Path.read_text)) is not None:
        return known
    settled = all(time.time() - file.stat().st_ctime > _SETTLED_S for file in (path, *path.glob("*")))
    content = fingerprint(path)
    if settled:
        disk.put(key, lambda entry: entry.write_text(content))
    return content


def _hash(array: np.ndarray) -> str:
    return f"{array.dtype} {array.shape} {hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"


def _pieces(source: Source) -> Iterator[str]:
    from PIL.Image import Image

    from divid.video.stills import TIMES_FILE, as_shown, frame_files

    if isinstance(source, np.ndarray):
        yield from ("array", _hash(source))
    elif isinstance(source, Clip):
        yield from ("clip", fingerprint(source.frames, times=source.times), repr(float(source.duration)))
    elif isinstance(source, Image):
        yield from _pieces(np.asarray(as_shown(source)))
    elif isinstance(source, str | os.PathLike) and (folder := local_path(source)).is_dir():
        yield from ("folder", *map(content_hash, frame_files(folder)))
        if (folder / TIMES_FILE).exists():
            yield from ("stored times", content_hash(folder / TIMES_FILE))
    elif isinstance(source, str | os.PathLike | bytes):
        content = LocalFile.of(source).content
        yield from (
            "file",
            hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else content_hash(content),
        )
    elif isinstance(source, Sequence):
        yield "parts"
        for path, start, end, fps in checked_parts(source):
            yield f"{fingerprint(path)} {start!r} {end!r}" + ("" if fps is None else f" {fps!r}")
    else:
        raise unknown_source(source)
