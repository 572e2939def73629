"""A file of samples as a table. Each row is checked as the file streams by, and becomes a `Sample` when it is used."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike
from pydantic_core import to_json

from divid.data.json_files import Row, read_rows
from divid.data.mapped_table import mapped_table
from divid.data.plain_samples import plain_task
from divid.data.samples import Sample, Task, from_row, id_problems
from divid.data.text_files import OnError, read_pieces
from divid.progress import track
from divid.storage.files import StrPath, as_path, content_hash
from divid.storage.scratch import Scratch

TASKS: tuple[Task, ...] = get_args(Task)

_SCHEMA = pa.schema(
    {
        "text": pa.large_binary(),  # The row as JSON, or what is wrong with it.
        "line": pa.int64(),
        "task": pa.int8(),  # Its place in `TASKS`, or -1 for a bad row.
        "paths": pa.large_binary(),  # Of its video's files, with a zero byte between them.
        "frames": pa.binary(16),  # Equal for rows that show the same frames, and all zero with no video.
    }
)
_Entry = tuple[bytes, int, int, bytes, bytes]
_NUMBER_OF: dict[Task | None, int] = {task: number for number, task in enumerate(TASKS)}
_BATCH_ROWS = 1 << 10
_BLOCK_ROWS = 64  # So few die young. Rows that live longer make the garbage collector walk all of torch.
_NO_VIDEO = bytes(16)
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class SampleTable:
    """Every row of a file, bad ones too, so that a row's place is its number. Bad rows also go to `on_error`.

    Attributes:
        key: All that decides the table.
        tasks: For each row, its task's place in `TASKS`, or -1 if it is bad.
    """

    def __init__(self, path: StrPath, root: StrPath | None, on_error: OnError, *, content: str | None = None) -> None:
        self.path, self._folder = path, as_path(Path(path).parent if root is None else root).absolute()
        if content is None:
            next(read_pieces(path))  # What is no text, or is too large, is refused before it is hashed.
        self.content = content or content_hash(path)
        self.key = str(path), str(self._folder), self.content
        self._prefix = str(self._folder).rstrip(os.sep) + os.sep
        self._told = 0  # Bad rows are told as they are met, or else from the stored table.
        self._table = mapped_table(self.key, _SCHEMA, lambda: self._batches(on_error))
        if not self._table.num_rows:
            raise ValueError(f"{path}: holds no samples")
        self._text, self._lines = self._table["text"], self._table["line"]
        self.tasks = self._column("task", np.int8)
        for number in np.flatnonzero(self.tasks < 0)[self._told :]:
            on_error(ValueError(self._text[number].as_py().decode(errors="surrogatepass")))

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, number: int) -> Sample:
        row, line = json.loads(self._text[number].as_py()), self._lines[number].as_py()
        return from_row(row, self.path, line, number).under(self._folder)

    def frames(self) -> np.ndarray:
        """Bytes that are equal for rows that show the same frames, and empty for those with no video."""
        return self._column("frames", "S16")

    def absent(self, wanted: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """The line and each file that is not there, of the rows where `wanted` is true."""
        rows = np.flatnonzero(wanted)
        videos = self.frames().view(np.uint64)[2 * rows]
        firsts = np.sort(np.unique(videos, return_index=True)[1])  # Each video is looked for once.
        lacking = videos[np.isin(rows, [row for row, _ in self._absent(rows[firsts])])]
        for row, path in self._absent(rows[np.isin(videos, lacking)]):
            yield self._lines[row].as_py(), path

    def _absent(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        first = 0
        for chunk in self._table["paths"].chunks:
            own = rows[slice(*np.searchsorted(rows, [first, first + len(chunk)]))]
            for row, paths in zip(own.tolist(), chunk.take(own - first).to_pylist(), strict=True):
                yield from ((row, path) for path in paths.split(b"\0") if paths and not os.access(path, os.F_OK))
            first += len(chunk)

    def _column(self, name: str, dtype: DTypeLike) -> np.ndarray:
        return np.concatenate([np.frombuffer(part.buffers()[1], dtype, len(part)) for part in self._table[name].chunks])

    def _batches(self, on_error: OnError) -> Iterator[pa.RecordBatch]:
        entries = itertools.chain.from_iterable(self._entries(on_error))
        while batch := list(itertools.islice(entries, _BATCH_ROWS)):
            yield pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA)

    def _entries(self, on_error: OnError) -> Iterator[list[_Entry]]:
        ids, first, bad_rows = Scratch(), 0, itertools.count()
        for block in track(self._blocks(), "Reading samples"):
            if (entries := self._all_plain(block, first, ids)) is None:
                entries = []
                for number, item in enumerate(block, first):
                    try:
                        entries.append(self._checked(item, number, ids))
                    except ValueError as error:
                        if next(bad_rows) == self._told:  # The table may be built twice, if the cache has no room.
                            on_error(error)
                            self._told += 1
                        entries.append((str(error).encode(errors="surrogatepass"), 0, -1, b"", _NO_VIDEO))
            first += len(block)
            yield entries

    def _all_plain(self, block: list[Any], first: int, ids: Scratch) -> list[_Entry] | None:
        """The entries of a block in which each row is plain and good, or None. Each step takes the whole block."""
        if not all(type(item) is tuple for item in block):
            return None
        lines, rows = zip(*block, strict=True)
        full = [_without_nulls(row) if None in row.values() else row for row in rows]
        tasks = [_NUMBER_OF.get(plain_task(row), -1) for row in full]
        if -1 in tasks:
            return None
        if not ids.add_all([str(row.get("id", number)) for number, row in enumerate(full, first)], lines):
            return None
        videos = [self._video(row.get("video"), row.get("start"), row.get("end")) for row in full]
        return list(zip(map(_as_json, rows), lines, tasks, *zip(*videos, strict=True), strict=True))

    def _checked(self, item: tuple[int, Row] | ValueError, number: int, ids: Scratch) -> _Entry:
        if isinstance(item, ValueError):
            raise item
        if entries := self._all_plain([item], number, ids):
            return entries[0]
        line, row = item
        sample = from_row(row, self.path, line, number).under(self._folder)
        if problems := sample.span_problems() + id_problems(sample.id, line, ids):
            raise ValueError(f"{self.path}:{line}: {'; '.join(problems)}")
        return _as_json(row), line, _NUMBER_OF[sample.task], *self._video(sample.source, sample.start, sample.end)

    def _blocks(self) -> Iterator[list[tuple[int, Row] | ValueError]]:
        """Each row with its line, or why it could not be read."""
        block: list[tuple[int, Row] | ValueError] = []
        try:
            for item in read_rows(self.path, block.append):
                block.append(item)
                if len(block) >= _BLOCK_ROWS:
                    yield block
                    block.clear()
        except ValueError:
            if block:  # A fault in an earlier row is named first.
                yield block
            raise
        if block:
            yield block

    def _video(self, video: Any, start: float | None, end: float | None) -> tuple[bytes, bytes]:
        if video is None:
            return b"", _NO_VIDEO
        times = [start or 0, end] if start or end else []
        if isinstance(video, str):  # A `Path` would cost as much as all the rest.
            paths = (video if video.startswith(("/", self._prefix)) else self._prefix + video).encode(*_FILE_NAMES)
        else:
            paths = b"\0".join(os.fsencode(self._folder / part["path"]) for part in video)
            times += [part.get(key) for part in video for key in ("start", "end", "fps")]
        window = repr([time if time is None else float(time) for time in times]).encode() if times else b""
        return paths, blake2b(paths + b"\0" + window, digest_size=16).digest()


def _without_nulls(row: Row) -> Row:
    """Tables write null for "absent". These keys may not be that."""
    return {key: value for key, value in row.items() if value is not None or key in ("id", "file", "line")}


def _as_json(row: Row) -> bytes:
    try:
        return to_json(row)
    except ValueError:  # Half of a surrogate pair, which only an escape can spell.
        return json.dumps(row).encode()
