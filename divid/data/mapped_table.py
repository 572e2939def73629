"""An Arrow table that is built once, kept in the cache, and mapped by every process that wants it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from divid import __version__
from divid.storage.disk_cache import DiskCache, cache_home, digest

_VERSION = 1  # Part of every key.
_LIMIT_BYTES = 50 * 10**9


def mapped_table(key: object, schema: pa.Schema, batches: Callable[[], Iterable[pa.RecordBatch]]) -> pa.Table:
    """The table that `key` stands for. While one process builds it, the others wait.

    If the cache cannot take it, there is a warning, and this process keeps a table of its own in memory.
    """
    cache, name = DiskCache(cache_home() / "samples", _LIMIT_BYTES), digest(_VERSION, __version__, key)

    def write(path: Path) -> None:
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            for batch in batches():
                writer.write_batch(batch)

    if (table := cache.get(name, _map)) is None:
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # With no lock, the work is only done twice.
                held.enter_context(FileLock(cache.folder / f".{name}.lock"))
            if (table := cache.get(name, _map)) is None:
                cache.put(name, write)
                table = cache.get(name, _map)
    return pa.Table.from_batches(batches(), schema) if table is None else table


def _map(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
