"""A benchmark's questions grouped by video, and finding those videos."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from divid.data.datasets.video_folder import VideoFolder
from divid.data.samples import Sample
from divid.hub.errors import ModelError
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath
from divid.video.fingerprint import cached_fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """The questions that share one encoding of a video. It is the unit of batching, of sharding and of resuming."""

    samples: list[Sample]

    @property
    def first(self) -> Sample:
        """It stands for all in what they share: the video, its window, its subtitles and the system message."""
        return self.samples[0]

    @property
    def name(self) -> str:
        """Fit for a file, and the same wherever the videos lie."""
        return digest([sample.id for sample in self.samples])[:20]

    @property
    def paths(self) -> list[Path]:
        """The files that its video is made of."""
        video = self.first.video or ()
        return [Path(video)] if isinstance(video, str) else [Path(part.path) for part in video]

    def stamp(self) -> str:
        """Changes with anything that decides the video's frames and their times."""
        return digest([cached_fingerprint(path) for path in self.paths])

    def has_stamp(self, stored: str) -> bool:
        """Whether this is the video that gave a stored result."""
        return stored == (self.stamp() if len(stored) > 20 else self._stamp_of_release_0_1())

    def _stamp_of_release_0_1(self) -> str:
        total = hashlib.sha256()
        for path in self.paths:
            if path.is_dir():
                total.update(repr(sorted((file.name, file.stat().st_size) for file in path.iterdir())).encode())
                continue
            with path.open("rb") as file:
                file.seek((size := path.stat().st_size) // 2)
                total.update(b"%d %b" % (size, file.read(1 << 16)))
        return total.hexdigest()[:20]


def system_message(sample: Sample) -> str | None:
    """It comes before the video, so it is part of the encoding."""
    return next((message.content for message in sample.messages if message.role == "system"), None)


def group_by_video(samples: Iterable[Sample]) -> list[Group]:
    """In the order of first appearance. A sample with no video stands alone."""
    groups: dict[object, Group] = {}
    for sample in samples:
        key = sample.id if sample.video is None else (sample.video_key, system_message(sample), sample.subtitles)
        groups.setdefault(key, Group([])).samples.append(sample)
    return list(groups.values())


def find_videos(
    groups: Sequence[Group], videos: StrPath | None, *, skip_missing: bool, benchmark: str | None = None
) -> list[Group]:
    """The groups whose video is there, with its absolute path. All the others are listed at once."""
    folder = None if videos is None else VideoFolder(videos, benchmark)
    found, missing = [], []
    for group in groups:
        try:
            video = (group.first if folder is None else folder.locate(group.first)).video
        except FileNotFoundError as error:
            missing.append(str(error))
            continue
        if absent := [path for path in group.paths if folder is None and not path.exists()]:
            missing.append(f"{group.first.where}: the video {absent[0]} does not exist")
        else:
            found.append(replace(group, samples=[one.model_copy(update={"video": video}) for one in group.samples]))
    if not found:
        raise FileNotFoundError(_listed("no video was found; is --videos the right folder?", missing, most=10))
    report_lost(missing, len(groups), "are missing", skip=skip_missing)
    return found


def unless_unreadable(group: Group, read: Callable[[], T]) -> T | str:
    """What `read` gives, or why the group's video cannot be read: one bad file must not stop a night's run."""
    try:
        return read()
    except ModelError:
        raise
    except (ValueError, OSError) as error:
        return f"{group.first.where}: {error}"


def report_lost(problems: Sequence[str], total: int, cause: str, *, skip: bool) -> None:
    """List the videos that cannot be used, as a warning if they may be skipped and else as an error."""
    head = f"{len(problems):,} of {total:,} videos {cause}"
    if problems and skip:
        warnings.warn(_listed(f"{head}, and their questions count as wrong:", problems), stacklevel=1)
    elif problems:
        raise OSError(
            _listed(f"{head}; fetch them, or pass --skip-missing to count their questions as wrong:", problems)
        )


def _listed(head: str, lines: Sequence[str], most: int | None = None) -> str:
    more = [f"and {len(lines) - most:,} more"] if most is not None and len(lines) > most else []
    return "\n  ".join([head, *lines[:most], *more])
