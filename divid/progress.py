"""Progress bars that show on a terminal and stay quiet in a pipe."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from threading import Lock
from typing import TypeVar

T = TypeVar("T")

_terminal = Lock()  # The outermost step owns the terminal; steps inside or beside it stay quiet.


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar on stderr while the block runs. Yields a function that advances it by an amount."""
    watched = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"  # Ranks share one terminal.
    if not watched or not _terminal.acquire(blocking=False):
        yield lambda amount: None
        return
    try:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(description), total=total)
            yield lambda amount: bar.advance(task, amount)
    finally:
        _terminal.release()


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items` under a progress bar."""
    with progress(description, len(items) if total is None and isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance(1)
