"""How Video-MME and MVBench put a question with options."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from divid.data.samples import Sample
from divid.evaluation.benchmark import Benchmark
from divid.evaluation.subtitles import Subtitles
from divid.storage.files import StrPath


class Wording(ABC):
    """A benchmark's own prompt, in place of the model's."""

    system: str | None = None
    opening = ""  # The answer is made to begin with it.
    record: dict[str, Any]  # What a resumed run must agree on.

    @abstractmethod
    def write(self, sample: Sample, times: Sequence[float]) -> str:
        """The prompt for a question on the frames at `times`."""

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

    def write(self, sample: Sample, times: Sequence[float]) -> str:
        said = [cue.text for cue in self._subtitles.on_screen(sample, times) if cue.text] if self._subtitles else []
        options = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False))
        subtitles = ["This video's subtitles are listed below:", *said] if said else []
        return "\n".join([*subtitles, self._INSTRUCTION, str(sample.question), *options, "The best answer is:"])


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

    def write(self, sample: Sample, times: Sequence[float]) -> str:
        options = (f"({letter}) {option}" for letter, option in zip(ascii_uppercase, sample.options, strict=False))
        lines = [f"{self.system}Question: {sample.question}", "Options:", *options, "Only give the best option."]
        return "\n".join(lines)

    def kept(self, answer: str) -> str:
        return "(" + answer.partition("(")[2].strip().partition("\n")[0]
