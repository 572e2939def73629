"""The samples that a run leaves out, and its budget for them."""

import math
from collections.abc import Iterable
from pathlib import Path

from divid.data.json_files import read_rows
from divid.storage.files import write_rows
from divid.storage.versions import check_version, located
from divid.training.recipe import DataSection

_VERSION = 1


class BadSamples:
    """Each process notes the problems that it meets. All of them settle those together, and so stop together."""

    def __init__(self, data: DataSection) -> None:
        self.budget = math.inf if data.max_bad_samples is None else data.max_bad_samples
        self.settled: dict[str, int] = {}  # Each problem, and how many steps were done when it was met.
        self.noted: dict[str, None] = {}

    def note(self, problems: Iterable[str]) -> None:
        """Keep the new ones, but no more than it takes to overrun the budget."""
        for problem in problems:
            if problem not in self.settled:
                self.noted[problem] = None
            if len(self.noted) > self.budget:
                return

    def on_error(self, error: ValueError) -> None:
        """For a problem that every process meets, and so may stop at by itself."""
        self.note([str(error)])
        self.check()

    def settle(self, problems: Iterable[str], step: int) -> list[str]:
        """Take what all processes have noted, and return the problems that are new."""
        new = [problem for problem in dict.fromkeys(problems) if problem not in self.settled]
        self.settled |= dict.fromkeys(new, step)
        self.noted = {}
        return new

    def check(self) -> None:
        """Stop if there are more than the budget allows."""
        if len(self.settled) + len(self.noted) <= self.budget:
            return
        problem = [*self.settled, *self.noted][int(self.budget)]
        missing = problem.endswith("no such file or folder")
        advice = "; mend the path, or set the file's root" * missing
        if self.budget:
            advice += f" (bad sample {self.budget + 1:,}, and data.max_bad_samples is {self.budget:,}"
        else:
            advice += " (data.max_bad_samples=N leaves out up to N such samples"
        raise (FileNotFoundError if missing else ValueError)(f"{problem}{advice}; `divid data check` lists them all)")

    def write(self, path: Path) -> None:
        """Name each settled one in a file."""
        write_rows(path, ({"version": _VERSION, "problem": text, "step": step} for text, step in self.settled.items()))

    def restore(self, path: Path, step: int) -> None:
        """Go back to a checkpoint. What was met after it may have been mended since, so it does not count."""
        for line, row in read_rows(path) if path.exists() else ():
            with located(f"{path}:{line}"):
                check_version(row["version"], _VERSION, "list of skipped samples")
                if row.get("step", 0) < step:
                    self.settled[row["problem"]] = row.get("step", 0)
