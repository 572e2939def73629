"""Reading the values inside a row or a reply: times, spans, ids and keys. Callers add the file and line to an error."""

import difflib
import math
import numbers
import re
from collections.abc import Collection, Mapping

Span = tuple[float, float]

MAX_SECONDS = 1e9

_NUMBER = re.compile(r"([+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s?(?:s|secs?|seconds?)?")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")


class Numeral(str):
    """The spelling of a number that was not in quotes."""


def to_seconds(value: object) -> float:
    """A time from a number, a number as text, `1:05` or `1:02:03.5`."""
    if isinstance(value, str) and len(value) < 64:
        text = value.strip().lower()
        if number := _NUMBER.fullmatch(text):
            value = float(number[1])
        elif clock := _CLOCK.fullmatch(text):
            value = clock_seconds(clock[0])
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise ValueError(f"{value!r:.60} is not a time; write seconds as 65.5, or 1:05.5")
    seconds = math.inf if isinstance(value, int) and abs(value) > MAX_SECONDS else float(value)  # No overflow.
    if not abs(seconds) <= MAX_SECONDS:
        shown = "NaN" if math.isnan(seconds) else f"{value!r:.60}"
        raise ValueError(f"{shown} is not a time; give a finite number of seconds, at most {MAX_SECONDS:,.0f}")
    return seconds


def clock_seconds(clock: str) -> float:
    """The seconds of `1:05.1`, rounded once, so that they equal 65.1 exactly."""
    whole, _, fraction = clock.replace(",", ".").partition(".")
    seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(whole.split(":"))))
    return float(f"{seconds}.{fraction}")


def to_spans(value: object, *, scored: bool = False) -> tuple[Span, ...]:
    """Spans from a list of them or from a single one. With `scored`, each in a list may end with a confidence."""
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ValueError(f"{value!r:.60} is not a list of spans; write [[start, end], ...]")
    if value and not any(isinstance(item, list | tuple | Mapping) for item in value):
        return (_to_span(value, scored=False),)
    return tuple(_to_span(item, scored=scored) for item in value)


def _to_span(value: object, *, scored: bool) -> Span:
    if isinstance(value, Mapping) and "start" in value and "end" in value:
        value = value["start"], value["end"]
    if not isinstance(value, list | tuple) or not 2 <= len(value) <= 2 + scored:
        raise ValueError(f"{value!r:.60} is not a span; write [start, end]")
    return to_seconds(value[0]), to_seconds(value[1])


def to_text(value: object) -> str:
    """Text with no white space at its ends. A number is taken as its spelling, and 14.0 as 14."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected text, not {value!r:.60}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("expected text, not NaN or infinity")
    text = str(value).strip()
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{text!r:.60} holds half of a Unicode surrogate pair; remove it")
    return text


def words_of(text: str) -> list[str]:
    """The runs of letters and digits. Python's own `\\w` would cut a word at each accent, or vowel sign in Hindi."""
    import regex

    return regex.findall(r"\w+", text)


def closest(word: str, known: Collection[str]) -> str | None:
    """The name in `known` that `word` is likely a misspelling of."""
    return next(iter(difflib.get_close_matches(word[:100].strip().lower(), known, n=1, cutoff=0.7)), None)


def choose(name: str, known: Collection[str], what: str) -> str:
    """`name`, if it is one of `known`."""
    if name not in known:
        guess = f" (did you mean {close!r}?)" if (close := closest(name, known)) else ""
        raise ValueError(f"unknown {what} {name!r}{guess}; choose from {', '.join(known)}")
    return name


def final_parts(text: str) -> list[str]:
    """Where to look for a model's answer, best first: in its `<answer>` tags, then in all after its thinking."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    _, tag, answer = text.rpartition("<answer>")
    return [answer.partition("</answer>")[0], text] if tag else [text]
