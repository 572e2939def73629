"""A transcript is timed text. This finds phrases in it, and the passages that match a question."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import regex

_SAME_WORD = 0.82  # "Maria" and "Mariah" are this alike, and "Tuesday" and "Thursday" are not.
_PAUSE_S = 3.0  # A phrase does not go on after so long a pause.
_PASSAGE_CUES = 2  # A matching cue comes with so many on each side.
_SMALL_WORDS = "a an the and or but of to in on at for is are was were am be it that this so just um uh s m re ll ve d"
_WORD = regex.compile(
    r"(?P<currency>[$€£])?(?P<number>\d+(?:,\d{3})*(?:\.\d+)?)(?P<ordinal>(?:st|nd|rd|th)\b)?"
    r"|[%\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\p{L}\p{M}]+"
)
_SPELT = {"%": "percent", "$": "dollars", "€": "euros", "£": "pounds", "dr": "doctor", "mr": "mister", "ok": "okay"}
_SAYING = re.compile(
    r"(?:when (?:does |did )?)?(?:some(?:one|body)|s?he|they"
    r"|(?:an?|the) (?:man|woman|person|boy|girl|child|speaker|narrator|voice))"
    r" (?:says?|said|shouts?|mentions?)\b[\s:,]*(?:that |the (?:words?|phrase) )?(.+)",
    re.IGNORECASE | re.DOTALL,
)


class Cue(NamedTuple):
    """Words, and the seconds of the whole video from and to which they are said."""

    start: float
    end: float
    text: str


Transcript = tuple[Cue, ...]  # in time order


def within(transcript: Sequence[Cue], start: float, end: float) -> Transcript:
    return tuple(cue for cue in transcript if cue.end > start and cue.start < end)


def spoken_part(query: str) -> str | None:
    """The words, if the query asks only for speech, as `someone says goodbye` does."""
    match = _SAYING.fullmatch(query.strip())
    return match[1] if match else None


def find_phrase(transcript: Sequence[Cue], query: str) -> list[tuple[Cue, float]]:
    """Each time that the query is said, with how alike the words are, from 0 to 1. The closest come first.

    Every word must be there, in its order, but for small ones such as "the". Spelling may differ a little.
    """
    wanted = [word for word, _, _ in _words(spoken_part(query) or query)]
    small = set(_SMALL_WORDS.split()) if set(wanted) - set(_SMALL_WORDS.split()) else set()
    wanted = [word for word in wanted if word not in small]
    said = [
        _Word(word, index, *(cue.start + (cue.end - cue.start) * at / len(cue.text) for at in (first, stop)))
        for index, cue in enumerate(transcript)
        for word, first, stop in _words(cue.text)
        if word not in small
    ]
    found, first, texts = [], 0, [word.text for word in said]
    while wanted and first < len(said):
        count, likeness = _match(wanted, texts[first : first + 2 * len(wanted)])
        run = said[first : first + count]
        cues = transcript[run[0].cue : run[-1].cue + 1] if run else ()
        if run and all(b.start - a.end < _PAUSE_S for a, b in pairwise(cues)):
            found.append((Cue(run[0].start, run[-1].end, " ".join(cue.text for cue in cues)), likeness))
            first += count - 1
        first += 1
    return sorted(found, key=lambda pair: -pair[1])


def passages_for(transcript: Transcript, question: str, fits: Callable[[Sequence[Cue]], bool]) -> Transcript:
    """As much as `fits`: the passages that share rare words with the question, and then an even spread."""
    words = [{word[:5] for word, _, _ in _words(cue.text)} for cue in transcript]  # A crude stem.
    counts = Counter(word for own in words for word in own)
    asked = {word[:5] for word, _, _ in _words(question) if word not in _SMALL_WORDS.split()}
    own = [sum(math.log(len(words) / counts[word]) ** 2 for word in sorted(asked & each)) for each in words]
    near = range(-_PASSAGE_CUES, _PASSAGE_CUES + 1)
    merits = [sum(own[at + by] / (1 + abs(by)) for by in near if 0 <= at + by < len(own)) for at in range(len(own))]
    # Multiples of the golden ratio spread evenly, however many are taken.
    order = sorted(range(len(own)), key=lambda at: (-merits[at], at // len(near) * 0.618034 % 1))
    low, high = 0, len(order)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits([transcript[at] for at in sorted(order[:middle])]) else (low, middle - 1)
    return tuple(transcript[at] for at in sorted(order[:low]))


class _Word(NamedTuple):
    text: str
    cue: int
    start: float
    end: float


def _words(text: str) -> Iterator[tuple[str, int, int]]:
    """Each word in lower case, with where it stands. Numbers are spelt out, since a transcript may have either."""
    for match in _WORD.finditer(text):
        spelt = _SPELT.get(word := match[0].casefold(), word)
        if (number := (match["number"] or "").replace(",", "")) and len(number) < 10:
            from num2words import num2words

            kind = "ordinal" if match["ordinal"] and number.isdecimal() else "cardinal"
            spelt = f"{num2words(number, to=kind)} {_SPELT.get(match['currency'], '')}"
        yield from ((part, *match.span()) for part in regex.findall(r"\w+", spelt))


def _match(wanted: Sequence[str], said: Sequence[str]) -> tuple[int, float]:
    """How many of the first words `said` are those `wanted`, or 0; and their likeness. One word may be spelt as two."""
    asked = heard = 0
    likeness = 1.0
    while asked < len(wanted):
        for ours, theirs in ((1, 1), (1, 2), (2, 1)):
            a, b = "".join(wanted[asked : asked + ours]), "".join(said[heard : heard + theirs])
            matcher = SequenceMatcher(None, a, b) if ours == theirs and a[:1] == b[:1] else None
            if (alike := 1.0 if a == b else matcher.ratio() if matcher else 0.0) >= _SAME_WORD:
                break
        else:
            return 0, 0.0
        asked, heard, likeness = asked + ours, heard + theirs, min(likeness, alike)
    return min(heard, len(said)), likeness
