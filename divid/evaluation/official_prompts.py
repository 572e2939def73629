"""How Video-MME, MVBench and CG-Bench put their own questions, with the subtitles that are on screen at the frames."""

import ast
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, Self

from divid.data.samples import Sample
from divid.data.text_files import read_text
from divid.evaluation.benchmark import Benchmark
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath

Task = Literal["long_acc", "miou"]

# CG-Bench's repository has no licence, so its instructions are read from the user's clone. These stand in for them.
_STAND_INS = {
    "long_acc": "Watch the frames and pick the option that best answers the question below. Pick one even if unsure.\n"
    'Reply with this alone, where X is its capital letter:\n\n```json\n{"result": "X"}\n```\n\n',
    "miou": "Find the one to five stretches of the video that show the answer to the question below.\n"
    'Reply with this alone, in seconds:\n\n```json\n{"result": [[start, end], ...]}\n```\n\n',
}


class Cue(NamedTuple):
    start_ms: int
    end_ms: int
    text: str


class Subtitles:
    """From the files `<video>.srt` anywhere below a folder. Not every video need have one."""

    def __init__(self, folder: Path, samples: Sequence[Sample]) -> None:
        self._videos = {sample.id: Path(str(sample.video)).stem for sample in samples}
        files = {path.stem: path for path in sorted(folder.rglob("*.srt"))}
        self._cues = {video: _read_cues(files[video]) for video in sorted(files.keys() & set(self._videos.values()))}

    def __bool__(self) -> bool:
        return bool(self._cues)

    @property
    def record(self) -> Mapping[str, Any]:
        """What a resumed run must agree on."""
        return {"videos_with_subtitles": len(self._cues), "subtitles_hash": digest(self._cues)}

    def on_screen(self, sample: Sample, times: Sequence[float]) -> Iterator[Cue]:
        """In the order of the frames, each cue once."""
        cues = self._cues.get(self._videos[sample.id], ())
        shown = (cue for time in times for cue in cues if cue.start_ms < round(time * 1000) < cue.end_ms)
        return iter(dict.fromkeys(shown))


def _read_cues(path: Path) -> list[Cue]:
    import pysubs2

    text = read_text(path) if path.stat().st_size else ""
    events = pysubs2.SSAFile.from_string(text, format_="srt")
    if text.strip() and not events:
        raise ValueError(f"{path}: holds no subtitle in the SubRip format; mend it or remove it")
    return [Cue(event.start, event.end, " ".join(event.text.replace("\\N", " ").split())) for event in events]


class Wording(ABC):
    """A benchmark's own prompt, in place of the model's."""

    system: str | None = None
    opening = ""  # The answer is made to begin with it.
    record: dict[str, Any]  # What a resumed run must agree on.

    @abstractmethod
    def write(self, sample: Sample) -> str:
        """The prompt for a question."""

    def subtitles(self, sample: Sample, times: Sequence[float]) -> str:
        """The text between the frames at `times` and the prompts."""
        return ""

    def kept(self, answer: str) -> str:
        """What of the answer goes to the scorer."""
        return answer


class VideoMMEWording(Wording):
    """That of its README. With subtitles, a prompt has only those that are on screen at its frames."""

    _INSTRUCTION = (
        "Select the best answer to the following multiple-choice question based on the video. "
        "Respond with only the letter (A, B, C, or D) of the correct option."
    )

    def __init__(self, benchmark: Benchmark, subtitles: StrPath | None) -> None:
        self._subtitles = None if subtitles is None else Subtitles(Path(subtitles), benchmark.samples)
        if subtitles is not None and not self._subtitles:
            raise FileNotFoundError(f"{subtitles}: holds no <videoID>.srt of these videos; unpack subtitle.zip there")
        self.record = {"instruction": self._INSTRUCTION, "subtitles": subtitles is not None}
        self.record |= self._subtitles.record if self._subtitles else {}

    def subtitles(self, sample: Sample, times: Sequence[float]) -> str:
        said = [cue.text for cue in self._subtitles.on_screen(sample, times) if cue.text] if self._subtitles else []
        return "\n".join(["This video's subtitles are listed below:", *said, ""]) if said else ""

    def write(self, sample: Sample) -> str:
        options = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False))
        return "\n".join([self._INSTRUCTION, str(sample.question), *options, "The best answer is:"])


class MVBenchWording(Wording):
    """That of its `mvbench.ipynb`, which gives the instruction twice: as the system message, and in the prompt."""

    system = (
        "Carefully watch the video and pay attention to the cause and sequence of events, the detail and movement of "
        "objects, and the action and pose of persons. Based on your observations, select the best option that "
        "accurately addresses the question.\n"
    )
    opening = "Best option:("

    def __init__(self) -> None:
        self.record = {"system": self.system, "opening": self.opening}

    def write(self, sample: Sample) -> str:
        options = (f"({letter}) {option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False))
        lines = [f"{self.system}Question: {sample.question}", "Options:", *options, "Only give the best option."]
        return "\n".join(lines)

    def kept(self, answer: str) -> str:
        return "(" + answer.partition("(")[2].strip().partition("\n")[0]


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
