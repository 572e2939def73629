"""Which samples make an item: files read, recast and repeated, and their samples grouped by video."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from divid.data.mapped_table import mapped_table
from divid.data.sample_table import TASKS, SampleTable
from divid.data.samples import Sample, read_samples
from divid.data.tasks import recast
from divid.data.text_files import OnError
from divid.storage.files import StrPath

_PLAN = pa.schema({"rows": pa.large_list(pa.int64())})  # For each item, its rows among those of all sources.


class SampleFile(NamedTuple):
    """A file of samples, each recast as `task` and used `repeat` times. A fraction takes that share, at random."""

    file: StrPath
    root: StrPath | None = None
    task: str | None = None
    repeat: float = 1


class Mixture:
    """Items, each a list of at most `size` samples of one video. The rows and the plan are mapped, and never copied."""

    def __init__(
        self, sources: Sequence[SampleFile], size: int, seed: int, on_error: OnError, contents: Sequence[str] = ()
    ) -> None:
        self.sources, self._size, self._seed = sources, size, seed
        self.tables = [
            SampleTable(source.file, source.root, on_error, content=contents[index] if contents else None)
            for index, source in enumerate(sources)
        ]
        self._tasks = [
            _recast(table, source.task, on_error) for source, table in zip(sources, self.tables, strict=True)
        ]
        self._firsts = np.cumsum([0, *map(len, self.tables)])
        key = [table.key for table in self.tables], [source[2:] for source in sources], size, seed
        (plan,) = mapped_table(key, _PLAN, self._plan)["rows"].chunks
        self._rows, self._edges = plan.values.to_numpy(), plan.offsets.to_numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked maps the same files."""
        return Mixture, (self.sources, self._size, self._seed, str, [table.content for table in self.tables])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> list[Sample]:
        index, samples = range(len(self))[index], []
        for row in self._rows[self._edges[index] : self._edges[index + 1]].tolist():
            source = int(np.searchsorted(self._firsts, row, side="right")) - 1
            sample, task = self.tables[source][row - int(self._firsts[source])], self.sources[source].task
            samples.append(sample if task is None else recast(sample, task))
        return samples

    def task_counts(self) -> list[Counter[str]]:
        """For each source, how many samples of each task an epoch has."""
        tasks, counts = np.concatenate(self._tasks), [Counter[str]() for _ in self.sources]
        for rows in np.array_split(self._rows, len(self._rows) // 2**16 + 1):
            places = (np.searchsorted(self._firsts, rows, side="right") - 1) * len(TASKS) + tasks[rows]
            for place, count in zip(*np.unique(places, return_counts=True), strict=True):
                counts[place // len(TASKS)][TASKS[place % len(TASKS)]] += int(count)
        return counts

    def items_with(self, tasks: Sequence[str], count: int) -> list[int]:
        """Up to `count` items that have a sample of these tasks, spread over the whole mixture."""
        wanted = np.isin(np.concatenate(self._tasks), [number for number, task in enumerate(TASKS) if task in tasks])
        places = np.flatnonzero(wanted[self._rows])
        spread = places[np.linspace(0, len(places) - 1, min(count, len(places))).astype(int)]
        return np.unique(np.searchsorted(self._edges, spread, side="right") - 1).tolist()

    def count_videos(self) -> int:
        """Windows of one file count apart."""
        frames = np.concatenate([table.frames() for table in self.tables])[self._used()]
        return len(np.unique(frames[frames != b""]))

    def missing(self, rank: int = 0, processes: int = 1) -> Iterator[str]:
        """A problem for each sample whose video is not there, in this rank's share of the rows."""
        used = self._used()
        used[: len(used) * rank // processes] = used[len(used) * (rank + 1) // processes :] = False
        for table, (first, last) in zip(self.tables, pairwise(self._firsts), strict=True):
            absent = table.absent(used[first:last])
            yield from (f"{table.path}:{line}: {os.fsdecode(path)}: no such file or folder" for line, path in absent)

    def _used(self) -> np.ndarray:
        used = np.zeros(self._firsts[-1], bool)
        used[self._rows] = True
        return used

    def _plan(self) -> Iterator[pa.RecordBatch]:
        rows, repeats = [], []
        uses: dict[str, np.ndarray] = {}  # For each file, how often each row has come as each task.
        for source, tasks, first in zip(self.sources, self._tasks, self._firsts, strict=False):
            good, (whole, share) = np.flatnonzero(tasks >= 0), divmod(source.repeat, 1)
            drawn = good[random.Random(self._seed).sample(range(len(good)), round(share * len(good)))]
            if not len(good) * whole + len(drawn):
                raise ValueError(f"{source.file}: gives no sample to train on; mend its rows or raise its repeat")
            used = uses.setdefault(str(source.file), np.zeros((len(tasks), len(TASKS)), np.int16))
            for own in [*[good] * int(whole), drawn]:
                used[own, tasks[own]] += 1
                rows.append(own + first)
                repeats.append(used[own, tasks[own]])
        every = np.concatenate(rows)
        frames = np.concatenate([table.frames() for table in self.tables])[every]
        order, edges = _group(frames, np.concatenate(repeats), self._size, self._seed)
        yield pa.record_batch([pa.LargeListArray.from_arrays(edges, every[order])], schema=_PLAN)


def items_of(
    given: Mixture | StrPath | Iterable[Sample], size: int, seed: int, on_error: OnError
) -> Mixture | list[list[Sample]]:
    """The items of a `Mixture`, of a file, or of samples that are in memory."""
    if isinstance(given, Mixture):
        return given
    if isinstance(given, str | os.PathLike):
        if Path(given).is_file():
            return Mixture([SampleFile(given)], size, seed, on_error)
        given = read_samples(given, on_error=on_error)  # A pipe can be read only once.
    samples, numbers = list(given), dict[object, int]()
    seen, repeats = Counter[object](), []
    for sample in samples:
        seen[same := (sample.file, sample.id, sample.task)] += 1
        repeats.append(seen[same])
    frames = [b"" if s.video is None else b"%d" % numbers.setdefault(s.video_key, len(numbers)) for s in samples]
    order, edges = _group(np.array(frames, "S"), np.array(repeats, int), size, seed)
    return [[samples[index] for index in order[first:last]] for first, last in pairwise(edges)]


def _recast(table: SampleTable, task: str | None, on_error: OnError) -> np.ndarray:
    """Each row's task as it is trained, or -1. Whether a sample can be recast depends on its task alone."""
    if task is None:
        return table.tasks
    tasks = np.where(table.tasks < 0, -1, TASKS.index(task)).astype(np.int8)
    for kind in range(len(TASKS)):
        for number in np.flatnonzero(table.tasks == kind):
            try:
                recast(table[int(number)], task)
                break
            except ValueError as error:
                on_error(error)
                tasks[number] = -1
    return tasks


def _group(frames: np.ndarray, repeats: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples' places, item after item, and where each item begins and the last one ends.

    Videos come in the order of their first samples, and a video's items are of nearly equal size. The repeats of a
    sample go to different items. A stored run resumes only as long as this order stays.
    """
    order = np.lexsort((repeats, *frames.astype("S16").view(np.uint64).reshape(-1, 2).T))  # Numbers sort faster.
    begins = np.ones(len(order), bool)
    frames, repeats = frames[order], repeats[order]
    begins[1:] = (frames[1:] != frames[:-1]) | (repeats[1:] != repeats[:-1]) | (frames[1:] == b"")
    leaders = order[begins][np.cumsum(begins) - 1]  # The first sample of each sample's group.
    by_leader = np.argsort(leaders, kind="stable")
    order, begins = order[by_leader], np.append(begins[by_leader], True)
    edges, shuffler = np.flatnonzero(begins), random.Random(seed)
    large = np.flatnonzero(np.diff(edges) > size)
    for first, last in zip(edges[large].tolist(), edges[large + 1].tolist(), strict=True):
        shuffler.shuffle(order.data[first:last])  # type: ignore[arg-type]
    group = np.cumsum(begins[:-1]) - 1
    counts = -(-np.diff(edges) // size)  # Each group is dealt out to so many items, like cards.
    item = (np.cumsum(counts) - counts)[group] + (np.arange(len(order)) - edges[group]) % counts[group]
    return order[np.argsort(item, kind="stable")], np.append(0, np.cumsum(np.bincount(item)))
