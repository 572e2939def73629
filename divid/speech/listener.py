"""Where a video's transcript comes from: subtitles that are given, beside it or in it, and otherwise Whisper."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from divid.progress import progress
from divid.speech.subtitles import as_transcript, read_subtitles, subtitles_beside
from divid.speech.transcript import Cue, Transcript, within
from divid.speech.whisper import RATE, Whisper, windows
from divid.storage.disk_cache import DiskCache, cache_home, cache_limit_bytes, digest
from divid.storage.files import StrPath
from divid.storage.versions import check_version
from divid.video.fingerprint import cached_fingerprint, fingerprint
from divid.video.local import LocalFile, local_path
from divid.video.parts import checked_parts
from divid.video.read import probe
from divid.video.stills import is_still
from divid.video.types import Source

_VERSION = 1


class Listener:
    """`model` names the Whisper. It is neither fetched nor loaded for a video that has subtitles, or no sound."""

    def __init__(self, model: StrPath | None, device: torch.device) -> None:
        self._whisper, self._is_default = Whisper(model, device), model is None

    def transcript(
        self,
        source: Source,
        start: float | None = None,
        end: float | None = None,
        *,
        subtitles: StrPath | None = None,
        cache: bool = True,
    ) -> Transcript:
        """What is said from `start` to `end`. A sound track that cannot be heard costs a warning, and no more."""
        window = start or 0.0, math.inf if end is None else end
        if subtitles is not None:
            return within(read_subtitles(subtitles), *window)
        if isinstance(source, str | os.PathLike | bytes):
            if (not isinstance(source, bytes) and local_path(source).is_dir()) or is_still(
                file := LocalFile.of(source)
            ):
                return ()
            return within(self._written(file) or self._heard(file, *window, cache), *window)
        if not isinstance(source, Sequence):
            return ()
        cues, played = list[Cue](), 0.0
        for cut in checked_parts(source):
            shift, length = (
                played - cut.start_s,
                (probe(cut.path).duration if math.isinf(cut.end_s) else cut.end_s) - cut.start_s,
            )
            own = self.transcript(cut.path, cut.start_s, cut.end_s, cache=cache)
            cues += [Cue(max(a + shift, played), min(b + shift, played + length), text) for a, b, text in own]
            played += length
        return within(cues, *window)

    def _written(self, file: LocalFile) -> Transcript:
        from divid.video.sound import embedded_subtitles

        try:
            if beside := isinstance(file.content, Path) and subtitles_beside(file.content):
                return read_subtitles(beside[0])
        except (ValueError, OSError) as error:
            warnings.warn(f"these subtitles are not used: {error}", stacklevel=1)
        return as_transcript(embedded_subtitles(file))

    def _heard(self, file: LocalFile, start: float, end: float, cache: bool) -> Transcript:
        from divid.video.sound import has_sound

        if not has_sound(file):
            return ()
        disk, made = DiskCache(cache_home() / "transcripts", cache_limit_bytes()), None
        if cache:
            content = fingerprint(file.content) if isinstance(file.content, bytes) else cached_fingerprint(file.content)
            made = disk.get(key := digest(_VERSION, content, self._whisper.identity, start, str(end)), _read)
        if made is None:
            try:
                made = self._transcribe(file, start, end)
            except FileNotFoundError as error:
                if not self._is_default:
                    raise
                warnings.warn(f"{file.name}: its sound is not heard: {error}", stacklevel=1)
                return ()
            if cache and (isinstance(file.content, bytes) or LocalFile.of(file.content).stamp == file.stamp):
                stored = json.dumps({"version": _VERSION, "cues": made[0], "warnings": made[1]})
                disk.put(key, lambda path: path.write_text(stored))
        for note in made[1]:
            warnings.warn(file.name + note, stacklevel=1)
        return made[0]

    def _transcribe(self, file: LocalFile, start: float, end: float) -> tuple[Transcript, list[str]]:
        """The cues, and warnings without the file's name. Only a minute of sound is in memory at a time."""
        from divid.video.sound import sound

        cues, notes, done = list[Cue](), list[str](), start
        end = min(end, probe(file.content).duration)
        with progress("Listening", end - start) as advance:
            pieces = (piece[0] for piece in sound(file, RATE, notes, start=start, end=end))
            for first, samples in windows(pieces):
                cues += self._whisper.transcribe(start + first, samples)
                advance(start + first + len(samples) / RATE - done)
                done = start + first + len(samples) / RATE
        return tuple(cues), [note.removeprefix(file.name) for note in notes]


def _read(path: Path) -> tuple[Transcript, list[str]]:
    stored = json.loads(path.read_text())
    check_version(stored["version"], _VERSION, "transcript")
    return tuple(Cue(*cue) for cue in stored["cues"]), stored["warnings"]
