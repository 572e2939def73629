"""Remembering something about each of millions of rows, in constant memory."""

import sqlite3
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any


class Scratch:
    """A mapping in a temporary SQLite file, which is gone once this object is. It is for one thread."""

    def __init__(self) -> None:
        database = sqlite3.connect("", check_same_thread=False)  # The garbage collector may close it from any thread.
        weakref.finalize(self, database.close)
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000;"
            "CREATE TABLE kept (call, key TEXT PRIMARY KEY, value) WITHOUT ROWID"
        )
        self._execute, self._calls = database.cursor().execute, 0

    def add(self, key: str, value: int | str) -> bool:
        """Keep `value`, unless `key` has one already. Returns whether it was new."""
        return self.add_all([key], [value])

    def add_all(self, keys: Sequence[str], values: Sequence[int | str]) -> bool:
        """`add` some hundred pairs at most if every key is new, and else none. Returns whether they were."""
        self._calls += 1  # Undoing by this number is cheaper than SQLite's journal.
        insert = "INSERT OR IGNORE INTO kept VALUES " + ", ".join(["(?1, ?, ?)"] * len(keys))
        try:
            added = self._execute(insert, (self._calls, *chain(*zip(keys, values, strict=True)))).rowcount
            for key in keys if 0 < added < len(keys) else ():
                self._execute("DELETE FROM kept WHERE key = ? AND call = ?", (key, self._calls))
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write a temporary file ({error}); make room, or set TMPDIR") from None
        return added == len(keys)

    def get(self, key: str) -> Any:
        """The value of `key`, or None."""
        return (self._execute("SELECT value FROM kept WHERE key = ?", (key,)).fetchone() or [None])[0]

    def count(self, key: str) -> int:
        """How often this has been called with `key`, counting this time."""
        if not self.add(key, 1):
            self._execute("UPDATE kept SET value = value + 1 WHERE key = ?", (key,))
            return self.get(key)
        return 1
