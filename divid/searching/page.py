"""The hits as one HTML file with no script: a timeline for each query and video, and thumbnails."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from divid.searching.findings import Findings, Hit
from divid.searching.text_formats import clock, printable
from divid.video.read import probe, read_at
from divid.video.write import as_jpeg

if TYPE_CHECKING:
    from divid.searching.index import Profile

_BINS, _FRAMES, _HEIGHT = 500, 3, 135
_LOGITS = (-12, 2)  # The bottom and the top of every timeline, so that they can be compared.


def page(findings: Findings) -> str:
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, **options)
    pages.filters |= {"clock": clock, "printable": printable, "outline": _outline}
    seconds = sum(profiles[0].end for profiles in findings.profiles.values())
    pictures = {hit: _thumbnails(hit) for hit in sorted(findings.hits, key=lambda hit: hit.video)}  # Each opens once.
    return pages.get_template("page.html").render(findings=findings, seconds=seconds, link=_link, pictures=pictures)


def _outline(profile: "Profile") -> str:
    """The points of a polygon in a box of 1000 by 100. A bin shows its best moment, so no brief peak is lost."""
    edges = np.unique(np.linspace(0, len(profile.logits), _BINS + 1).astype(int))
    tops = np.interp(np.maximum.reduceat(profile.logits, edges[:-1]), _LOGITS, (98, 0))
    corners = zip(np.repeat(1000 * edges / edges[-1], 2), [100, *np.repeat(tops, 2), 100], strict=True)
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in corners)


def _thumbnails(hit: Hit) -> list[str]:
    info, moments = probe(hit.video), np.linspace(hit.start, hit.end, 2 * _FRAMES + 1)[1::2]
    width = int(np.clip(_HEIGHT * info.width / info.height, _HEIGHT / 2, _HEIGHT * 2))
    return [as_jpeg(frame) for frame in read_at(hit.video, moments, size=(_HEIGHT, width)).frames]


def _link(hit: Hit) -> str:
    """A browser plays just that stretch of the file, on the machine that searched."""
    return f"{Path(hit.video).absolute().as_uri()}#t={hit.start},{hit.end}"
