"""Putting the hits where people work."""

import os
import re
from pathlib import Path

from divid.progress import track
from divid.searching.findings import Findings, Hit
from divid.searching.page import page
from divid.searching.text_formats import as_csv, as_srt, as_vtt
from divid.storage.files import StrPath, write_text
from divid.video.write import save_video

_FORMATS = {".csv": as_csv, ".srt": as_srt, ".vtt": as_vtt, ".html": page}
_LONGEST_NAME = 24  # Letters, of up to four bytes each.


def check_places(out: StrPath | None, clips: StrPath | None) -> None:
    """Refuse now what could not be written after hours of indexing."""
    if out is not None and Path(out).suffix.lower() not in _FORMATS:
        raise ValueError(f"{out}: cannot write this kind of file; use one of {', '.join(_FORMATS)}")
    if out is not None and Path(out).is_dir():
        raise IsADirectoryError(f"{out}: is a folder; give a file name")
    for folder in [Path(out or "").parent] * (out is not None) + [Path(clips or "")] * (clips is not None):
        if not (nearest := next(path for path in (folder, *folder.absolute().parents) if path.exists())).is_dir():
            raise NotADirectoryError(f"{nearest}: is a file, so nothing can be written inside it")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"{nearest}: cannot be written to")


def write(findings: Findings, out: StrPath | None, clips: StrPath | None) -> None:
    if out is not None:
        write_text(out, _FORMATS[Path(out).suffix.lower()](findings))
    if clips is not None:
        by_video = sorted(enumerate(findings.hits, 1), key=lambda pair: pair[1].video)
        for rank, hit in track(by_video, "Cutting clips"):
            save_video(Path(clips, _clip_name(rank, hit)), [{"path": hit.video, "start": hit.start, "end": hit.end}])


def _clip_name(rank: int, hit: Hit) -> str:
    """Only letters and digits of the query and the video go into it, so it cannot lead elsewhere."""
    query, video = ("-".join(re.findall(r"\w+", text))[:_LONGEST_NAME] for text in (hit.query, Path(hit.video).stem))
    return f"{rank:03}_{query}_{video}_{hit.start:.1f}s.mp4"
