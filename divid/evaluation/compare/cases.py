"""What the methods are asked: a word on a sign that is drawn into a real video, or the user's own questions."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from divid.data.prompts import Prompts
from divid.data.samples import Sample, read_samples
from divid.evaluation.answers import holds_answer, normalise, parse_choice
from divid.storage.disk_cache import digest
from divid.storage.versions import located
from divid.video.fingerprint import fingerprint
from divid.video.read import read_frames
from divid.video.types import Clip, Source

SIGN_QUESTION = "What word is written on the yellow sign?"
PLAIN_QUESTIONS = (
    "Describe the video.",
    "What happens in this video?",
    "Where does this take place?",
    "Which objects can you see?",
)
_WORDS = (
    "banana beach bottle bread camera carrot chair cherry circus coffee copper cotton desert doctor eagle farmer "
    "feather flower hammer harbor honey jacket kitchen letter magnet meadow needle ocean palace parrot pillow pirate "
    "pocket puzzle saddle school shadow spider sugar temple thunder tomato travel turtle valley wallet whale zebra"
)
_LETTER_HEIGHTS = 40 / 512, 20 / 512  # Of the frame's shorter side, in turn.


class Question(NamedTuple):
    """With `options`, the answer is a letter."""

    text: str
    answer: str
    options: tuple[str, ...] = ()

    def worded(self, prompts: Prompts) -> str:
        return prompts.ask_question(self.text, self.options)

    def reading(self, reply: str) -> str:
        """What `reply` says, for comparing it with another."""
        return (parse_choice(reply, self.options) if self.options else None) or normalise(reply)

    def is_right(self, reply: str) -> bool:
        if self.options:
            return parse_choice(reply, self.options) == self.answer
        return holds_answer(reply, self.answer)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One set of frames and its questions. A video's `first` case is timed, and gets the plain questions too."""

    source: Source
    content: str  # its fingerprint
    start: float | None = None
    end: float | None = None
    questions: tuple[Question, ...]
    sign: int | None = None  # which of its video's signs it shows

    @property
    def first(self) -> bool:
        return not self.sign

    @property
    def key(self) -> str:
        return digest(self.content, self.start, self.end, self.questions, self.sign)

    def shown(self, clip: Clip) -> Clip:
        """The video's frames as this case has them."""
        if self.sign is None:
            return clip
        height = max(round(_LETTER_HEIGHTS[self.sign % 2] * min(clip.frames.shape[1:3])), 1)
        return replace(clip, frames=with_sign(clip.frames, self.questions[0].answer, height, random.Random(self.key)))


def with_sign(frames: NDArray[np.uint8], word: str, height: int, rng: random.Random) -> NDArray[np.uint8]:
    """A copy in which two frames in a row show `word` on a yellow card, in letters of `height` pixels."""
    frames, first, font = frames.copy(), rng.randrange(max(len(frames) - 1, 1)), ImageFont.load_default(height)
    high, wide = frames.shape[1:3]
    place = rng.randrange(wide // 4, 3 * wide // 4), rng.randrange(high // 8, 7 * high // 8)
    for frame in frames[first : first + 2]:
        pen = ImageDraw.Draw(picture := Image.fromarray(frame))
        box = np.array(pen.textbbox(place, word.upper(), font, "mm")) + np.array([-1, -1, 1, 1]) * height // 2
        pen.rectangle(box.tolist(), "yellow")
        pen.text(place, word.upper(), "black", font, "mm")
        frame[:] = picture
    return frames


def cases_of(inputs: Sequence[Path], signs: int) -> list[Case]:
    """Each once, video by video. A video that cannot be read is refused here, before any model loads."""
    found = (_of_samples(path) if path.suffix.lower() == ".jsonl" else _of_video(path, signs) for path in inputs)
    return list({case.key: case for cases in found for case in cases}.values())


def _readable(source: Source, start: float | None = None, end: float | None = None) -> str:
    read_frames(source, 1, size=(16, 16), start=start, end=end)
    return fingerprint(source)


def _of_video(path: Path, signs: int) -> Iterator[Case]:
    content, words = _readable(path), _WORDS.split()
    random.Random(content).shuffle(words)
    for sign in range(signs):
        question = Question(SIGN_QUESTION, words[sign % len(words)])
        yield Case(source=path, content=content, questions=(question,), sign=sign)


def _of_samples(path: Path) -> Iterator[Case]:
    groups: dict[object, list[Sample]] = {}
    for sample in read_samples(path):
        if sample.question is None or sample.video is None:
            raise ValueError(f'{sample.where}: a sample to compare on needs a "video", a "question" and its "answer"')
        groups.setdefault(sample.video_key, []).append(sample)
    for samples in groups.values():
        first, questions = samples[0], tuple(Question(str(s.question), str(s.answer), s.options) for s in samples)
        assert first.source is not None
        with located(first.where):
            content = _readable(first.source, first.start, first.end)
        yield Case(source=first.source, content=content, start=first.start, end=first.end, questions=questions)
