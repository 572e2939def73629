"""Finding a data set's videos in a user's folder, where their sub-folders and endings often differ from its own."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from divid.data.samples import Sample
from divid.storage.endings import VIDEO_ENDINGS, is_image, is_video
from divid.storage.files import StrPath, as_path

_WORDS, _NUMBERS = ("|".join(e[1:] for e in VIDEO_ENDINGS if e[1:].isdecimal() == kind) for kind in (False, True))
ENDINGS = re.compile(rf"(?:\.(?:{_WORDS})?)+$|\.(?:{_NUMBERS})$", re.IGNORECASE)  # A download may have several.
# Their videos are named by ids that no other video has, so the folders that they are filed in mean nothing.
_NAMED_BY_ID = ("hacs", "nextqa", "nextgqa", "webvid", "deve_qa")


def walk(
    top: Path, failed: Callable[[OSError], object] | None = None, skip: Callable[[Path], bool] = lambda folder: False
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in order of name and through links. Each folder comes once, under a name that is not skipped."""
    visited = {top.resolve()}
    for parent, folders, files in os.walk(top, onerror=failed, followlinks=True):
        real: dict[Path, str] = {}
        for folder in sorted((Path(parent, name) for name in folders), key=lambda path: (path.is_symlink(), path)):
            if not skip(folder) and folder.resolve() not in visited:  # Links may form a loop.
                real.setdefault(folder.resolve(), folder.name)
        folders[:] = sorted(real.values())
        visited.update(real)
        yield Path(parent), folders, sorted(files)


class VideoFolder:
    """A video is taken at its own path. Failing that: anywhere below, with any video ending, with or without `v_`.

    Names such as 0001.mp4 recur, so it is never taken from a folder that contradicts those in its name.
    """

    def __init__(self, folder: StrPath, dataset: str | None = None) -> None:
        self.folder, self._dataset = as_path(folder).absolute(), dataset
        self._claims: dict[Path, str] = {}  # Each video that was found by its last name alone, and the name in full.
        if not self.folder.is_dir():
            raise NotADirectoryError(f"{folder}: is not a folder; give the folder that holds the videos")

    def locate(self, sample: Sample) -> Sample:
        """The sample with its video's absolute path. Raises FileNotFoundError, with the sample's line."""
        return sample.with_paths(lambda name: str(self.find(name, sample.where)))

    def find(self, name: str, where: str) -> Path:
        """The video that an annotation at `where` calls `name`."""
        if not (found := self.candidates(name)):
            others = [path for path in self._by_bare_name.get(_bare(Path(name).name), ()) if path.is_file()]
            hint = f"; {others[0]} has its name, but lies in another folder" if others else ""
            raise FileNotFoundError(f"{where}: the video {name} is not in {self.folder}{hint}")
        if len(found) > 1:
            raise ValueError(f"{where}: the video {name} could be {found[0]} or {found[1]}; remove one")
        if self._dataset not in _NAMED_BY_ID and not _among(folders := _folders(name), _folders(found[0])):
            first = _folders(other := self._claims.setdefault(found[0], name))
            if not (_among(first, folders) or _among(folders, first)):
                raise ValueError(f"{where}: {found[0]} could be {name} or {other}; put each video in its folder")
        return found[0]

    def candidates(self, name: str) -> list[Path]:
        """The files, or else the folders of frames, that suit `name` best."""
        if (exact := self.folder / name).is_file():
            return [exact]
        found = [path for path in self._by_bare_name.get(_bare(exact.name), []) if self._may_lie_at(name, path)]
        if exact.is_dir():  # A video in it or beside it wins, since the folder may only hold its poster.
            near = [path for path in found if path.is_file() and path.parent in (exact, exact.parent)]
            found = near or ([exact] if _holds_frames(exact) else found)
        found = [path for path in found if path.is_file()] or list(filter(_holds_frames, found))
        likeness: list[Callable[[Path], bool]] = [
            lambda path: _among(_folders(name), _folders(path)),
            lambda path: _plain(exact.name) in (_plain(path.name), _plain(path.stem)),
            lambda path: _plain(exact.stem) == _plain(path.stem),
        ]
        for alike in likeness:
            found = list(filter(alike, found)) or found
        if self._dataset == "mvbench":  # Its archives repeat some folders further down.
            found = [path for path in found if len(path.parts) == min(len(other.parts) for other in found)]
        return found

    def _may_lie_at(self, name: str, path: Path) -> bool:
        """It may lie deeper than its name says. It may lack some of the named folders, unless they exist."""
        named = _folders(name)
        if self._dataset in _NAMED_BY_ID or _among(named, _folders(path)):
            return True
        lacking = set(named) - set(_folders(path))
        return _among(_folders(path.relative_to(self.folder)), named) and not lacking & self._folder_names

    @cached_property
    def _by_bare_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for parent, folders, files in walk(self.folder):
            for name in [*files, *folders]:
                for key in {_bare(name), _bare(_bare(name))}:  # The second serves a name that ends in .264 itself.
                    index.setdefault(key, []).append(parent / name)
        return index

    @cached_property
    def _folder_names(self) -> set[str]:
        """Of those below this one, and beside it."""
        beside = [path.name for path in self.folder.parent.glob("*") if path.is_dir()]
        return {_plain(name) for name in (*beside, *(name for _, folders, _ in walk(self.folder) for name in folders))}


def _plain(name: str) -> str:
    """Subtitles, spreadsheets and file systems each have their own ways with spaces and accents."""
    return " ".join(unicodedata.normalize("NFKC", name).split())


def _bare(name: str) -> str:
    return _plain(ENDINGS.sub("", name)).removeprefix("v_")


def _folders(path: StrPath) -> list[str]:
    return [_plain(part) for part in Path(path).parent.parts if part not in ("/", "..")]


def _among(some: Sequence[str], others: Sequence[str]) -> bool:
    """Whether all of `some` come in `others`, in their order."""
    rest = iter(others)
    return all(name in rest for name in some)


def _holds_frames(folder: Path) -> bool:
    names = list(folder.glob("[!.]*"))
    return sum(map(is_image, names)) > any(map(is_video, names))
