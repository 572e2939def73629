"""Hits as a table, as CSV and as subtitles. In each, a query or a file's name stays text."""

import csv
import html
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path

from rich.cells import cell_len

from divid.searching.findings import Findings, Hit

_FORMULA = ("=", "+", "-", "@")
# SRT has no escapes, and players act on these. They become their full-width twins.
_NO_MARKUP = {ord(mark): ord(mark) + 0xFEE0 for mark in "<>{}\\"}


def printable(text: str) -> str:
    """On one line, with no control code, and with no byte of a file's name that is not Unicode."""
    return "".join(
        letter.encode("unicode_escape").decode() if _is_code(letter) else letter
        for letter in " ".join(text.replace("\t", " ").splitlines())
    )


def _is_code(letter: str) -> bool:
    return letter < " " or "\x7f" <= letter <= "\x9f" or "\ud800" <= letter <= "\udfff"


def clock(seconds: float, decimals: int = 1) -> str:
    """Such as 01:02:03.4."""
    whole, part = divmod(round(seconds * 10**decimals), 10**decimals)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}" + f".{part:0{decimals}}" * bool(decimals)


def table(findings: Findings) -> str:
    """For a terminal. It also names the queries that were not found."""
    rows = [("score", "start", "end", "query", "video", "source")] * bool(findings.hits)
    for hit in findings.hits:
        texts = hit.query, hit.video, hit.source + f': "{hit.words}"' * bool(hit.words)
        rows.append((f"{hit.score:.2f}", clock(hit.start), clock(hit.end), *map(printable, texts)))  # type: ignore[arg-type]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    ]
    found = {hit.query for hit in findings.hits}
    lines += [f"not found: {printable(query)}" for query in findings.queries if query not in found]
    return "\n".join(line.rstrip() for line in lines)


def as_csv(findings: Findings) -> str:
    """A cell that a spreadsheet would take for a formula gets an apostrophe first."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(field.name for field in fields(Hit))
    for hit in findings.hits:
        cells = map(printable, (hit.query, hit.video, hit.words))
        query, video, words = ("'" * cell.lstrip().startswith(_FORMULA) + cell for cell in cells)
        writer.writerow([query, video, hit.start, hit.end, hit.score, hit.source, words])
    return text.getvalue()


def as_srt(findings: Findings) -> str:
    return "".join(_cues(findings, ",", lambda text: text.translate(_NO_MARKUP)))


def as_vtt(findings: Findings) -> str:
    return "WEBVTT\n\n" + "".join(_cues(findings, ".", lambda text: html.escape(text, quote=False)))


def _cues(findings: Findings, point: str, escape: Callable[[str], str]) -> Iterator[str]:
    """In time order, as players need. If several videos were searched, each cue names its own."""
    top = os.path.commonpath([Path(video).absolute().parent for video in findings.profiles])
    for number, hit in enumerate(sorted(findings.hits, key=lambda hit: (hit.start, hit.end)), 1):
        times = f"{clock(hit.start, 3)} --> {clock(hit.end, 3)}".replace(".", point)
        name = Path(hit.video).absolute().relative_to(top)
        words = f"{hit.query.strip()} ({hit.score:.2f}{', heard' * bool(hit.words)})" + f" in {name}" * (
            len(findings.profiles) > 1
        )
        yield f"{number}\n{times}\n{escape(printable(words))}\n\n"
