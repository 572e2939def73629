"""Which items each process trains on, pass after pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Batches:
    """One process's batches for a whole run.

    Shuffled epochs follow each other with no gap, so every step is full, holds the same items for any number of
    processes, and depends on nothing but the seed. The last step is filled from the epoch after the last.
    """

    items: int
    size: int
    passes: int
    seed: int
    rank: int = 0
    processes: int = 1

    def __len__(self) -> int:
        return self.passes

    def __iter__(self) -> Iterator[list[int]]:
        stream = map(int, chain.from_iterable(map(self._epoch, count())))
        for _ in range(self.passes):
            yield list(islice(stream, self.size * self.processes))[self.rank :: self.processes]

    def _epoch(self, epoch: int) -> np.ndarray:
        """Every process holds this, so it is the smallest array that will do."""
        order = np.arange(self.items, dtype=np.min_scalar_type(self.items))
        np.random.default_rng([self.seed, epoch]).shuffle(order)
        return order
