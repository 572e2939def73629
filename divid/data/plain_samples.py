"""Recognising, far faster than `Sample` checks it, a good row that is written in the plain form.

This accepts no row that `Sample` refuses, and refuses none itself: any other row goes the long way.
"""

import math
import string
from functools import lru_cache
from typing import Annotated, Any, Literal, Required

from pydantic import ConfigDict, Field, TypeAdapter
from typing_extensions import TypedDict

from divid.data.json_files import Row
from divid.data.samples import SLACK_S, Task
from divid.data.values import MAX_SECONDS

_BLANK = r"\s\x1c-\x1f"
_NAME = rf"[^/.{_BLANK}]([^/\x00]*[^/{_BLANK}])?"
_Text = Annotated[str, Field(pattern=rf"[^{_BLANK}]")]
_Id = Annotated[str, Field(pattern=rf"^[^{_BLANK}](.*[^{_BLANK}])?$")]
_Path = Annotated[str, Field(pattern=rf"^/?(({_NAME}|\.{_NAME}|\.\.)/)*{_NAME}$")]  # As `Path` would spell it.
_Time = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
_Positive = Annotated[float, Field(gt=0, le=MAX_SECONDS)]


class _Window(TypedDict, total=False):
    __pydantic_config__ = ConfigDict(strict=True, extra="forbid")  # type: ignore[misc]
    start: _Time
    end: _Positive


class _Part(_Window, total=False):
    path: Required[_Path]
    fps: _Positive


class _Message(TypedDict):
    __pydantic_config__ = ConfigDict(strict=True, extra="forbid")  # type: ignore[misc]
    role: Literal["system", "user", "assistant"]
    content: _Text


class _Row(_Window, total=False):
    version: Annotated[int, Field(ge=1, le=1)]
    id: _Id | int
    video: _Path | Annotated[list[_Part], Field(min_length=1)]
    duration: _Positive
    query: _Text
    caption: _Text
    detailed: bool
    question: _Text
    options: Annotated[list[_Text], Field(min_length=1, max_length=len(string.ascii_uppercase))]
    answer: _Text
    messages: Annotated[list[_Message], Field(min_length=2)]
    spans: Annotated[list[Annotated[list[_Time], Field(min_length=2, max_length=2)]], Field(min_length=1)]
    type: _Text
    meta: dict[str, Any]


_LETTERS = list(string.ascii_uppercase)
_is_plain = TypeAdapter(_Row).validator.isinstance_python
_FORMS: dict[Task, list[str]] = {
    "grounding": ["query spans"],
    "captioning": ["caption spans", "caption spans detailed"],
    "grounded_qa": ["question answer spans", "question answer spans options"],
    "qa": ["question answer", "question answer options"],
    "chat": ["messages"],
}
_TASK_OF = {frozenset(keys.split()): task for task, forms in _FORMS.items() for keys in forms}
_TASK_KEYS = frozenset().union(*_TASK_OF)


@lru_cache(1024)
def _task_of(keys: tuple[str, ...]) -> Task | None:
    if "video" not in keys and not {"spans", "start", "end"}.isdisjoint(keys):
        return None
    return _TASK_OF.get(_TASK_KEYS.intersection(keys))


def plain_task(row: Row) -> Task | None:
    """The task of a row that has no nulls, if it is plain and good; else None."""
    if not _is_plain(row):
        return None
    first, last, video = row.get("start", 0.0), row.get("end", math.inf), row.get("video")
    if last <= first:
        return None
    if type(video) is list and any(part.get("end", math.inf) <= part.get("start", 0.0) for part in video):
        return None
    if "spans" in row:
        duration: Any = row.get("duration", last)
        latest = (duration if duration < last else last) + SLACK_S
        for start, end in row["spans"]:
            if not first <= start < end <= latest:
                return None
    if "options" in row:
        answer, options = row.get("answer"), row["options"]
        if answer not in _LETTERS[: len(options)] and answer not in options:
            return None
    if "messages" in row:
        roles = [message["role"] for message in row["messages"]]
        if roles[roles[0] == "system" :] != ["user", "assistant"] * (len(roles) // 2):
            return None
    return _task_of(tuple(row))
