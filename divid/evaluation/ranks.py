"""The processes of one `torchrun`. They exchange a few objects, on the CPU, before and after their work."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_PATIENCE = timedelta(days=7)  # A rank that is done waits for the slowest. One that dies is noticed at once.


@dataclass(frozen=True)
class Ranks:
    """By default, one process alone."""

    index: int = 0
    count: int = 1
    group: dist.ProcessGroup | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, once all have given theirs."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def from_first(self, job: Callable[[], T]) -> T:
        """Run `job` on the first rank. Every rank gets its result, or its refusal."""
        outcome: Any = None
        if self.index == 0:
            try:
                outcome = job()
            except (ValueError, OSError) as error:
                outcome = error
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """The ranks of the caller's process group, or else those that the environment describes."""
    if dist.is_available() and dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo", timeout=_PATIENCE)
        group = None
    else:
        yield Ranks()
        return
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)
