"""Progress on stderr: a bar on a terminal, and now and then a line in a pipe or a job's log."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Lock, Thread
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[float], None]
Report = Callable[[str, float | None], None]  # a step, and the share of it that is done

_FIRST_LINE_S, _NEXT_LINE_S = 15.0, 60.0
_stderr = Lock()  # The outermost step owns it; steps inside or beside it stay quiet.
_report: ContextVar[Report | None] = ContextVar("report", default=None)


def is_first_rank() -> bool:
    """Whether this process speaks for all those of its launcher, which share one terminal."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def reporting(report: Report) -> Iterator[None]:
    """In this block and on this thread, progress goes to `report` and not to stderr."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Advance]:
    """Show how far the block has come while it runs. Yields a function that advances that by an amount."""
    if (report := _report.get()) is not None:
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done
            done += amount
            report(description, done / total if total else None)

        advance(0)
        yield advance
        return
    if not is_first_rank() or not _stderr.acquire(blocking=False):
        yield lambda amount: None
        return
    try:
        with (_bar if sys.stderr.isatty() else _lines)(description, total) as shown:
            yield shown
    finally:
        _stderr.release()


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items`, and show the progress."""
    with progress(description, len(items) if total is None and isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _lines(description: str, total: float | None) -> Iterator[Advance]:
    """A thread writes them, since a single step may take minutes. Quick work prints nothing."""
    began, done, ended = time.monotonic(), 0.0, Event()

    def advance(amount: float) -> None:
        nonlocal done
        done += amount

    def write() -> None:
        pause_s = _FIRST_LINE_S
        while not ended.wait(pause_s):
            share = f"{done / total:.0%}" if total else f"{done:,.0f} done" if done else "still working"
            print(f"{description}: {share} after {time.monotonic() - began:,.0f} s", file=sys.stderr, flush=True)
            pause_s = _NEXT_LINE_S

    Thread(target=write, name="divid-progress", daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
