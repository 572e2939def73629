"""One's own labels as subtitles: a cue says what happens while it is on screen."""

import html
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from divid.data.datasets.records import Records, reading
from divid.data.text_files import OnError, read_text
from divid.data.values import clock_seconds

_CLOCK = r"((?:\d+:)?\d+:[0-5]\d(?:[.,]\d+)?)"
_TIMES = re.compile(rf"{_CLOCK}\s*-->\s*{_CLOCK}(?:\s.*)?")  # A cue's place on the screen may follow.
_ARROW = re.compile(r"[\d:.,]{4,}\s*[-\u2013\u2014]+>")
_NO_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
# What `divid search` writes: the query, its score and, if it searched several, the video.
_HIT = re.compile(r"(.+) \([01]\.\d\d(?:, heard)?\)(?: in (.+))?")
_FULL_WIDTH = {ord(mark) + 0xFEE0: ord(mark) for mark in "<>{}\\"}


def read_cues(path: Path, on_error: OnError) -> list[tuple[int, str, tuple[float, float]]]:
    """SubRip or WebVTT: each cue's line, its plain text, which may be empty, and its span."""
    text, cues = read_text(path), []
    is_vtt = text.lstrip().startswith("WEBVTT")
    for line, (times, *words) in _cues(path, text, is_vtt, on_error):
        with reading(path, line, on_error):
            if not (clocks := _TIMES.fullmatch(times)):
                raise ValueError(f"{times!r:.80} are not a cue's times; write 00:01:05,500 --> 00:01:09,000")
            if not words or any(words):  # Automatic captions clear the screen with a cue of spaces.
                cues.append(
                    (line, _plain(" ".join(words), is_vtt), (clock_seconds(clocks[1]), clock_seconds(clocks[2])))
                )
    return cues


def are_hits(texts: Iterable[str]) -> bool:
    """Whether these cues are what `divid search` writes."""
    return all(map(_HIT.fullmatch, texts))


def label_cues(path: Path, on_error: OnError) -> Records:
    """A cue's `video` is None unless `divid search` named it."""
    cues, is_vtt = read_cues(path, on_error), read_text(path).lstrip().startswith("WEBVTT")
    searched = are_hits(said for _, said, _ in cues if said)
    for line, said, span in cues:
        if not said:
            on_error(ValueError(f"{path}:{line}: this cue has no text"))
            continue
        hit = _HIT.fullmatch(said if is_vtt else said.translate(_FULL_WIDTH)) if searched else None
        yield line, {"query": " ".join((hit[1] if hit else said).split()), "video": hit and hit[2], "spans": [span]}


def _cues(path: Path, text: str, is_vtt: bool, on_error: OnError) -> Iterator[tuple[int, list[str]]]:
    """Each cue's lines, from its times on.

    pysubs2 would not do for this: it gives no line, and takes a cue whose times are mistyped, a cue's name and a note
    for more text of the cue before.
    """
    for line, lines in _blocks(text.replace("\x1a", " ").replace("\ufeff", " ").split("\n"), is_vtt):
        starts = [place for place, each in enumerate(lines) if _ARROW.match(each)]
        if not _NO_CUE.match(lines[0]) and (not starts or starts[0] > 1):
            advice = "a cue is a line of times, such as 00:01:05,500 --> 00:01:09,000, then its text with no blank line"
            on_error(ValueError(f"{path}:{line}: {' '.join(lines)!r:.80} belongs to no cue; {advice}"))
        for start, following in zip(starts, [*starts[1:], None], strict=False):
            own = lines[start:following]  # With no blank line between cues, the next one's number ends this one.
            yield line + start, own[:-1] if following and own[-1].isdecimal() else own


def _blocks(lines: list[str], is_vtt: bool) -> Iterator[tuple[int, list[str]]]:
    """The stripped lines between blank ones, with the first one's number.

    In WebVTT a line of spaces belongs to its cue, unless it follows the text and another cue or a note comes next.
    """
    block: list[str] = []
    for index, line in enumerate([*lines, ""]):
        following = [each.strip() for each in lines[index + 1 : index + 3]] if line.isspace() else []
        ends = any(map(_ARROW.match, following)) or any(map(_NO_CUE.match, following[:1]))
        pads = is_vtt and line.isspace() and any(map(_ARROW.match, block)) and (_ARROW.match(block[-1]) or not ends)
        if line.strip() or pads:
            block.append(line.strip())
        elif block:
            yield index + 1 - len(block), block
            block = []


def _plain(text: str, is_vtt: bool) -> str:
    """Without tags such as <i>, <v Ann>, <00:01.000> and {\\an8}. A line break parts words, and no other tag does."""
    text = re.sub(r"(?i:</?br\s*/?>)" + ("" if is_vtt else r"|\\N"), " ", text)
    text = re.sub(r"</?[A-Za-z][^<>]*>|<[\d:.]+>|\{\\[^{}]*\}", "", text)
    return (html.unescape(text) if is_vtt else text).strip()
