"""Reads chat messages into a system text, videos, and alternating questions and answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from divid.data.prompts import check_text

Message = Mapping[str, Any]

_SOURCE_KEYS = ("path", "url", "video", "image")
_OPTIONS = ("start", "end", "times")


@dataclass(frozen=True)
class Media:
    """One video or image of a message, and how to read it."""

    source: Any
    options: Mapping[str, Any]  # start, end and times


@dataclass(frozen=True)
class Dialogue:
    system: str | None
    media: list[Media]
    texts: list[str]  # question, answer, question, ...


def read_messages(messages: Sequence[Message]) -> Dialogue:
    """Check the roles, and take the videos and images out of the first user message."""
    if isinstance(messages, str) or not all(isinstance(message, Mapping) for message in messages):
        raise TypeError('a conversation must be a list of {"role": ..., "content": ...}')
    system, media, texts = None, [], list[str]()
    for index, message in enumerate(messages):
        role, expected = message.get("role"), ("user", "assistant")[len(texts) % 2]
        text, found = _read_content(index, message.get("content"))
        if found and (texts or role != "user"):
            raise ValueError(f"message {index} has a video or an image; all of them belong in the first user message")
        media += found
        if role == "system" and index == 0:
            system = text
        elif role == expected:
            texts.append(text)
        else:
            raise ValueError(f"message {index} has the role {role!r} where {expected!r} must come")
    if not texts:
        raise ValueError("a conversation needs a user message")
    return Dialogue(system, media, texts)


def _read_content(index: int, content: Any) -> tuple[str, list[Media]]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, Sequence) or not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(f"message {index}: content must be text or a list of parts, not {content!r}")
    texts, media = [], []
    for given in parts:
        part = {key: value for key, value in given.items() if value is not None}  # Arrow tables fill absent keys so.
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part.get("type") in ("video", "image") and (keys := [key for key in _SOURCE_KEYS if key in part]):
            if unknown := sorted(set(part) - {"type", keys[0], *_OPTIONS}):
                raise ValueError(f"message {index}: a video has no key {unknown[0]!r}; it takes {', '.join(_OPTIONS)}")
            media.append(Media(part[keys[0]], {key: part[key] for key in _OPTIONS if key in part}))
        else:
            raise ValueError(
                f"message {index}: a part of type {part.get('type')!r} has the keys {sorted(part)}; it must be "
                '{"type": "text", "text": ...}, {"type": "video", "path": ...} or {"type": "image", "path": ...}'
            )
    return check_text("\n".join(texts), f"message {index}"), media
