"""A benchmark's subtitles, and those of them that are on screen at the frames which a model sees."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from divid.data.samples import Sample
from divid.data.text_files import read_text
from divid.storage.disk_cache import digest


class Cue(NamedTuple):
    start_ms: int
    end_ms: int
    text: str


class Subtitles:
    """From the files `<video>.srt` anywhere below a folder. Not every video need have one."""

    def __init__(self, folder: Path, samples: Sequence[Sample]) -> None:
        self._videos = {sample.id: Path(str(sample.video)).stem for sample in samples}
        files = {path.stem: path for path in sorted(folder.rglob("*.srt"))}
        self._cues = {video: _read_cues(files[video]) for video in sorted(files.keys() & set(self._videos.values()))}

    def __bool__(self) -> bool:
        return bool(self._cues)

    @property
    def record(self) -> Mapping[str, Any]:
        """What a resumed run must agree on."""
        return {"videos_with_subtitles": len(self._cues), "subtitles_hash": digest(self._cues)}

    def on_screen(self, sample: Sample, times: Sequence[float]) -> Iterator[Cue]:
        """In the order of the frames, each cue once."""
        cues = self._cues.get(self._videos[sample.id], ())
        shown = (cue for time in times for cue in cues if cue.start_ms < round(time * 1000) < cue.end_ms)
        return iter(dict.fromkeys(shown))


def _read_cues(path: Path) -> list[Cue]:
    import pysubs2

    text = read_text(path) if path.stat().st_size else ""
    events = pysubs2.SSAFile.from_string(text, format_="srt")
    if text.strip() and not events:
        raise ValueError(f"{path}: holds no subtitle in the SubRip format; mend it or remove it")
    return [Cue(event.start, event.end, " ".join(event.text.replace("\\N", " ").split())) for event in events]
