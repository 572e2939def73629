"""The output folder of a job that can be killed and resumed: training, an evaluation, or building a data set."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from divid.storage.files import PARTIAL_PREFIX, StrPath, as_path, flush, remove, to_json, write_json
from divid.storage.versions import check_version, located

_VERSION = 1
_LOCK = ".lock"


class RunFolder:
    """Any process may read it, and one holds it. Whatever has its final name there is whole.

    Its record says which run it belongs to. A subclass gives its own words below, and says what counts as results.
    """

    kind, option = "run", "output"  # for messages
    record_name, identity_key = "run.json", "identity"

    def __init__(self, path: StrPath) -> None:
        self.path = as_path(path)
        self.staging = self.path / f"{PARTIAL_PREFIX}save"

    def has_results(self) -> bool:
        """Whether another run would mix its work with what is here."""
        return bool(self.record())

    def record(self) -> dict[str, Any]:
        """What `claim` and `note` wrote, or nothing if no run of this kind did."""
        file = self.path / self.record_name
        with located(str(file)):
            record = json.loads(file.read_bytes()) if file.exists() else None
            if not isinstance(record, dict) or "version" not in record:
                return {}
            check_version(record["version"], _VERSION, "run")
        return record if isinstance(record.get(self.identity_key), dict) else {}

    def note(self, **entries: object) -> None:
        """Add to the record."""
        record = self.record() | {"version": _VERSION} | entries
        write_json(self.path / self.record_name, record)

    def check_ours(self) -> None:
        """Refuse a place that holds anything but a run of this kind."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path}: is a file; {self.option} takes a folder")
        # Listed first: a run that has just begun here writes its record before anything else.
        if any(not path.name.startswith((_LOCK, PARTIAL_PREFIX)) for path in self.path.glob("*")) and not self.record():
            raise FileExistsError(f"{self.path}: holds files that no {self.kind} wrote; choose a new or empty folder")

    def hold(self) -> AbstractContextManager[object]:
        """A context in which no other process holds the folder."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            advice = f"choose another {self.option}"
            raise BlockingIOError(f"{self.path}: another {self.kind} is writing here; {advice}") from None

    @contextmanager
    def claim(self, identity: Mapping[str, Any], **notes: object) -> Iterator[None]:
        """Hold the folder for the run that `identity` describes. Any results in it must be that run's."""
        self.check_ours()
        with self.hold():
            if self.has_results():  # What an earlier release did not record cannot be held against the run.
                now, before = json.loads(to_json([identity, self.record().get(self.identity_key, {})]))
                self._compare({key: before.get(key, value) for key, value in now.items()}, now)
            remove(*self.path.rglob(f"{PARTIAL_PREFIX}*"))  # Left by writers that were killed.
            self.note(**{self.identity_key: identity}, **notes)
            yield

    def publish(self, staged: Path) -> None:
        """Give a finished file or folder of `staging` its final name."""
        flush(staged)
        if (target := self.path / staged.name).is_dir():
            shutil.rmtree(target)
        staged.replace(target)

    def _compare(self, before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> None:
        for key in {**now, **before}:
            old, new = before.get(key), now.get(key)
            if isinstance(old, dict) and isinstance(new, dict):
                self._compare(old, new, f"{prefix}{key}.")
            elif old != new:
                raise ValueError(
                    f"{self.path}: this folder was made with {prefix}{key} = {old!r:.120}, not {new!r:.120}; "
                    f"undo the change to resume it, or choose another {self.option}"
                )
