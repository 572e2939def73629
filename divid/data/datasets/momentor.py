"""Momentor's Moment-10M: an object of videos, each with a list of dialogues for each kind of task."""

import random
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from divid.data.datasets.records import Records, reading, video_name
from divid.data.json_files import Row, read_entries
from divid.data.prompts import Prompts
from divid.data.text_files import OnError
from divid.data.values import to_seconds, to_spans, to_text

PARTS = {"part_0": "Moment-10M_0.json", "part_1": "Moment-10M_1.json"}

_CAPTIONS = "segment_caption_data"
_BLANK = re.compile(r"\{(moment|SOURCE_CLIP|click_position|instance_class|content)\}")
_PROMPTS = Prompts()


def momentor(path: Path, on_error: OnError) -> Records:
    """Every dialogue of one part."""
    for line, video, kind, index, dialogue in _dialogues(path, on_error):
        with reading(path, line, on_error):
            yield line, _sample(video, kind, index, dialogue)


def momentor_captions(folder: Path, on_error: OnError, count: int) -> Records:
    """`count` segment captions of both parts. They look drawn at random, and are the same in every conversion."""
    files = [folder / name for name in PARTS.values()]
    total = sum(kind == _CAPTIONS for file in files for _, _, kind, _, _ in _dialogues(file, str))
    if total < count:
        warnings.warn(f"{folder}: holds {total:,} segment captions, not {count:,}; all are taken", stacklevel=1)
    wanted, draw = count, random.Random(0).random
    for file in files:
        for line, video, kind, index, dialogue in _dialogues(file, on_error):
            if kind != _CAPTIONS:
                continue
            if draw() * total < wanted:  # Selection sampling: exactly `count`, in one pass.
                wanted -= 1
                with reading(file, line, on_error):
                    yield line, _sample(video, kind, index, dialogue) | {"file": file}
            total -= 1


def _dialogues(path: Path, on_error: OnError) -> Iterator[tuple[int, str, str, int, Row]]:
    for line, video, kinds in read_entries(path):
        with reading(path, line, on_error):
            for kind, dialogues in kinds.items():
                if not isinstance(dialogues, list):
                    raise TypeError(f"{kind} of {video} is no list")
                yield from ((line, video, kind, index, dialogue) for index, dialogue in enumerate(dialogues))


def _sample(video: str, kind: str, index: int, dialogue: Row) -> dict[str, Any]:
    """A segment's caption is a sample of captioning, as TempGCap's are. All else keeps the authors' wording."""
    name = f"{video}_{kind}_{index}"  # The file is one line, so only this tells a reader which record is meant.
    fields = {"id": name, "video": f"{video_name(video)}.mp4", "type": kind.removesuffix("_data")}
    try:
        variables, turns = dialogue["variables"], dialogue["conversations"]
        said = [(turn["User"], turn["Assistant"]) for turn in ([turns] if isinstance(turns, dict) else turns)]
        if kind == _CAPTIONS and len(said) == 1 and "{moment}" in said[0][0] and "{moment}" not in said[0][1]:
            return fields | {"caption": _filled(said[0][1], variables), "spans": to_spans(variables["moment"])}
        messages = [
            {"role": role, "content": _filled(text, variables)}
            for turn in said
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
    except KeyError as error:
        raise ValueError(f"{name}: the key {error} is missing") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return fields | {"messages": messages}


def _filled(text: str, variables: Row) -> str:
    def spelt(blank: re.Match[str]) -> str:
        value = variables[blank[1]]
        if blank[1] == "click_position":
            time, (x, y) = value
            return f"[{to_seconds(time):.1f} seconds, <{float(x):.2f}, {float(y):.2f}>]"
        return _PROMPTS.write_spans(to_spans(value)) if blank[1] in ("moment", "SOURCE_CLIP") else to_text(value)

    return _BLANK.sub(spelt, text)
