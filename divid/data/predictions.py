"""The prediction format: what a model answered for each sample, one JSON object a line."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from divid.data.json_files import Row, read_rows
from divid.data.values import Numeral, Span, closest, to_spans, to_text
from divid.storage.files import StrPath, atomic_file
from divid.storage.versions import check_version, located

VERSION = 1

_KEYS = ("id", "spans", "answer", "text")
_CLIPS = "clip_scores"
_QVHIGHLIGHTS = {"qid": "id", "pred_relevant_windows": "spans", "pred_saliency_scores": _CLIPS}


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's result for the sample `id`. A scorer parses `text` for whichever of `spans` and `answer` is None.

    `span_scores` has one score for each span, and `clip_scores` one for each 2 seconds of the video. Higher is better.
    """

    id: str
    spans: tuple[Span, ...] | None = None
    answer: str | None = None
    text: str | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    file: str | None = field(default=None, compare=False)
    line: int | None = field(default=None, compare=False)
    span_scores: tuple[float, ...] | None = field(default=None, kw_only=True)
    clip_scores: tuple[float, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.span_scores is not None and len(self.span_scores) != len(self.spans or ()):
            raise ValueError(f"{self.where}: {len(self.span_scores)} span_scores for {len(self.spans or ())} spans")

    @property
    def where(self) -> str:
        """`file:line`, to begin a message with."""
        return f"prediction {self.id!r}" if self.file is None else f"{self.file}:{self.line}"

    def to_json(self) -> str:
        """The stored form: one line, without its line end."""
        row = {key: value for key in (*_KEYS, _CLIPS) if (value := getattr(self, key)) is not None}
        if self.span_scores:
            row["spans"] = [[*span, score] for span, score in zip(row["spans"], self.span_scores, strict=True)]
        meta = {"meta": self.meta} if self.meta else {}
        return json.dumps({"version": VERSION, **row, **meta}, ensure_ascii=False, allow_nan=False)


def read_predictions(path: StrPath) -> list[Prediction]:
    """The predictions of a file, with their spans as written. Other tools' keys are kept in `meta`.

    The files that QVHighlights' and Video-MME's own scorers take are read too.
    """
    predictions: dict[str, Prediction] = {}
    unscored = []
    for line, given in read_rows(path):
        with located(f"{path}:{line}"):
            for row in _own_rows(given):
                prediction = _from_row(row, str(path), line)
                if (first := predictions.setdefault(prediction.id, prediction)) is not prediction:
                    raise ValueError(f"duplicate id {first.id!r}, first used on line {first.line}; keep one of the two")
                if prediction.span_scores is None and any(score is not None for score in _thirds(row.get("spans"))):
                    unscored.append(prediction.where)
    if unscored:
        what = f"{len(unscored):,} predictions have not a number as each span's score, so their spans rank as written"
        warnings.warn(f"{what}; the first is {unscored[0]}", stacklevel=2)
    return list(predictions.values())


def write_predictions(path: StrPath, predictions: Iterable[Prediction]) -> None:
    """Write predictions atomically."""
    with atomic_file(path) as staged, staged.open("w", encoding="utf-8") as file:
        file.writelines(prediction.to_json() + "\n" for prediction in predictions)


_misspelt = lru_cache(maxsize=256)(partial(closest, known=_KEYS))  # Every row of a file has the same keys.


def _own_rows(row: Row) -> Iterator[Row]:
    if "id" not in row and "qid" in row and len(row.keys() & _QVHIGHLIGHTS.keys()) > 1:
        yield {_QVHIGHLIGHTS.get(key, key): value for key, value in row.items()}
    elif "id" not in row and isinstance(row.get("questions"), list):  # Its "answer" is the true one.
        for question in row["questions"]:
            if not isinstance(question, dict) or not question.keys() >= {"question_id", "response"}:
                raise ValueError('each of "questions" needs "question_id" and "response"')
            yield {"id": question["question_id"], "text": question["response"]}
    else:
        yield row


def _thirds(spans: Any) -> list[Any]:
    """What each span of a valid list gives as its score, or None."""
    return [
        span.get("score") if isinstance(span, dict) else span[2] if len(span) > 2 else None
        for span in ([spans] if isinstance(spans, dict) else spans or ())
        if isinstance(span, list | dict)
    ]


def _to_scores(values: object) -> tuple[float, ...]:
    if not isinstance(values, list):
        raise ValueError(f"{values!r:.60} is not a list of numbers")
    return tuple(map(_to_score, values))


def _to_score(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(score := float(value)):
            return score
    raise ValueError(f"{value!r:.60} is not a score; give a finite number")


def _from_row(row: Row, file: str, line: int) -> Prediction:
    if (version := row.pop("version", None)) is not None:
        check_version(version, VERSION, "prediction")
    meta = {key: value for key, value in row.items() if key not in (*_KEYS, _CLIPS)}
    for key in meta:
        if (guess := _misspelt(key)) and guess not in row:
            raise ValueError(f"unknown key {key!r}; did you mean {guess!r}?")
    if row.get("id") is None:
        raise ValueError('a prediction needs an "id"')
    if meta.keys() - {"meta"} and not row.keys() & (*_KEYS[1:], _CLIPS):
        raise ValueError(f'a prediction needs "spans", "answer" or "text"; this has {", ".join(row):.100}')
    if isinstance(meta.get("meta"), dict):
        meta |= meta.pop("meta")

    def read(key: str, convert: Callable[[Any], Any]) -> Any:
        with located(key):
            return None if row.get(key) is None else convert(row[key])

    name, answer, text = (read(key, to_text) for key in ("id", "answer", "text"))
    answer = Numeral(answer) if isinstance(row.get("answer"), int | float) else answer
    spans, scores = read("spans", lambda value: to_spans(value, scored=True)), {_CLIPS: read(_CLIPS, _to_scores)}
    if any(third is not None for third in _thirds(row.get("spans"))):
        with suppress(ValueError):  # Whatever follows a span's end has always been allowed.
            scores["span_scores"] = _to_scores(_thirds(row["spans"]))
    return Prediction(name, spans, answer, text, meta, file, line, **scores)
