"""Subtitles from a file, and finding the file that lies beside a video."""

import re
from collections.abc import Iterable
from pathlib import Path

from divid.speech.transcript import Cue, Transcript
from divid.storage.endings import is_video
from divid.storage.files import StrPath, as_path

_ENDINGS = (".srt", ".vtt", ".ass", ".ssa")
_LANGUAGE = re.compile(r"\.[a-z]{2,3}(?:[-_]\w+)?")


def read_subtitles(path: StrPath) -> Transcript:
    """SubRip, WebVTT or SubStation Alpha."""
    import pysubs2

    from divid.data.datasets.label_cues import read_cues
    from divid.data.text_files import read_text, stop

    if (file := as_path(path)).suffix.lower() not in _ENDINGS:
        raise ValueError(f"{path}: subtitles must end in one of {', '.join(_ENDINGS)}")
    if file.suffix.lower() in (".srt", ".vtt"):
        return as_transcript((*span, text) for _, text, span in read_cues(file, stop))
    try:
        events = pysubs2.SSAFile.from_string(read_text(file))
    except (pysubs2.Pysubs2Error, IndexError) as error:
        raise ValueError(f"{path}: cannot be read as subtitles ({error})") from None
    return as_transcript((one.start / 1000, one.end / 1000, one.plaintext) for one in events if one.is_text)


def as_transcript(cues: Iterable[tuple[float, float, str]]) -> Transcript:
    """In time order, each on one line, and without those that have no text."""
    return tuple(
        sorted(Cue(start, max(start, end), " ".join(text.split())) for start, end, text in cues if text.strip())
    )


def subtitles_beside(video: Path) -> list[Path]:
    """The files with the video's name, as `clip.srt` and `clip.en.srt` have that of `clip.mp4`. The likeliest is first.

    The hits that a search has written there are no subtitles.
    """
    stem = video.stem.lower()
    namesakes = [path for path in video.absolute().parent.iterdir() if path.name.lower().startswith(stem)]
    others = {path.stem.lower() for path in namesakes if is_video(path)} - {stem}
    tags = {path: path.stem.lower()[len(stem) :] for path in namesakes if path.suffix.lower() in _ENDINGS}
    own = [
        path
        for path, tag in tags.items()
        if path.stem.lower() not in others and (tag in ("", video.suffix.lower()) or _LANGUAGE.fullmatch(tag))
    ]
    return sorted(
        filter(_is_no_export, own),
        key=lambda path: (not path.name.startswith(video.stem), tags[path] != "", tags[path][:3] != ".en", path),
    )


def _is_no_export(path: Path) -> bool:
    from divid.data.datasets.label_cues import are_hits

    try:
        return path.stat().st_size > 0 and not are_hits(cue.text for cue in read_subtitles(path))
    except (ValueError, OSError):  # Whoever reads it will say why.
        return True
