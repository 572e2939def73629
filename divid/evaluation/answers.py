"""Reading a short free answer out of a model's text."""

import unicodedata

from divid.data.spans import parse_spans
from divid.data.values import final_parts


def normalise(answer: str) -> str:
    """An answer without its capitals, its extra spaces and its closing punctuation."""
    return " ".join(unicodedata.normalize("NFKC", answer).casefold().split()).rstrip(".!")


def parse_answer(text: str, *, grounded: bool = False) -> str | None:
    """A free answer, without the model's thinking and, if `grounded`, without a last line that gives spans."""
    answer = final_parts(text)[0].strip()
    rest, _, last_line = answer.rpartition("\n")
    return (rest.strip() if grounded and rest and parse_spans(last_line) else answer) or None
