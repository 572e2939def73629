"""The sample format: one JSON object a line, for training and evaluation alike."""

import itertools
import math
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from divid.data.json_files import Row, read_rows
from divid.data.text_files import OnError, stop
from divid.data.values import Numeral, Span, closest, to_seconds, to_spans, to_text
from divid.storage.files import StrPath, as_path, write_rows
from divid.storage.scratch import Scratch
from divid.storage.versions import check_version, located

Task = Literal["grounding", "captioning", "grounded_qa", "qa", "chat"]

VERSION = 1
SLACK_S = 0.1  # Times are written to a tenth of a second, so a span may pass the end by that much.

_TASK_KEYS = ("query", "caption", "question", "messages")
_OTHER_NAMES = {
    "image": "video",
    "path": "video",
    "sentence": "query",
    "timestamps": "spans",
    "choices": "options",
    "conversations": "messages",
}


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


def _join_text_parts(content: Any) -> Any:
    """Content as transformers writes it: a list of typed parts, among them a mark for where the video goes."""
    if not isinstance(content, list):
        return content
    parts = [part for part in content if part not in ({"type": "video"}, {"type": "image"})]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError('only text belongs here; give the video or image as the sample\'s "video"')
    return "\n".join(part["text"] for part in parts)


_Text = Annotated[str, BeforeValidator(to_text), AfterValidator(_not_empty)]
_Seconds = Annotated[float, BeforeValidator(to_seconds), Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Window(_Strict):
    start: _Seconds | None = None
    end: _Seconds | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f'"end" ({self.end}) must come after "start" ({self.start or 0})')
        return self


class Part(_Window):
    """A file, or its stretch from `start` to `end`, in a video that is played from several."""

    path: _Text
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None  # of a folder of frames with no times.json

    @model_serializer(mode="wrap")
    def _without_an_unset_rate(self, serialise: Callable[[Self], Row]) -> Row:
        """Stored evaluations know their questions by a hash of this form, from before there was a rate."""
        return {key: value for key, value in serialise(self).items() if key != "fps" or value is not None}


class Message(_Strict):
    """One turn of a chat. An answer with `loss` false is only context: the model reads it, and does not learn it."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[_Text, BeforeValidator(_join_text_parts)]
    loss: bool = True

    @model_serializer(mode="wrap")
    def _marked_only_if_not_learnt(self, serialise: Callable[[Self], Row]) -> Row:
        return {key: value for key, value in serialise(self).items() if key != "loss" or not value}


class Sample(_Window):
    """One example. Its keys say which `task` it is. Times are seconds of the whole video, also with a window."""

    id: _Text
    video: _Text | tuple[Part, ...] | None = None
    duration: Annotated[_Seconds, Field(gt=0)] | None = None
    query: _Text | None = None
    caption: _Text | None = None
    detailed: bool = False
    question: _Text | None = None
    options: tuple[_Text, ...] = Field(default=(), max_length=len(string.ascii_uppercase))
    answer: _Text | None = None
    messages: tuple[Message, ...] = ()
    spans: Annotated[tuple[Span, ...], BeforeValidator(to_spans)] = ()
    subtitles: _Text | None = None
    type: _Text | None = None
    meta: dict[str, Any] = Field(default_factory=dict)
    file: str | None = Field(default=None, exclude=True)
    line: int | None = Field(default=None, exclude=True)

    @property
    def task(self) -> Task:
        """What the model is asked to do."""
        if self.question is not None:
            return "grounded_qa" if self.spans else "qa"
        if self.query is not None:
            return "grounding"
        return "chat" if self.caption is None else "captioning"

    @property
    def where(self) -> str:
        """`file:line`, to begin a message with."""
        return f"sample {self.id!r}" if self.file is None else f"{self.file}:{self.line}"

    @property
    def source(self) -> str | list[dict[str, Any]] | None:
        """The video as `divid.video.read_frames` takes it."""
        if isinstance(self.video, tuple):
            return [part.model_dump(exclude_none=True) for part in self.video]
        return self.video

    @property
    def video_key(self) -> tuple[object, ...]:
        """Hashable, and equal for samples that show the same frames."""
        return self.video, self.start or 0.0, self.end

    def under(self, root: StrPath) -> Self:
        """This sample with its relative paths taken from `root`."""
        return self.with_paths(lambda path: str(Path(root, path).absolute()))

    def span_problems(self, duration: float | None = None) -> list[str]:
        """What is wrong with the spans, given the video's true `duration` or else the sample's own."""
        duration = self.duration if duration is None else duration
        first, last = self.start or 0.0, min(self.end or math.inf, math.inf if duration is None else duration)
        problems = []
        for start, end in self.spans:
            if end < start:
                problems.append(f"span [{start}, {end}] ends before it starts")
            elif end == start:
                problems.append(f"span [{start}, {end}] is empty")
            elif start < max(0.0, first - SLACK_S):
                problems.append(f"span [{start}, {end}] starts before the {'window' if first else 'video'} does")
            elif end > last + SLACK_S:
                what = "window" if last == self.end else "video"
                problems.append(f"span [{start}, {end}] ends after the {what}, which ends at {round(last, 3)} s")
        return problems

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """This sample with `change` applied to the path of its subtitles, and of its video or each part."""
        paths: dict[str, object] = {} if self.subtitles is None else {"subtitles": change(self.subtitles)}
        if isinstance(self.video, tuple):
            parts = tuple(part.model_copy(update={"path": change(part.path)}) for part in self.video)
            return self.model_copy(update=paths | {"video": parts})
        return self if self.video is None else self.model_copy(update=paths | {"video": change(self.video)})

    @model_serializer(mode="wrap")
    def _without_unset_subtitles(self, serialise: Callable[[Self], Row]) -> Row:
        """For the same reason as a `Part` has."""
        return {key: value for key, value in serialise(self).items() if key != "subtitles" or value is not None}

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        row = {key: value for key, value in given.items() if value is not None}  # Tables write null for "absent".
        if isinstance(video := row.get("video"), os.PathLike):
            row["video"] = os.fspath(video)
        elif isinstance(video, list | tuple | Mapping):
            row["video"] = _to_parts([video] if isinstance(video, Mapping) else video)
        elif video is not None and not (isinstance(video, str) and video.strip()):
            raise ValueError(f'"video" must be a path or a list of parts, not {video!r:.60}')
        if isinstance(options := row.get("options"), list | tuple) and options and "answer" in row:
            row["answer"] = _to_letter(row["answer"], [to_text(option) for option in options])
        return row

    @model_validator(mode="after")
    def _check_task(self, info: ValidationInfo) -> Self:
        labelled = info.context is None
        keys = [key for key in _TASK_KEYS if getattr(self, key)]
        if len(keys) != 1:
            raise ValueError(
                f"a sample needs exactly one of {', '.join(_TASK_KEYS)}; this has {' and '.join(keys) or 'none'}"
            )
        needed = {"query": ["video", "spans"], "caption": ["video", "spans"], "question": ["answer"]}.get(keys[0], [])
        if not labelled and self.caption is None:
            needed = [key for key in needed if key == "video"]
        for key in needed:
            if not getattr(self, key):
                raise ValueError(f'a sample with "{keys[0]}" needs "{key}"')
        for key, owner in [("options", "question"), ("answer", "question"), ("detailed", "caption")]:
            if getattr(self, key) and not getattr(self, owner):
                raise ValueError(f'"{key}" belongs with "{owner}", which this sample lacks')
        if self.video is None and (self.spans or self.start or self.end):
            raise ValueError('a sample with times needs "video"')
        if self.video is None and self.subtitles:
            raise ValueError('a sample with "subtitles" needs "video"')
        if self.messages:
            if self.spans:
                raise ValueError('a chat has no "spans"; write the times in its messages')
            roles = [message.role for message in self.messages]
            turns = roles[roles[0] == "system" :] + ["assistant"] * (not labelled and roles[-1] == "user")
            if not turns or turns != ["user", "assistant"] * (len(turns) // 2):
                raise ValueError("messages must alternate from user to assistant, after an optional system message")
            if not self.messages[-1].loss:
                raise ValueError('the last answer has "loss": false, so it serves nothing; leave its turn out')
        return self


def is_learnt(turn: Mapping[str, Any]) -> bool:
    """False for a turn with any trainer's mark for "do not learn this", such as `"loss": false` or `"weight": 0`."""
    marks = ("loss", "loss_scale", "weight", "train", "training", "kto_tag")
    return not any(str(turn.get(mark)).lower() in ("false", "0", "0.0") for mark in marks)


def _to_parts(parts: Iterable[Any]) -> tuple[Part, ...]:
    try:
        made = tuple(
            Part(path=os.fspath(part)) if isinstance(part, str | os.PathLike) else Part.model_validate(part)
            for part in parts
        )
    except ValidationError as error:
        raise ValueError(f"video: {_explain(error, Part)}") from None
    if not made:
        raise ValueError('"video" is an empty list; give at least one part')
    return made


def refuse_index(answer: object, options: int) -> None:
    """A number that is not in quotes may be an option's text, or its place counted from 0 or from 1."""
    if isinstance(answer, int | float | Numeral) and to_text(answer) in map(str, range(options + 1)):
        raise ValueError(
            f"the answer {answer} may be an index, counted from 0 or from 1; "
            "write the option's letter, or its text in quotes"
        )


def _to_letter(given: object, options: list[str]) -> str:
    answer, letters = to_text(given), string.ascii_uppercase[: len(options)]
    refuse_index(given, len(options))
    if len(answer) == 1 and answer in letters:
        return answer
    if answer in options[: len(letters)]:
        return letters[options.index(answer)]
    if (letter := re.fullmatch(r"\(?([A-Z])[.)]?", answer.upper())) and letter[1] in letters:
        return letter[1]
    raise ValueError(f"the answer {answer!r:.60} is neither an option's text nor a letter from A to {letters[-1]}")


def _explain(error: ValidationError, model: type[BaseModel]) -> str:
    first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")  # It may be why a key is missing.
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        owner = Message if len(first["loc"]) > 1 else model
        return _unknown_key(str(first["loc"][-1]), owner)
    if first["type"] == "missing":
        return f'"{place}" is missing'
    if first["type"] == "value_error":
        return f"{place}: " * bool(place) + first["msg"].removeprefix("Value error, ")
    cause = first["msg"].replace("a valid tuple", "a list").replace("Tuple", "List")
    return f"{place}: " * bool(place) + f"{cause[0].lower()}{cause[1:]}; it is {first['input']!r:.60}"


def _unknown_key(key: str, model: type[BaseModel]) -> str:
    known = [name for name, field in model.model_fields.items() if not field.exclude]
    if guess := (model is Sample and _OTHER_NAMES.get(key)) or closest(key, known):
        return f"unknown key {key!r:.60}; did you mean {guess!r}?"
    advice = 'keys of your own go under "meta"' if model is Sample else f"the keys are {', '.join(known)}"
    return f"unknown key {key!r:.60}; {advice}"


def make_sample(file: StrPath, line: int, labelled: bool = True, /, **fields: Any) -> Sample:
    """A sample that comes from `file`, or a ValueError that names the line and one cause."""
    try:
        return Sample.model_validate({**fields, "file": str(file), "line": line}, context=None if labelled else {})
    except ValidationError as error:
        raise ValueError(f"{file}:{line}: {_explain(error, Sample)}") from None


def from_row(row: Row, path: StrPath, line: int, index: int, labelled: bool = True) -> Sample:
    """The sample that the row at `line` stands for. `index` is its id unless it has one."""
    with located(f"{path}:{line}"):
        if (version := row.pop("version", None)) is not None:
            check_version(version, VERSION, "sample")
        for key in {"file", "line"} & row.keys():
            raise ValueError(_unknown_key(key, Sample))
    return make_sample(path, line, labelled, **{"id": index, **row})


def scan_samples(path: StrPath, root: StrPath | None, on_error: OnError, labelled: bool = True) -> Iterator[Sample]:
    """Each sample whose row is well formed, with absolute paths. Its id and its spans are not checked."""
    folder = as_path(Path(path).parent if root is None else root).absolute()
    numbers = itertools.count()  # Broken rows count too, so that mending one leaves the others' default ids alone.

    def broken(error: ValueError) -> None:
        next(numbers)
        on_error(error)

    for line, row in read_rows(path, broken):
        try:
            sample = from_row(row, path, line, next(numbers), labelled)
        except ValueError as error:
            on_error(error)
        else:
            yield sample.under(folder)
    if next(numbers) == 0:
        raise ValueError(f"{path}: holds no samples")


def id_problems(name: str, line: int | None, lines: Scratch) -> list[str]:
    """What is wrong with the id on that line. `lines` gathers where each id was first seen."""
    return [] if lines.add(name, line or 0) else [f"duplicate id {name!r}, first used on line {lines.get(name)}"]


def stream_samples(
    path: StrPath, root: StrPath | None = None, on_error: OnError = stop, labelled: bool = True
) -> Iterator[Sample]:
    """`read_samples`, one at a time."""
    lines = Scratch()
    for sample in scan_samples(path, root, on_error, labelled):
        if problems := sample.span_problems() + id_problems(sample.id, sample.line, lines):
            on_error(ValueError(f"{sample.where}: {'; '.join(problems)}"))
        else:
            yield sample


def read_samples(
    path: StrPath, root: StrPath | None = None, *, on_error: OnError = stop, labelled: bool = True
) -> list[Sample]:
    """The samples of a file, with absolute paths. Relative ones start at `root`, or else at the file's folder.

    A bad row raises a ValueError that names its line. With `on_error`, that error goes there and the row is left out.
    Unless they must be `labelled`, a question may lack its answer, a query its spans, and a chat its last reply.
    """
    return list(stream_samples(path, root, on_error, labelled))


def write_samples(path: StrPath, samples: Iterable[Sample]) -> int:
    """Write samples atomically, and return how many. Paths inside the file's folder are written relative to it."""
    folder = str(as_path(path).absolute().parent).rstrip(os.sep) + os.sep
    moved = (sample.with_paths(lambda video: video.removeprefix(folder)) for sample in samples)
    return write_rows(path, ({"version": VERSION, "id": s.id, **s.model_dump(exclude_defaults=True)} for s in moved))
