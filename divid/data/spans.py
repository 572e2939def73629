"""Finding the spans in a model's answer.

The text is cut into times, and two neighbours make a span if the words around them say so. Every pattern is bounded
or sees a bounded slice, so the cost is linear in the text.
"""

import math
import re
from enum import IntEnum
from typing import NamedTuple

from divid.data.values import Span, final_parts
from divid.data.written_times import FRAME, TO, Time, find_times, normalise

_CONTEXT = 120  # Characters around and between two times that can make them a span.

_HEDGE = r"(?:(?:about|around|approximately|approx\.?|roughly|at|the|time|timestamp|t ?=|第|大?约) ?){0,3}"
_CLOSE = r"[\])}]?\.? ?(?:mark |in |into the video )?"
_RANGE = re.compile(rf" ?{_CLOSE}(?:\([^()]{{0,20}}\))?,? ?{TO} ?{_HEDGE}[\[({{~]? ?")
_AND = re.compile(rf" ?{_CLOSE}(?:and|&) {_HEDGE}[\[({{]?")
_BETWEEN = re.compile(rf"between {_HEDGE}[\[({{]?$")
_FROM = re.compile(
    rf"(?:from|between|during|time|times|time ?frame|timestamps?|span|segment|interval|answer)(?: is)? {_HEDGE}$"
)
_ALONE = re.compile(r"(?:^|[\n:=\[({]|(?:^|\n) ?(?:[-•]|\d{1,3}[.)])|\b[a-z][.),]) ?$")
_FOR = re.compile(rf"\b(?:for|lasts?|lasting|takes?|every) {_HEDGE}$")
_START_ZH, _END_ZH = "(?:[开開起]始|始于|起[点點])", "(?:[结結]束|[终終截停]止|[止终終]于|[终終][点點了]|完成)"
_CLAUSE_ZH = rf"[^\d,;。\n{FRAME}]{{0,12}}"
_START = re.compile(
    rf"(?:(?:\b|_)(?:start|begin|began|commenc|onset)[^\d.\n{FRAME}]{{0,60}}|{_START_ZH}{_CLAUSE_ZH})\n? ?$"
)
_END = re.compile(
    rf"(?:(?:\b|_)(?:end(?:s|ed|ing|time)?(?![a-z])|finish|stop|conclud|until|till)[^\d.\n{FRAME}]{{0,60}}"
    rf"|{_END_ZH}{_CLAUSE_ZH}|(?:[直续續]|[,始] ?)[到至] ?{_HEDGE})\n? ?$"
)
# In "第3秒开始" the word follows its time.
_THEN_START, _THEN_END = re.compile(f"起|{_CLAUSE_ZH}{_START_ZH}"), re.compile(f"为?止|{_CLAUSE_ZH}{_END_ZH}")
_END_KEY = re.compile(rf"(?:\bend\w{{0,10}}(?: time)?|{_END_ZH}(?:时间)?) ?[:=] ?$")
_LASTS = re.compile(rf"(?:\b(?:(?:lasts?|lasting|continues|continuing)(?: for)?|duration ?:) |持[续續]了? ?){_HEDGE}$")
_OPEN, _COMMA = re.compile(r"[\[(]\s{0,3}$"), re.compile(r" ?[,;]\s{0,3}")
_SHUT = re.compile(r"(?:,\s{0,3}[01]\.\d{1,20})?\s{0,3}[\])]")
_COUNTED = re.compile(  # "4 to 6 people": the numbers count something.
    r"%|[-/]\d\d?[-/]\d| ?(?!(?:and|or|when|where|while|as|in|of|the|an?|he|she|they|it|is|then"
    r"|to|un?till?|till?|through|thru|up|start\w{0,5}|end\w{0,5})\b)[a-z°]"
    r"| ?[个個人次只名位件张辆条岁年月日号米]"
)
_IN_FRAMES = re.compile(r"[\])]{0,2} ?\(?(?:in )?(?:frames?\b|帧)")
_AND_ZH, _THEN_BETWEEN = re.compile(rf" ?[和与與] ?{_HEDGE}"), re.compile(" ?之[间間]")
_IN_DATE = re.compile(r"\b\d{4}-$")
_TIME_OF_DAY = re.compile(r" ?[ap]\.?m\b")
_NEXT_IN_LIST = re.compile(r"[ ,;]{0,3}(?:(?:and|or|then|again|also|from|between) ){0,4}")


class _Evidence(IntEnum):
    LISTED = 0  # A span only as an item of a list of spans: "3-5, 8-10 seconds".
    LIKELY = 1  # A span unless the text has a sure one: "from 3 to 5".
    SURE = 2


class _Found(NamedTuple):
    span: Span
    evidence: _Evidence
    units: int  # How many of the two times have one.
    begin: int
    end: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.evidence, self.units


def parse_spans(text: str, duration: float | None = None) -> list[Span]:
    """The `(start, end)` spans that `text` names, in seconds and in the order written.

    Reversed ends are swapped, then spans are clipped to [0, `duration`]. Reasoning in `<think>` tags is ignored, and
    spans in `<answer>` tags win over any others.

    >>> parse_spans("from 1:05 to 1:20")
    [(65.0, 80.0)]
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    if duration is not None and not duration >= 0:
        raise ValueError(f"duration must be zero or more seconds, or None, not {duration!r}")
    last = math.inf if duration is None else float(duration)
    spans = next(filter(None, (_find_spans(normalise(part, duration)) for part in final_parts(text))), [])
    return [(min(max(0.0, min(span)), last), min(max(0.0, *span), last)) for span in spans]


def _find_spans(text: str) -> list[Span]:
    found: list[_Found] = []
    times = [time for time in find_times(text) if time.unit_s or not _COUNTED.match(text, time.end)]
    index = 0
    while index + 1 < len(times):
        pair = _pair(text, times[index], times[index + 1])
        following = _pair(text, *times[index + 1 : index + 3]) if pair and index + 2 < len(times) else None
        # In "clip 2 - 0:05 - 0:12" the middle time belongs to the pair that is more plainly made of times.
        if pair and not (following and following.rank > pair.rank):
            found.append(pair)
            index += 1
        index += 1
    needed = max([_Evidence.LIKELY, *(pair.evidence for pair in found)])
    lists: list[list[_Found]] = []
    for pair in found:
        if lists and lists[-1][-1].end <= pair.begin and _NEXT_IN_LIST.fullmatch(text, lists[-1][-1].end, pair.begin):
            lists[-1].append(pair)
        else:
            lists.append([pair])
    return [pair.span for pairs in lists if any(pair.evidence == needed for pair in pairs) for pair in pairs]


def _pair(text: str, first: Time, second: Time) -> _Found | None:
    """The span that two neighbouring times make, if they make one."""
    if second.begin - first.end > _CONTEXT:
        return None
    before = text[max(0, first.begin - _CONTEXT) : first.begin]
    between, after = text[first.end : second.begin], text[second.end : second.end + _CONTEXT]
    if _TIME_OF_DAY.match(after) or _IN_DATE.search(before):
        return None
    start, end = first.seconds(second), second.seconds(first)
    units = (first.unit_s is not None) + (second.unit_s is not None)
    if not units and _IN_FRAMES.match(after):
        return None
    # In "starts at frame 30 (1 s)" the words reach past the frame, but only to what is surely a time.
    before = before.replace(FRAME, "") if first.unit_s else before
    between = between.replace(FRAME, "") if second.unit_s else between
    starts = _START.search(before) or (_THEN_START.match(between) and not _END_KEY.search(before))

    if (
        _RANGE.fullmatch(between)
        or (_AND.fullmatch(between) and _BETWEEN.search(before))
        or (_AND_ZH.fullmatch(between) and _THEN_BETWEEN.match(after))
    ):
        if _FOR.search(before):
            return None
        if units:
            evidence = _Evidence.SURE
        elif "." in text[first.begin : second.end] or _FROM.search(before) or _ALONE.search(before):
            evidence = _Evidence.LIKELY
        else:
            evidence = _Evidence.LISTED
    elif _COMMA.fullmatch(between) and _OPEN.search(before) and _SHUT.match(after):
        evidence = _Evidence.SURE if units or before.rstrip().endswith("[") else _Evidence.LIKELY
    elif starts and (_END.search(between) or (_THEN_END.match(after) and not _LASTS.search(between))):
        evidence = _Evidence.SURE
    elif _END_KEY.search(before) and _START.search(between) and not starts:  # Sorted keys, as in YAML.
        evidence, units = _Evidence.SURE, 0  # So that it never outranks the start before this end.
    elif _LASTS.search(between) and (first.unit_s is not None or starts):
        evidence, end = _Evidence.SURE, round(start + end, 9)
    elif between.strip() == "|" and units == 2:  # Two cells of a table.
        evidence = _Evidence.SURE
    elif _COMMA.fullmatch(between) and first.begin == 0 and after in ("", "."):
        evidence = _Evidence.LIKELY
    else:
        return None
    return _Found((start, end), evidence, units, first.begin, second.end)
