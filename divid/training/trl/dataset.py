"""The rows of a TRL data set: making them from samples, and reading them as Divid's chats."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from divid.data.prompts import Prompts
from divid.data.samples import Sample, is_learnt, read_samples
from divid.data.tasks import to_messages
from divid.extras import require
from divid.storage.files import StrPath
from divid.training.dataset import speech_of

if TYPE_CHECKING:
    from datasets import Dataset

Row = Mapping[str, Any]
Chat = list[dict[str, Any]]

_UNREAD = ("image", "images", "videos", "tools", "chat_template_kwargs")


def to_dataset(samples: StrPath | Iterable[Sample], prompts: Prompts) -> "Dataset":
    """A `datasets.Dataset` for `SFTTrainer` or `GRPOTrainer`. It names the videos, and decodes none.

    Args:
        samples: A file of samples, or the samples themselves.
        prompts: The wording of questions and answers: the processor's `prompts`.

    Returns:
        The columns `prompt`, `completion`, `id`, `task`, `answer` and `spans`, the spans that the model is to find.
    """
    datasets = require("datasets", extra="trl", purpose="to_dataset")
    if not isinstance(prompts, Prompts):
        raise TypeError(f"prompts must be the processor's `prompts`, not a {type(prompts).__name__}")
    rows = []
    for sample in read_samples(samples) if isinstance(samples, str | os.PathLike) else samples:
        if problems := sample.span_problems():
            raise ValueError(f"{sample.where}: {'; '.join(problems)}")
        rows.append(row_of(sample, prompts))
    if not rows:
        raise ValueError("there are no samples to make a data set of")
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


def row_of(sample: Sample, prompts: Prompts) -> dict[str, Any]:
    """One row of `to_dataset`."""
    messages = to_messages(sample, prompts)
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = speech_of(sample, prompts) + first["content"]
    chat: Chat = [{**message, "content": _parts(message["content"])} for message in messages]
    if sample.source is not None:
        window = {key: value for key in ("start", "end") if (value := getattr(sample, key)) is not None}
        _question(chat)["content"].insert(0, {"type": "video", "path": sample.source, **window})
    spans = [] if sample.task == "captioning" else [list(span) for span in sample.spans]
    known = {"id": sample.id, "task": sample.task, "answer": sample.answer, "spans": spans}
    return {"prompt": chat[:-1], "completion": chat[-1:], **known}


def check_columns(row: Row, *choices: tuple[str, ...]) -> None:
    """The row must have one of these sets of columns, and none that TRL would read but Divid does not."""
    if unread := [name for name in _UNREAD if row.get(name)]:
        advice = '; give a path in the column "video", or as {"type": "video", "path": ...} in the first user message'
        raise ValueError(f"Divid does not read the column {unread[0]!r}" + advice * (unread[0] in _UNREAD[:3]))
    if not any(all(name in row for name in names) for names in choices):
        needed = ", or ".join(" and ".join(map(repr, names)) for names in choices)
        raise ValueError(f"the data set has the columns {', '.join(map(repr, row))}; it needs {needed}")


def chat_of(row: Row, *columns: str) -> Chat:
    """The messages of these columns in a row, with the video of its column `video` in the first user message."""
    chat: Chat = []
    for name in columns:
        alone = {"role": "user" if name == "prompt" else "assistant", "content": row[name]}
        if not isinstance(row[name], str | list):
            raise TypeError(f"a row's {name!r} is {row[name]!r:.60}; it must be text or a list of messages")
        messages = [alone] if isinstance(row[name], str) else row[name]
        if name != "prompt" and any(one["role"] == "assistant" and not is_learnt(one) for one in messages):
            raise ValueError(f"a row's {name!r} has an answer that is marked as not to be learnt; move it to 'prompt'")
        chat += [{"role": message["role"], "content": _parts(message["content"])} for message in messages]
    if (video := row.get("video")) is not None:
        question = _question(chat)
        rest = [part for part in question["content"] if part not in ({"type": "video"}, {"type": "image"})]
        if any(part.get("type") != "text" for part in rest):
            raise ValueError(f'a row has the "video" {video!r:.60} and another in its messages; keep one of the two')
        question["content"] = [{"type": "video", "path": video}, *rest]
    return chat


def _parts(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{key: value for key, value in part.items() if value is not None} for part in content]  # Arrow adds those.


def _question(chat: Chat) -> dict[str, Any]:
    if (first := next((message for message in chat if message["role"] == "user"), None)) is None:
        raise ValueError("a conversation needs a user message")
    return first
