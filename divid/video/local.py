"""Local files and bytes: the only things that the reader opens."""

import io
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from divid.storage.files import StrPath, as_path


def local_path(source: StrPath) -> Path:
    """The path of an existing file or folder."""
    if isinstance(source, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source):
        raise ValueError(f"{source}: is a URL, and only local files are read; download it first")
    if source == "":
        raise ValueError("the video's path is empty")
    path = as_path(source)
    if not path.exists():
        raise FileNotFoundError(f"{source}: no such file or folder")
    return path


@dataclass(frozen=True)
class LocalFile:
    """A file that is not empty, on disk or in memory."""

    name: str
    content: Path | bytes = field(repr=False)
    stamp: tuple[int, ...] = ()  # Changes whenever a file on disk does.

    @classmethod
    def of(cls, source: StrPath | bytes) -> "LocalFile":
        """Check a path or bytes."""
        if isinstance(source, bytes):
            if not source:
                raise ValueError("the video's bytes are empty")
            return cls(f"<{len(source)} bytes>", source)
        path = local_path(source)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{source}: is a pipe or a device; save the video to a file first")
        if not status.st_size:
            raise ValueError(f"{source}: the file is empty")
        # FFmpeg takes what precedes a colon in a relative name for a protocol.
        return cls(str(path), path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def open(self) -> BinaryIO:
        """The bytes, as a file."""
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")

    def handle(self) -> str | io.BytesIO:
        """What to give a library's `open`."""
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else str(self.content)
