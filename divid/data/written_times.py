"""The times in a model's text, however it spells them. Every pattern is bounded, so the cost is linear in the text."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from divid.data.values import clock_seconds

TO = r"(?:to|until|till|til|through|thru|up to|up until|[-~]{1,3}>?|→|=>|\.\.\.?|到|至|から)"
FRAME = "\ufffc"  # What `normalise` leaves where frame numbers stood.

_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,2}(?:\.\d{1,20})?|\d{1,10}(?:\.\d{1,20}|,\d{1,2})?|\.\d{1,20})(?!\d)"
_CLOCK = r"\d{1,4}(?:(?::\d\d?){1,2}(?:\.\d{1,20}|[,:]\d{3})?|:\d{3})(?!\d)"
_UNITS = {
    3600.0: r"(?:[ -]?(?:hours?|hrs?)|[ ]?h|[ ]?小[时時])",
    60.0: r"(?:[ -]?(?:minutes?|mins?)|m|[ ]?分[钟鐘]?)",
    1.0: r"(?:[ -]?(?:seconds?|secs?)|[ ]?s|[ ]?秒[钟鐘]?)",
    0.001: r"(?:[ -]?milliseconds?|[ ]?ms|[ ]?毫秒)",
}
_AMOUNT = re.compile(
    rf"""(?<![a-z\d_.]) (?:(?P<prefix>second|minute)s?[ ])? (?: (?P<clock>{_CLOCK}) | (?P<number>{_NUMBER}) )
         (?:st|nd|rd|th)? (?:(?:{"|".join(f"({unit})" for unit in _UNITS.values())})(?![a-z]))?""",
    re.VERBOSE,
)
_UNIT_GROUPS = dict(enumerate(_UNITS, start=4))
_PREFIXES = {"second": 1.0, "minute": 60.0}
_MILLISECOND_KEY = re.compile(r"_ms ?[:=] ?$")
_COLON_MILLISECONDS = re.compile(r":(?=\d{3}$)")
_MINUS = re.compile(r"(?:[\[(,:=]\s{0,3}|from |between )-$")

_GLUED_UNITS = re.compile(r"(?<=\d[hm])(?=\d)|(?<=\dmin)(?=\d)")
_PAIR_COMMA = re.compile(r"([\[(] ?-?[\d.:]{1,30}),(?=-?[\d.:]{1,30} ?s?[,\])])")
_LIST_COMMA = re.compile(rf"({TO} ?[\d.:]{{1,30}}),(?=[\d.:]{{1,30}} ?s? ?{TO} ?\d)")
_MARKUP = re.compile(r"<(?=start|end)|</?\|?[a-z_]{1,20}\|?>|[*`$\"'“”]|<(?=\d)|(?<=[\ds])>")
_TOKEN_PAIR = re.compile(r"<([\d.]{1,20})> ?<([\d.]{1,20})>")
_OF_THE_VIDEO = r"(?: of the (?:video|clip))?"
_FROM_THE_START = re.compile(rf"from the (?:very )?(?:start|beginning){_OF_THE_VIDEO}(?= {TO} )")
_TO_THE_END = re.compile(rf"\b(?:to|until|till) the (?:very )?end{_OF_THE_VIDEO}(?! ?[a-z\d])")
_DASHES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-") | {0x301C: "~"}

_TIMECODE_FRAMES = re.compile(r"(?<=\d:\d\d:\d\d)[:;]\d\d(?![\d:])")  # The last field of 00:01:05:12.
_UNIT = rf"(?:{'|'.join(_UNITS.values())})(?![a-z])"
_BARE = rf"\d{{1,10}}(?:\.\d{{1,20}})?(?![.:]?\d|{_UNIT})"
_LONE = rf"{_BARE}(?! ?{TO} ?[\d.]{{1,30}}{_UNIT})"  # Not the 4 of "4 to 8 seconds".
_FRAME_WORD = (
    r"(?:(?<!time)(?<!time[ _-])frames?|(?<!时间)[帧幀][号数]?)"
    r"(?:[ _-]?(?:numbers?|nums?|nos?\.?|ind(?:ex|exes|ices)|idx|ids?|range|interval|span|start(?:s? at)?|end)){0,2}\)?"
)
_FIRST_FRAME = rf"(?:(?<!s) ?#?{_BARE}|(?: is| are|(?<=s) from|(?<=s) between)?[\s:=#\[(]{{0,12}}{_LONE})"
_MORE_FRAMES = rf"(?:(?:[\s,\[\]()#]|and|{TO}){{1,12}}{_LONE}){{0,200}}\]{{0,2}}"
_NTH_FRAME = r"(?:the |第 ?)?(?<![\d.:])\d{1,10}(?:st|nd|rd|th)? ?(?:frames?\b(?![ :=#\[]{1,4}\d)|[帧幀])"
_FRAME_NUMBERS = re.compile(rf" ?(?:{_FRAME_WORD}{_FIRST_FRAME}{_MORE_FRAMES}|{_NTH_FRAME})")

_FIELD_OR_BRACE = re.compile(
    r"""[{}] | (?<![^{,\n]) [ \t]{0,40} ["']?(?P<key>\w[\w ()-]{0,40})["']? [ ]?[:=] \s{0,3}
        (?P<value> "(?:[^"\\\n]|\\.){0,4000}" | '[^'\n]{0,4000}' | (?:[^,{}\[\]\n]|,(?=\d)){0,40} )""",
    re.VERBOSE,
)
_EXPONENT = re.compile(r"\d(?:\.\d+)?e[+-]?0?\d")
_TIME_KEY = re.compile(
    r"""(?P<event>[\w -]{0,30}?) (?: (?P<start>start|begin(?:ning)?|onset|from|[开開起]始)
                                   | (?P<end>(?<![a-z])end|(?<=time)end|stop|finish|(?<![a-z])to|[结結]束|[终終][止了])
                                   | (?P<length>duration) )
        (?:ing|s)? (?:[ _-]?(?:time(?:stamp)?|ts?|at|offset|时间|時間))? (?:[ _-]in)?
        [ _(-]{0,2} (?P<unit>s|secs?|seconds?|ms|milliseconds?|mins?|minutes?)? \)?""",
    re.VERBOSE,
)


def _with_one_slip(word: str) -> str:
    """A pattern for `word` with a letter dropped, added or changed, or with two neighbours swapped."""
    cuts = [(word[:place], word[place:]) for place in range(len(word) + 1)]
    return "|".join(f"{a}[a-z]?{b[1:]}|{a}[a-z]{b}|{a}{b[1:2]}{b[:1]}{b[2:]}" for a, b in cuts)


# One slip makes other words of some: "four", "tours", "minuses".
_MISSPELT = {
    unit: re.compile(rf"{guard}(?:{_with_one_slip(unit)}|{_with_one_slip(unit + 's')})")
    for unit, guard in {"second": "", "minute": "(?!minuses)", "hour": "(?=h|oh)", "millisecond": ""}.items()
} | {"secs": re.compile("sces|escs|sesc|secss|seccs"), "mins": re.compile("mnis|imns|misn|minss|minns")}
_WORD_AFTER_NUMBER = re.compile(r"(?:(?<=\d)|(?<=\d[ -]))[a-z]{3,13}(?![a-z])")


class Time(NamedTuple):
    """An amount, and where it stands in the text."""

    amount: float
    unit_s: float | None  # None for a bare number.
    lends_unit: bool  # "2 to 3.5 minutes": a bare neighbour has this unit too.
    begin: int
    end: int

    def seconds(self, neighbour: "Time") -> float:
        """Its value, as one end of a span whose other end is `neighbour`."""
        unit_s = self.unit_s or (neighbour.lends_unit and neighbour.unit_s) or 1.0
        return self.amount if unit_s == 1.0 else round(self.amount * unit_s, 9)


def normalise(text: str, duration: float | None) -> str:
    """The text in lower case, with one spelling for each thing that bears on its times."""
    text = unicodedata.normalize("NFKC", text).lower().translate(_DASHES)
    text = _TIMECODE_FRAMES.sub("", _WORD_AFTER_NUMBER.sub(_spelt_right, text))
    text = _MARKUP.sub(" ", _TOKEN_PAIR.sub(r"\1 s to \2 s", _objects_as_words(text)))
    text = "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))
    text = _FROM_THE_START.sub("from 0 s", text)
    if duration is not None:
        text = _TO_THE_END.sub(f"to {duration:.9f} s", text)
    # What commas are left between digits belong to a number: "1,200", "12,5".
    text = _LIST_COMMA.sub(r"\1, ", _PAIR_COMMA.sub(r"\1, ", text))
    return _FRAME_NUMBERS.sub(FRAME, _GLUED_UNITS.sub(" ", text))


def _spelt_right(word: re.Match[str]) -> str:
    return next((unit for unit, pattern in _MISSPELT.items() if pattern.fullmatch(word[0])), word[0])


def _objects_as_words(text: str) -> str:
    """Write "from 4 s to 9 s" in place of each object that has a start and an end, whatever else it holds.

    A JSON parser would not do: models cut objects off, quote as Python does, or do not quote at all.
    """
    found: list[tuple[int, int, str]] = []  # An object's place, and its words.
    opened: list[tuple[int, dict[str, str]]] = [(0, {})]  # The first is the text itself.
    for piece in _FIELD_OR_BRACE.finditer(text + "\n}"):  # The last object may be cut off.
        if piece[0] == "{":
            opened.append((piece.start(), {}))
        elif piece["key"]:
            opened[-1][1].setdefault(piece["key"].strip(), piece["value"].strip("\"' "))
        elif len(opened) > 1:
            begin, fields = opened.pop()
            under = next(reversed(opened[-1][1].items()), ("", ""))  # The key whose value this object is, or is in.
            if words := _object_words(fields, in_frames=not under[1] and bool(re.search(_FRAME_WORD, under[0]))):
                found.append((begin, piece.end(), words))
    pieces, done = [], 0
    for begin, end, words in sorted(found):
        pieces += [text[done:begin], f"\n{words}\n"]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _object_words(fields: dict[str, str], *, in_frames: bool) -> str:
    stated_unit = fields.get("unit") or fields.get("units") or fields.get("time_unit") or "s"
    events: dict[str, dict[str, float]] = {}
    for name, value in fields.items():
        if (key := _TIME_KEY.fullmatch(name)) and "frame" not in name + value and value.lstrip("-.")[:1].isdecimal():
            unit = key["unit"] or stated_unit
            if "frame" in unit or (in_frames and value.isdecimal() and not key["unit"] and "time" not in name):
                return FRAME
            plain = f"{float(value):.9f}" if _EXPONENT.fullmatch(value) else _GLUED_UNITS.sub(" ", value)
            times = list(find_times(f"={plain} {unit}"))
            if len(times) == 1:
                role = next(role for role in ("start", "end", "length") if key[role])
                events.setdefault(key["event"], {}).setdefault(role, times[0].seconds(times[0]))
    spans = [
        (event["start"], event["end"] if "end" in event else event["start"] + event["length"])
        for event in events.values()
        if "start" in event and len(event) > 1
    ]
    return "\n".join(f"from {start:.9f} s to {max(end, 0):.9f} s" for start, end in spans)


def find_times(text: str) -> Iterator[Time]:
    """Each time in a normalised text. Amounts in falling units, as in "1 minute and 15 seconds", are one time."""
    held, held_unit_s = None, 0.0
    for match in _AMOUNT.finditer(text):
        time = _amount(text, match)
        if held is not None:
            joined = match.start() - held.end <= 6 and text[held.end : match.start()] in ("", " ", ", ", " and ")
            if joined and time.unit_s and time.lends_unit and time.amount * time.unit_s < held_unit_s > 1:
                total = round(held.seconds(held) + time.seconds(time), 9)
                held, held_unit_s = Time(total, 1.0, False, held.begin, time.end), time.unit_s
                continue
            yield held
        held, held_unit_s = time, time.unit_s or 0.0
    if held is not None:
        yield held


def _amount(text: str, match: re.Match[str]) -> Time:
    begin, end = match.span()
    if match["clock"]:
        return Time(clock_seconds(_COLON_MILLISECONDS.sub(".", match["clock"])), 1.0, False, begin, end)
    amount = float(re.sub(r",(?=\d{3})", "", match["number"]).replace(",", "."))
    if text[begin - 1 : begin] == "-" and _MINUS.search(text[max(0, begin - 10) : begin]):
        amount, begin = -amount, begin - 1
    unit_s = _UNIT_GROUPS.get(match.lastindex or 0) or _PREFIXES.get(match["prefix"])
    if unit_s is None and _MILLISECOND_KEY.search(text[max(0, begin - 10) : begin]):
        unit_s = 0.001
    return Time(amount, unit_s, unit_s is not None, begin, end)
