"""A training run's folder: its checkpoints and its result."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from divid.data.json_files import read_json
from divid.storage.files import match_modes, write_json
from divid.storage.run_folder import RunFolder

_SIZES = "sizes.json"


class TrainingFolder(RunFolder):
    """Only the first process claims it and changes it."""

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))

    def newest_checkpoint(self) -> Path | None:
        """Where to resume. One that was damaged since, say by a copy that was cut short, is an error."""
        if (newest := next(reversed(self.checkpoints()), None)) is not None:
            found = _sizes(newest)
            for name, size in (read_json(newest / _SIZES) if _SIZES in found else {_SIZES: 0}).items():
                if found.get(name) != size:
                    raise ValueError(f"{newest}: {name} is missing or cut off; remove this checkpoint, and run again")
        return newest

    def has_results(self) -> bool:
        return "result" in self.record() or bool(self.checkpoints())

    def publish_checkpoint(self, name: str, keep: int) -> None:
        """Move a checkpoint out of `staging`, and only then drop the oldest."""
        write_json(self.staging / name / _SIZES, _sizes(self.staging / name))
        match_modes(self.staging)
        self.publish(self.staging / name)
        for old in self.checkpoints()[:-keep]:
            old.rename(self.staging / old.name)
        shutil.rmtree(self.staging)

    def publish_result(self, result: Mapping[str, float]) -> None:
        """Move the model out of `staging`. Its config goes last, so that the folder loads only once all is there."""
        match_modes(self.staging)
        for path in sorted(self.staging.iterdir(), key=lambda path: path.name == "config.json"):
            self.publish(path)
        self.staging.rmdir()
        self.note(result=dict(result))


def _sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
