"""Running a step's batches on joblib's processes, and keeping each batch's results on disk.

A result is stored under the identity of its input, so another threshold, seed or source repeats no model's work.
Batches are consecutive runs of the inputs that still lack a result, and are stored whole. Their make-up therefore
depends neither on the number of workers nor on where a run was killed, and so the results do not either.
"""

import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import safe_open
from safetensors.numpy import save

from divid.extras import require
from divid.progress import progress
from divid.storage.disk_cache import DiskCache, digest
from divid.tempgcap.models import ModelSpec, release_model

_VERSION = 1  # Of the stored results. Raise it when a step computes something else from the same settings.

Work = Callable[..., Sequence[Any]]


class Step(NamedTuple):
    """`work(items, **settings)` gives an array or plain JSON for each item. With a `model`, that comes first."""

    name: str
    work: Work
    settings: dict[str, Any]
    model: ModelSpec | None = None


class Runner:
    """Runs steps. As a context manager, it ends its workers and frees the last model."""

    def __init__(self, folder: Path, *, workers: int = 1, batch_size: int = 16) -> None:
        self.folder, self.workers, self.batch_size = folder, workers, batch_size
        self._joblib = require("joblib", extra="tempgcap", purpose="TempGCap")
        self._seats = TemporaryDirectory(prefix="divid-seats-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release_model()
        if self.workers > 1:
            self._joblib.externals.loky.get_reusable_executor(reuse=True).shutdown(kill_workers=True)
        self._seats.cleanup()

    def run(self, step: Step, items: Sequence[Any], identities: Sequence[object] | None = None) -> list[Any]:
        """The result for each item. Items of one identity, by default the item itself, are computed once."""
        keys = [digest(identity)[:32] for identity in (items if identities is None else identities)]
        shards = DiskCache(self._folder_of(step))
        results: dict[str, Any] = dict.fromkeys(keys)
        for shard in sorted(shards.folder.glob("[!.]*")):
            results |= {key: value for key, value in (shards.get(shard.name, _read) or {}).items() if key in results}
        missing = {key: item for key, item in zip(keys, items, strict=True) if results[key] is None}
        order = list(missing)
        batches = [order[first : first + self.batch_size] for first in range(0, len(order), self.batch_size)]
        for index, values in self.map(step, [[missing[key] for key in batch] for batch in batches]):
            done = dict(zip(batches[index], values, strict=True))
            shards.put(digest(batches[index]), partial(_write, done))
            results |= done
        return [results[key] for key in keys]

    def _folder_of(self, step: Step) -> Path:
        """Where a step's results are. The first caches knew a model by its files' sizes and dates; such a one moves."""

        def named(identity: object) -> Path:
            return self.folder / f"{step.name}-{digest(_VERSION, step.settings, identity)[:16]}"

        folder = named(step.model and step.model.identity)
        if step.model is not None and not folder.exists():
            files = filter(Path.is_file, sorted(Path(step.model.name).glob("*")))
            stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            with suppress(FileNotFoundError):
                named((stamps, *step.model.identity[1:])).rename(folder)
        return folder

    def map(self, step: Step, batches: Sequence[Sequence[Any]]) -> Iterator[tuple[int, Sequence[Any]]]:
        """Each batch's number and results, as they come. Nothing is stored."""
        if not batches:
            return
        job = self._joblib.delayed(partial(_work, step, os.getpid(), self._seats.name))
        parallel = self._joblib.Parallel(self.workers, return_as="generator_unordered", batch_size=1)
        with progress(step.name.replace("_", " ").capitalize(), len(batches)) as advance:
            try:
                for done in parallel(job(index, batch) for index, batch in enumerate(batches)):
                    yield done
                    advance(1)
            except BrokenExecutor:
                raise ChildProcessError(
                    f"a worker died in the step {step.name}, most likely for lack of memory; "
                    "lower workers or batch_size and run again, which keeps what is done"
                ) from None


def _work(step: Step, parent: int, seats: str, index: int, items: Sequence[Any]) -> tuple[int, Sequence[Any]]:
    seat = 0 if os.getpid() == parent else _settle_in(parent, seats)[0]
    if step.model is None:
        return index, step.work(items, **step.settings)
    with step.model.running(seat) as model:
        return index, step.work(model, items, **step.settings)


@cache
def _settle_in(parent: int, seats: str) -> tuple[int, BaseFileLock]:
    """Take the first free seat for life; it decides the worker's device. End with the parent, to free that device."""
    from joblib.externals.loky import process_executor

    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # Or it takes a model for a leak, and starts the worker anew.

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    for seat in itertools.count():
        lock = FileLock(Path(seats, str(seat)))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        return seat, lock
    raise AssertionError


def _write(results: dict[str, Any], path: Path) -> None:
    arrays = {key: value for key, value in results.items() if isinstance(value, np.ndarray)}
    others = {key: value for key, value in results.items() if key not in arrays}
    path.write_bytes(save(arrays, metadata={"results": json.dumps(others)}))


def _read(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["results"]) | arrays
