"""A folder of files that are costly to compute, with a size limit. Any number of processes may share one."""

import hashlib
import json
import math
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from divid.storage.files import PARTIAL_PREFIX, StrPath, as_path, content_hash, flush

T = TypeVar("T")

_DEFAULT_CACHE_GB = 10
_SUFFIX = ".entry"
_ABANDONED_AFTER_S = 3600
_SOUND_DATE_NS = 10**18  # In 2001.
_FAILURES = OSError, RuntimeError, SafetensorError  # Each library has its own way to say "gone" or "disk full".


def cache_home() -> Path:
    """Where Divid keeps what it can compute again: `DIVID_CACHE`, else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "divid"
    return as_path(os.environ.get("DIVID_CACHE") or default)


def cache_limit_bytes() -> int:
    """How much each of the cache's folders for videos and models may hold."""
    given = os.environ.get("DIVID_CACHE_GB", str(_DEFAULT_CACHE_GB))
    try:
        if 0 <= float(given) < math.inf:
            return int(float(given) * 1e9)
    except ValueError:
        pass
    raise ValueError(f"DIVID_CACHE_GB is {given!r}; it must be a number of gigabytes")


def digest(*parts: object) -> str:
    """A cache key for anything that JSON can spell."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class DiskCache:
    """Entries are the files `KEY/CHECKSUM.entry`, so a damaged one is noticed. The least recently used go first.

    A cache only saves time: when it cannot be read or written, the caller is warned and computes the value.
    Entries hold what a user's videos show, so only that user may read them; in a setgid folder, its group may too.
    """

    def __init__(self, folder: StrPath, limit_bytes: int | None = None) -> None:
        self.folder = as_path(folder)
        self.limit_bytes = limit_bytes
        self._may_write = 0  # bytes, before the folder is measured again

    def get(self, key: str, read: Callable[[Path], T]) -> T | None:
        """`read(file)` for the entry under `key`, or None if there is no sound one."""
        for entry in _entries(self.folder / key):
            try:
                if not self._is_sound(entry):
                    warnings.warn(f"{entry}: this cache file is damaged; computing it again", stacklevel=2)
                    entry.unlink()
                    continue
                value = read(entry)
            except (*_FAILURES, ValueError) as error:
                if isinstance(error, FileNotFoundError) or not os.path.lexists(entry):  # It has just been evicted.
                    continue
                warnings.warn(f"{entry}: cannot use this cache file ({error}); computing it again", stacklevel=2)
                continue
            with suppress(OSError):  # A read-only cache still serves.
                self._note_use(entry)
            return value
        return None

    def put(self, key: str, write: Callable[[Path], object]) -> None:
        """Store the file that `write(path)` makes under `key`."""
        staged = self.folder / f"{PARTIAL_PREFIX}{os.urandom(8).hex()}"
        try:
            mode = self.prepare_folder()
            staged.touch(mode & 0o666)
            write(staged)
            staged.chmod(mode & 0o666)  # A writer may have put a file of its own in this one's place.
            flush(staged)
            size = staged.stat().st_size
            if self.limit_bytes is not None:
                if size > self.limit_bytes:
                    raise OSError(f"{size:,} bytes are over the cache's limit of {self.limit_bytes:,}")
                if size > self._may_write:
                    # Measuring reads the whole folder, so it also clears room for the next few entries.
                    ahead = min(self.limit_bytes // 50, self.limit_bytes - size)
                    self._shrink_to(self.limit_bytes - size - ahead)
                    self._may_write = size + ahead
                self._may_write -= size
            entry = self.folder / key / f"{content_hash(staged)}{_SUFFIX}"
            self._note_use(staged)
            while staged.exists():
                with suppress(FileNotFoundError):  # Another process may evict the folder in between.
                    with suppress(FileExistsError):
                        entry.parent.mkdir(mode)
                    staged.replace(entry)
        except _FAILURES as error:
            warnings.warn(f"{self.folder}: nothing was cached: {error}", stacklevel=2)
        finally:
            with suppress(OSError):
                staged.unlink()

    def _is_sound(self, entry: Path) -> bool:
        return content_hash(entry) == entry.stem

    def _note_use(self, entry: Path) -> None:
        os.utime(entry)

    def _last_use_ns(self, status: os.stat_result) -> int:
        return status.st_mtime_ns

    def prepare_folder(self) -> int:
        """Make the folder, and give the mode of what goes into it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        status = self.folder.stat()
        mode = status.st_mode & 0o770 if status.st_mode & stat.S_ISGID else 0o700
        if self.folder.parent == cache_home() and status.st_mode & 0o777 & ~mode and status.st_uid == os.geteuid():
            self.folder.chmod(status.st_mode & stat.S_ISGID | mode)  # That also hides what release 0.1 left here.
        return mode

    def _shrink_to(self, room: int) -> None:
        for partial in self.folder.glob(f"{PARTIAL_PREFIX}*"):  # Left by a process that was killed.
            with suppress(FileNotFoundError):
                if (
                    time.time() - max(partial.stat().st_mtime, self._last_use_ns(partial.stat()) / 1e9)
                    > _ABANDONED_AFTER_S
                ):
                    partial.unlink()
        entries = []
        for entry in (entry for folder in self.folder.iterdir() for entry in _entries(folder)):
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((self._last_use_ns(status), status.st_size, entry))
        used = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if used <= room:
                break
            entry.unlink(missing_ok=True)
            with suppress(OSError):
                entry.parent.rmdir()
            used -= size


class DeferredCache(DiskCache):
    """Within `deferring`, entries wait to be written until the block ends, so that nobody waits for the disk."""

    _waiting: list[tuple[str, Callable[[Path], object]]] | None = None

    def put(self, key: str, write: Callable[[Path], object]) -> None:
        if self._waiting is None:
            super().put(key, write)
        else:
            self._waiting.append((key, write))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        self._waiting = waiting = list[tuple[str, Callable[[Path], object]]]()
        try:
            yield
        finally:
            self._waiting = None
            for entry in waiting:
                self.put(*entry)


class MappedCache(DiskCache):
    """For entries that are too large to hash at each use.

    A sound one is dated long ago. Any write, or a copy, gives it today's date, and then it is hashed again.
    """

    def _is_sound(self, entry: Path) -> bool:
        return entry.stat().st_mtime_ns == _SOUND_DATE_NS or super()._is_sound(entry)

    def _note_use(self, entry: Path) -> None:
        os.utime(entry, ns=(time.time_ns(), _SOUND_DATE_NS))

    def _last_use_ns(self, status: os.stat_result) -> int:
        return status.st_atime_ns


def _entries(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.suffix == _SUFFIX]
    except OSError:  # It is absent or unreadable: either way a miss.
        return []
