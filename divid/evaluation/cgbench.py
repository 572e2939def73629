"""CG-Bench's own way of asking: one prompt for the answer and one for the clues, with subtitles and frame times."""

import ast
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, Self

from divid.data.samples import Sample
from divid.data.text_files import read_text
from divid.evaluation.benchmark import Benchmark
from divid.evaluation.subtitles import Subtitles

Task = Literal["long_acc", "miou"]

# CG-Bench's repository has no licence, so its instructions are read from the user's clone. These stand in for them.
_STAND_INS = {
    "long_acc": "Watch the frames and pick the option that best answers the question below. Pick one even if unsure.\n"
    'Reply with this alone, where X is its capital letter:\n\n```json\n{"result": "X"}\n```\n\n',
    "miou": "Find the one to five stretches of the video that show the answer to the question below.\n"
    'Reply with this alone, in seconds:\n\n```json\n{"result": [[start, end], ...]}\n```\n\n',
}


@dataclass(frozen=True)
class CGBenchPrompts:
    """The protocol of its `run.sh` with the default switches: subtitles, their times and the frames' times."""

    instructions: Mapping[str, str]
    subtitles: Subtitles
    record: dict[str, Any]  # What a resumed run must agree on.

    @classmethod
    def beside(cls, benchmark: Benchmark) -> Self:
        """From the files that a clone of CG-Bench has beside its annotations. What is lacking gets a warning."""
        script, folder = benchmark.file.parent / "run/utils.py", benchmark.file.parent / "cg_subtitles"
        if not script.exists():
            _warn(
                script, "a paraphrase stands in for CG-Bench's instructions; clone github.com/CG-Bench/CG-Bench there"
            )
        if not (subtitles := Subtitles(folder, benchmark.samples)):
            _warn(folder / "*.srt", "the prompts have no subtitles; unpack CG-Bench's subtitles.zip there")
        instructions = _read_instructions(script) if script.exists() else _STAND_INS
        return cls(instructions, subtitles, {"instructions": instructions, **subtitles.record})

    def write(self, task: Task, sample: Sample, times: Sequence[float]) -> str:
        """The prompt for a question on the frames at `times`. It has only the subtitles that those frames show."""
        shown = self.subtitles.on_screen(sample, times)
        lines = [f"[{cue.start_ms / 1000}, {cue.end_ms / 1000}] {cue.text}" for cue in shown]
        blocks = [
            *(["The subtitles of the video are as follows:", "\n".join(lines)] if lines else []),
            f"A total of {len(times)} frames are sampled. Their corresponding timestamps are:",
            ", ".join(str(round(time, 4)) for time in times),
            f"Question: {sample.question}",
            "\n".join(f"{letter}:{option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False)),
        ]
        return self.instructions[task] + "".join(f"{block}\n\n" for block in blocks)


def _warn(lacking: Path, result: str) -> None:
    warnings.warn(f"{lacking}: not found, so {result}, to compare with published figures", stacklevel=1)


def _read_instructions(script: Path) -> dict[str, str]:
    """The script's `SYS` table. Nothing in the script is run."""
    try:
        assignments = (node for node in ast.parse(read_text(script)).body if isinstance(node, ast.Assign))
        table = next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "SYS")
        return {task: str(table[task]) for task in _STAND_INS}
    except (SyntaxError, ValueError, TypeError, KeyError, StopIteration):
        raise ValueError(f"{script}: has no SYS table with the prompts long_acc and miou; restore CG-Bench's") from None
