"""What a task of lmms-eval asks, in Divid's terms, and which of its questions share a video."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL.Image import Image


class Visual(NamedTuple):
    """A video, a window of one, or an image."""

    source: str | Image
    start: float | None = None
    end: float | None = None


@dataclass
class Question:
    where: str  # the task and the document
    visuals: list[Visual] = field(default_factory=list)
    system: str | None = None
    texts: list[str] = field(default_factory=list)  # question, answer, ..., question

    def messages(self) -> list[dict[str, Any]]:
        """Its text as a chat."""
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(self.texts)]


def from_text(where: str, text: str, visuals: Any) -> Question:
    """From a task's `doc_to_text` and `doc_to_visual`."""
    visuals = visuals if isinstance(visuals, list | tuple) else [] if visuals is None else [visuals]
    content = [*({"type": "video", "url": visual} for visual in visuals), {"type": "text", "text": text}]
    return from_messages(where, [{"role": "user", "content": content}])


def from_messages(where: str, messages: Sequence[Mapping[str, Any]]) -> Question:
    """From a task's `doc_to_messages`."""
    question = Question(where)
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        visuals = [_visual(where, part) for part in parts if part["type"] != "text"]
        if visuals and (question.texts or role != "user"):
            raise ValueError(f"{where}: Divid takes videos and images only in the first user message")
        question.visuals += visuals
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        if role == "system" and index == 0:
            question.system = text
        elif role == ("user", "assistant")[len(question.texts) % 2]:
            question.texts.append(text.replace("<image>", "") if visuals else text)  # lmms-eval's mark for a picture
        else:
            raise ValueError(f"{where}: the user and the assistant must take turns, but message {index} is {role!r}")
    if len(question.texts) % 2 == 0:
        raise ValueError(f"{where}: the last message must be the user's")
    return question


def _visual(where: str, part: Mapping[str, Any]) -> Visual:
    source = part.get("url")
    if isinstance(source, Mapping):  # A window, as `doc_to_visual` gives it.
        part, source = {**part, **source}, source.get("path") or source.get("url")
    if part["type"] not in ("video", "image") or not isinstance(source, str | os.PathLike | Image):
        raise ValueError(f"{where}: Divid reads files and PIL images, not {part['type']} as {type(source).__name__}")
    window = (part.get(f"{edge}_time", part.get(f"video_{edge}")) for edge in ("start", "end"))
    return Visual(source if isinstance(source, Image) else os.fspath(source), *window)


def by_video(questions: Iterable[Question]) -> Iterator[dict[int, Question]]:
    """The questions, by their number, in groups that see the same.

    Those on files are gathered from the whole task. Decoded pictures are too large to hold, so only neighbours join.
    """
    on_files: dict[object, dict[int, Question]] = {}
    neighbours: dict[int, Question] = {}
    last = None
    for index, question in enumerate(questions):
        key = question.system, *(visual._replace(source=_name(visual.source)) for visual in question.visuals)
        if not any(isinstance(visual.source, Image) for visual in question.visuals):
            on_files.setdefault(key, {})[index] = question
            continue
        if neighbours and key != last:
            yield neighbours
            neighbours = {}
        neighbours[index], last = question, key
    yield from filter(None, [neighbours, *on_files.values()])


def _name(source: str | Image) -> str:
    if isinstance(source, str):
        return source
    return f"{source.size} {hashlib.sha256(source.convert('RGBA').tobytes()).hexdigest()}"
