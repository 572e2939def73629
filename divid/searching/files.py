"""The video files that some paths stand for."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from divid.data.datasets.video_folder import walk
from divid.storage.endings import is_video
from divid.storage.files import StrPath
from divid.video.local import local_path

_NO_VIDEOS = re.findall(r"\w+", "ass csv htm html jpeg jpg json jsonl log md mp3 pdf png srt txt vtt wav xml yaml")


def video_files(paths: Iterable[StrPath], failures: list[str], but: Path | None = None) -> list[str]:
    """Each file once. A folder stands for the videos anywhere below it, other than hidden ones and those in `but`."""
    found: dict[str, str] = {}
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"a search takes the paths of files and folders, not {type(given).__name__}")
        files = [path] if not (path := local_path(given)).is_dir() else _below(path, failures, but)
        if not files:
            raise FileNotFoundError(f"{given}: holds no file with a video's ending; give such files by their names")
        for file in files:
            found.setdefault(os.path.realpath(file), str(file))
    if not found:
        raise ValueError("there is nothing to search; give a video or a folder")
    return list(found.values())


def _below(top: Path, failures: list[str], but: Path | None) -> list[Path]:
    files, left_out = list[Path](), but and but.resolve()
    if top.resolve() == left_out:
        raise ValueError(
            f"{top}: is searched, so the next search would find the clips; give them a folder of their own"
        )

    def skip(folder: Path) -> bool:
        return folder.name.startswith(".") or folder.resolve() == left_out

    for parent, _, names in walk(top, lambda error: failures.append(f"{error.filename}: {error.strerror}"), skip):
        files += [parent / name for name in names if not name.startswith(".")]
    videos, others = list(filter(is_video, files)), {file.suffix.lower() for file in files if not is_video(file)}
    if videos and (unknown := sorted(ending or "no ending" for ending in others if ending[1:] not in _NO_VIDEOS)):
        warnings.warn(f"{top}: passed over the files with {', '.join(unknown)}; name any that are videos", stacklevel=1)
    return videos
