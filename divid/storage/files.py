"""Writing files so that a reader sees the whole of one or none of it, and naming files by their content."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from divid.storage.endings import is_image, is_video

StrPath = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"


def as_path(path: StrPath) -> Path:
    """A leading `~/` leads home. Any other name that begins with a tilde is only a name."""
    return Path(path).expanduser() if Path(path).parts[:1] == ("~",) else Path(path)


def check_not_an_input(output: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse to write over a file that is being read, under any of its names, or into a folder of frames."""
    target = as_path(output)
    for source in filter(Path.exists, map(as_path, inputs)):
        if target.exists() and target.samefile(source):
            raise ValueError(f"{output}: is an input, and would be lost; write to another file")
        if is_image(target) and target.parent.exists() and target.parent.samefile(source):
            raise ValueError(f"{output}: would become one of the frames in {source}; write to another folder")


def match_modes(folder: Path) -> None:
    """Let whoever may read a new folder read its files. safetensors ignores the umask, and hides its own."""
    for file in filter(Path.is_file, folder.rglob("*")):
        file.chmod(folder.stat().st_mode & 0o666)


def flush(path: Path) -> None:
    """Put a file, or all those in a folder, on the disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def remove(*paths: Path) -> None:
    """Remove files and folders, in this order, if they are there."""
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{target.suffix}")  # Writers read the suffix.
    try:
        yield partial
        flush(partial)
        partial.replace(target)
    except OSError as error:  # The system's errors name no file, or the temporary one. The user knows only the target.
        if error.errno is not None and (error.filename is None or PARTIAL_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with suppress(OSError):
            remove(partial)


def check_file_place(path: StrPath, *, media: bool = False) -> None:
    """Refuse a place where no file may go. Only `media` may replace a video or an image."""
    if (target := as_path(path)).is_dir():
        raise IsADirectoryError(f"{path}: is a folder; give a file name")
    if target.exists() and not media and (is_video(target) or is_image(target)):
        raise FileExistsError(f"{path}: is a video or an image, and would be lost; write to another file")


@contextmanager
def atomic_file(path: StrPath, *, media: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only if the block succeeds, and takes over its mode."""
    check_file_place(path, media=media)
    with _staged(target := as_path(path)) as partial:
        yield partial
        with suppress(FileNotFoundError):
            partial.chmod(target.stat().st_mode & 0o777 | 0o600)


def check_new_folder(path: StrPath) -> None:
    """Refuse a place that holds something already."""
    if (folder := as_path(path)).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{path}: already exists; remove it or choose another folder")


@contextmanager
def atomic_folder(path: StrPath) -> Iterator[Path]:
    """Yield a temporary folder to fill; it becomes `path`, which must be absent or empty, if the block succeeds."""
    check_new_folder(path)
    with _staged(as_path(path).absolute()) as partial:
        partial.mkdir()
        yield partial
        match_modes(partial)


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def to_json(value: object, **options: Any) -> str:
    """`json.dumps`, with null for NaN and infinity, which JSON does not have."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)


def write_json(path: StrPath, value: object) -> None:
    """Write one JSON value atomically, for people to read as well."""
    write_text(path, to_json(value, indent=2) + "\n")


def write_rows(path: StrPath, rows: Iterable[object]) -> int:
    """Write JSON Lines atomically, as a stream, and return how many."""
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8") as file:
        return sum(file.write(to_json(row, ensure_ascii=False) + "\n") > 0 for row in rows)


def disk_state(path: Path) -> list[object]:
    """What changes whenever a file does, or any file in a folder."""
    statuses = {file.name: file.stat() for file in (sorted(path.iterdir()) if path.is_dir() else [path])}
    return [
        str(path.resolve()),
        *((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()),
    ]


def content_hash(path: StrPath) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal."""
    with as_path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
