"""Telling the kinds of source apart. Pillow and PyAV are imported only for a source that needs them."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from divid.storage.endings import is_image
from divid.video.local import LocalFile, local_path
from divid.video.parts import Cut, Joined, checked_parts
from divid.video.types import Clip, Reel, Source, Times

READERS = ("pyav", "decord")


def open_reel(source: Source, *, times: Times | None = None, reader: str = "pyav") -> Reel:
    """Open a source of any kind, and learn its frames' times."""
    from PIL.Image import Image

    from divid.video import stills

    if reader not in READERS:
        raise ValueError(f"reader must be one of {READERS}, got {reader!r}")
    if isinstance(source, np.ndarray):
        return stills.from_array(source, times)
    if isinstance(source, str | os.PathLike) and local_path(source).is_dir():
        return stills.from_folder(local_path(source), times)
    if times is not None:
        cuts = checked_parts(source) if isinstance(source, Sequence) and not isinstance(source, str | bytes) else []
        if cuts and all(is_image(os.fspath(cut.path)) and (cut.start_s, cut.end_s) == (0, math.inf) for cut in cuts):
            return stills.from_files([local_path(cut.path) for cut in cuts], times)
        raise ValueError("times is only for an array or a folder or list of images; other sources carry their own")
    if isinstance(source, Clip):
        return stills.from_array(source.frames, source.times, source.duration)
    if isinstance(source, Image):
        return stills.from_image(source)
    if isinstance(source, str | os.PathLike | bytes):
        file = LocalFile.of(source)
        return stills.from_file(file) or _open_video(file, reader)
    if isinstance(source, Sequence):
        return Joined(checked_parts(source), lambda cut: _open_part(cut, reader))
    raise unknown_source(source)


def files_of(source: Source) -> list[Path]:
    """The files and folders that a source is read from."""
    if isinstance(source, str | os.PathLike):
        return [local_path(source)]
    is_list = isinstance(source, Sequence) and not isinstance(source, bytes)
    return [local_path(cut.path) for cut in checked_parts(source)] if is_list else []  # type: ignore[arg-type]


def _open_part(cut: Cut, reader: str) -> Reel:
    from divid.video.stills import from_folder

    if cut.fps is not None and local_path(cut.path).is_dir():
        return from_folder(local_path(cut.path), None, cut.fps)
    return open_reel(cut.path, reader=reader)


def unknown_source(source: object) -> TypeError:
    """The error for something that is no kind of source."""
    return TypeError(
        f"a video must be a path, bytes, a PIL image, a NumPy array, a Clip or a list of parts,"
        f" got {type(source).__name__}"
    )


def _open_video(file: LocalFile, reader: str) -> Reel:
    from divid.video.decord import DecordVideo
    from divid.video.video_file import Video

    return DecordVideo(file) if reader == "decord" else Video(file)
