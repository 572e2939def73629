"""Putting the hits where people work: a table or subtitles, one HTML page with no script, and clips."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np

from divid.data.values import words_of
from divid.progress import track
from divid.searching.findings import Findings, Hit, Profile
from divid.searching.text_formats import as_csv, as_srt, as_vtt, clock, printable
from divid.storage.files import StrPath, as_path, check_file_place, write_text
from divid.video.write import cut_clip, thumbnails

_BINS, _FRAMES, _HEIGHT = 500, 3, 135
_ODDS = (-8, 8)  # The bottom and the top of every timeline, so that they can be compared.

_LONGEST_NAME = 24  # Letters, of up to four bytes each.


def page(findings: Findings, clips: str | None = None) -> str:
    """`clips` is the folder of the hits' clips, relative to the page."""
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, **options)
    pages.filters |= {"clock": clock, "printable": printable, "outline": _outline}
    seconds = sum(profiles[0].end for profiles in findings.profiles.values())
    pictures = {hit: _thumbnails(hit) for hit in sorted(findings.hits, key=lambda hit: hit.video)}  # Each opens once.
    links = {hit: _link(rank, hit, clips) for rank, hit in enumerate(findings.hits, 1)}
    return pages.get_template("page.html").render(findings=findings, seconds=seconds, links=links, pictures=pictures)


def _outline(profile: Profile) -> str:
    """The points of a polygon in a box of 1000 by 100. A bin shows its best moment, so no brief peak is lost."""
    edges = np.unique(np.linspace(0, len(profile.odds), _BINS + 1).astype(int))
    tops = np.interp(np.maximum.reduceat(profile.odds, edges[:-1]), _ODDS, (98, 0))
    corners = zip(np.repeat(1000 * edges / edges[-1], 2), [100, *np.repeat(tops, 2), 100], strict=True)
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in corners)


def _thumbnails(hit: Hit) -> list[str]:
    return thumbnails(hit.video, np.linspace(hit.start, hit.end, 2 * _FRAMES + 1)[1::2], _HEIGHT)


def _link(rank: int, hit: Hit, clips: str | None) -> str:
    """To the hit's clip, which can move with the page. Or else to that stretch of the file, where it was searched."""
    if clips is not None:
        return quote(os.fsencode(Path(clips, _clip_name(rank, hit))))
    return f"{Path(hit.video).absolute().as_uri()}#t={hit.start},{hit.end}"


_FORMATS: dict[str, Callable[[Findings], str]] = {".csv": as_csv, ".srt": as_srt, ".vtt": as_vtt, ".html": page}


def check_places(outs: Sequence[Path], clips: Path | None) -> None:
    """Refuse now what could not be written after hours of indexing."""
    for out in outs:
        if out.suffix.lower() not in _FORMATS:
            raise ValueError(f"{out}: cannot write this kind of file; use one of {', '.join(_FORMATS)}")
        check_file_place(out)
    for folder in [out.parent for out in outs] + ([] if clips is None else [clips]):
        if not (nearest := next(path for path in (folder, *folder.absolute().parents) if path.exists())).is_dir():
            raise NotADirectoryError(f"{nearest}: is a file, so nothing can be written inside it")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"{nearest}: cannot be written to")


def write(findings: Findings, outs: Sequence[StrPath], clips: StrPath | None) -> None:
    for out in map(as_path, outs):
        spell = _FORMATS[out.suffix.lower()]
        beside = spell is page and clips is not None and os.path.relpath(as_path(clips), out.parent)
        write_text(out, page(findings, beside) if beside else spell(findings))
    if clips is not None:
        by_video = sorted(enumerate(findings.hits, 1), key=lambda pair: pair[1].video)
        for rank, hit in track(by_video, "Cutting clips"):
            cut_clip(Path(clips, _clip_name(rank, hit)), hit.video, hit.start, hit.end)


def _clip_name(rank: int, hit: Hit) -> str:
    """Only letters and digits of the query and the video go into it, so it cannot lead elsewhere."""
    query, video = ("-".join(words_of(text))[:_LONGEST_NAME] for text in (hit.query, Path(hit.video).stem))
    return f"{rank:03}_{query}_{video}_{hit.start:.1f}s.mp4"
