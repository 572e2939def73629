"""Finding a data set's videos in a user's folder, where their sub-folders and endings often differ from its own."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from divid.data.samples import Sample
from divid.storage.files import StrPath

ENDINGS = re.compile(r"(?:\.(?:mp4|m4v|mkv|webm|avi|mov|mpe?g|wmv|flv|ogv|3gp|3g2|mts|m2ts|ts|gif)?)+$", re.IGNORECASE)


def _bare(name: str) -> str:
    return ENDINGS.sub("", name).removeprefix("v_")


def walk(top: Path, failed: Callable[[OSError], object] | None = None) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in order of name and through links. Each folder comes once."""
    visited = {top.resolve()}
    for parent, folders, files in os.walk(top, onerror=failed, followlinks=True):
        real = {Path(parent, name).resolve(): name for name in sorted(folders)}
        folders[:] = [name for path, name in real.items() if path not in visited]  # Links may form a loop.
        visited.update(real)
        yield Path(parent), folders, sorted(files)


class VideoFolder:
    """A video is taken at its own path. Failing that: anywhere below, with any video ending, with or without `v_`.

    With `keeps_folders` it must still lie in the folders that its path names, and the copy nearest the top is taken.
    """

    def __init__(self, folder: StrPath, *, keeps_folders: bool = False) -> None:
        self.folder, self._keeps_folders = Path(folder).absolute(), keeps_folders
        if not self.folder.is_dir():
            raise NotADirectoryError(f"{folder}: is not a folder; give the folder that holds the videos")

    def locate(self, sample: Sample) -> Sample:
        """The sample with its video's absolute path. Raises FileNotFoundError, with the sample's line."""
        return sample.with_paths(lambda name: str(self.find(name, sample.where)))

    def find(self, name: str, where: str) -> Path:
        """The video that an annotation at `where` calls `name`."""
        if (exact := self.folder / name).exists():
            return exact
        found = self._by_bare_name.get(_bare(exact.name), [])
        if self._keeps_folders:
            found = [path for path in found if path.parent.as_posix().endswith(f"/{Path(name).parent.as_posix()}")]
            found = [path for path in found if len(path.parts) == min(len(other.parts) for other in found)]
        files = [path for path in found if path.is_file()]  # A video wins over a folder of its frames.
        found = [path for path in files if path.name == exact.name] or files or found
        if not found:
            raise FileNotFoundError(f"{where}: the video {name} is not in {self.folder}")
        if len(found) > 1:
            raise ValueError(f"{where}: the video {name} could be {found[0]} or {found[1]}; remove one")
        return found[0]

    @cached_property
    def _by_bare_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for parent, folders, files in walk(self.folder):
            for name in [*files, *folders]:
                index.setdefault(_bare(name), []).append(parent / name)
        return index
