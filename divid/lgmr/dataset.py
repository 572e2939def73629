"""From synopses to examples: features come from an encoder, or from a folder with one NumPy file a video."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from torch import Tensor

from divid.data.values import Span
from divid.lgmr.extraction import TextExtractor, VideoExtractor
from divid.lgmr.features import Example, Text, checked, join_streams
from divid.lgmr.synopses import Synopsis
from divid.storage.files import StrPath
from divid.video.fingerprint import fingerprint


@dataclass(frozen=True)
class Sources:
    """Where features come from, and how wide they must be. A width of None accepts any."""

    video: Sequence[StrPath] | VideoExtractor
    text: StrPath | TextExtractor
    steps_per_second: float
    video_widths: Sequence[int] | None = None
    text_width: int | None = None


class Examples:
    """The examples of synopses whose durations are known, made on demand."""

    def __init__(self, synopses: Sequence[Synopsis], sources: Sources) -> None:
        self.synopses, self.sources = synopses, sources
        self._fingerprints: dict[int, str] = {}
        streams = 1 if isinstance(sources.video, VideoExtractor) else len(sources.video)
        if sources.video_widths is not None and len(sources.video_widths) != streams:
            raise ValueError(
                f"the model takes {len(sources.video_widths)} streams of video features, of widths "
                f"{list(sources.video_widths)}, but {streams} were given; give one folder for each, in that order"
            )
        if not (isinstance(sources.video, VideoExtractor) and isinstance(sources.text, TextExtractor)):
            _check_names(synopses)

    def __len__(self) -> int:
        return len(self.synopses)

    def __getitem__(self, index: int) -> Example:
        synopsis = self.synopses[index]
        spans = tuple(paragraph.spans for paragraph in synopsis.paragraphs)
        return Example(join_streams(self._streams(index)), *_window(synopsis), self._texts(synopsis), spans)

    def widths(self) -> tuple[list[int], int]:
        """The widths of the first example's streams, and of its text."""
        return [stream.shape[1] for stream in self._streams(0)], self._texts(self.synopses[0])[0].features.shape[1]

    def _streams(self, index: int) -> list[Tensor]:
        synopsis, video, widths = self.synopses[index], self.sources.video, self.sources.video_widths
        with synopsis.blamed():
            if not isinstance(video, VideoExtractor):
                pairs = zip_longest(video, widths or ())
                return [_in_window(read_stream(folder, synopsis.name, width), synopsis) for folder, width in pairs]
            if index not in self._fingerprints:  # It reads the whole file, which is too slow to do in every epoch.
                self._fingerprints[index] = fingerprint(synopsis.source)
            rate, width = self.sources.steps_per_second, widths[0] if widths else None
            return [video.encode(synopsis.source, self._fingerprints[index], *_window(synopsis), rate, width)]

    def _texts(self, synopsis: Synopsis) -> tuple[Text, ...]:
        text, width = self.sources.text, self.sources.text_width
        if not isinstance(text, TextExtractor):
            with synopsis.blamed():
                return read_texts(text, synopsis.name, [paragraph.id for paragraph in synopsis.paragraphs], width)
        for paragraph in synopsis.paragraphs:
            if paragraph.text is None:
                raise ValueError(f'{paragraph.where}: has no "query"; add it, or give a folder of text features')
        return tuple(text.encode(paragraph.text or "", width, paragraph.where) for paragraph in synopsis.paragraphs)


def _check_names(synopses: Sequence[Synopsis]) -> None:
    seen: dict[str, Synopsis] = {}
    for synopsis in synopses:
        if (first := seen.setdefault(synopsis.name, synopsis)).source != synopsis.source:
            raise ValueError(
                f"{synopsis.where}: this video and the one at {first.where} would share the feature files "
                f"named {synopsis.name}; rename one"
            )


def _window(synopsis: Synopsis) -> Span:
    return synopsis.start, min(synopsis.end, synopsis.duration or math.inf)


def _in_window(stream: Tensor, synopsis: Synopsis) -> Tensor:
    """The steps of a whole video's features that touch the synopsis's window."""
    assert synopsis.duration is not None
    first, last = (time / synopsis.duration * len(stream) for time in _window(synopsis))
    return stream[math.floor(first) : math.ceil(last)]


def read_stream(folder: StrPath, name: str, width: int | None) -> Tensor:
    """The [steps, width] of NAME.npy, or of NAME.npz with one array or with one called "features"."""
    path = _find(folder, name, (".npy", ".npz"))
    arrays = _read(path)
    if len(arrays) != 1 and "features" not in arrays:
        raise ValueError(f'{path}: holds {len(arrays)} arrays; keep one, or call the right one "features"')
    return checked(arrays.get("features", next(iter(arrays.values()))), width, "step", str(path))


def read_texts(folder: StrPath, name: str, ids: Sequence[str], width: int | None) -> tuple[Text, ...]:
    """The [tokens, width] that NAME.npz holds under each paragraph's id."""
    path = _find(folder, name, (".npz",))
    arrays = _read(path)
    texts = []
    for id_ in ids:
        if id_ not in arrays:
            raise ValueError(f"{path}: has no array for the paragraph {id_!r}; it has {', '.join(arrays):.200}")
        texts.append(Text(checked(arrays[id_], width, "token", f"{path}: paragraph {id_!r}")))
        width = texts[0].features.shape[1]
    return tuple(texts)


def _find(folder: StrPath, name: str, suffixes: Sequence[str]) -> Path:
    paths = [Path(folder, name + suffix) for suffix in suffixes]
    found = [path for path in paths if path.is_file()]
    if len(found) > 1:
        raise ValueError(f"the features could be {found[0]} or {found[1]}; remove one")
    if found:
        return found[0]
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder}: no such folder of features")
    for pickled in filter(Path.is_file, (Path(folder, name + suffix) for suffix in (".pkl", ".pt"))):
        raise ValueError(f"{pickled}: a pickle can run code, so it is not opened; convert it to {paths[0].name}")
    raise FileNotFoundError(f"{paths[0]}: no such file of features")


def _read(path: Path) -> dict[str, Any]:
    try:
        if not zipfile.is_zipfile(path):
            return {"features": np.lib.format.open_memmap(path, "r")}  # Mapped, so its shape is checked unread.
        with np.load(path) as archive:
            return dict(archive)
    except (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects" if "object" in str(error).lower() else error
        raise ValueError(f"{path}: not a whole NumPy file of numbers ({cause}); save it again") from None
