"""One's own labels as samples: which files, which video each label is on, and which labels make one sample."""

import re
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from divid.data.datasets.label_cues import label_cues
from divid.data.datasets.label_tables import label_table
from divid.data.datasets.records import reading
from divid.data.datasets.video_folder import ENDINGS
from divid.data.samples import Sample, make_sample
from divid.data.text_files import OnError
from divid.storage.files import StrPath

LABELS = {"csv": label_table, "srt": label_cues, "vtt": label_cues}

_LANGUAGE = re.compile(r"\.[a-z]{2,3}(?:-[A-Za-z]{2,4})?$")  # talk.en.srt


def label_files(kind: str, path: StrPath) -> list[Path]:
    """The file, or a folder's files of that kind."""
    if not (path := Path(path)).is_dir():
        return [path]
    if files := sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == f".{kind}"):
        return files
    raise FileNotFoundError(f"{path}: holds no .{kind} file")


def read_labels(
    kind: str, path: StrPath, video: StrPath | None, on_error: OnError, *, will_be_found: bool
) -> Iterator[Sample]:
    """Labels that differ only in their span make one sample, unless they are captions. `video` is that of all.

    Paths are absolute, unless the videos `will_be_found` in a folder.
    """
    if video is not None and not Path(video).exists():
        raise FileNotFoundError(f"{video}: no such video")
    joined: dict[object, tuple[Path, int, dict[str, Any]]] = {}
    place = cache(_place)
    for file in label_files(kind, path):
        for line, fields in LABELS[kind](file, on_error):
            if video is not None and fields.get("video"):
                raise ValueError(f"{file}:{line}: names its own video, so leave --video out; --videos gives a folder")
            fields["video"] = place(file, fields.get("video"), None if video is None else str(video), will_be_found)
            key = (file, line) if "caption" in fields else repr(fields | {"spans": "spans" in fields})
            if (first := joined.setdefault(key, (file, line, fields))[2]) is not fields and "spans" in fields:
                first["spans"] = sorted({*first["spans"], *fields["spans"]})
    if not joined:
        raise ValueError(f"{path}: holds no labels")
    absent = [one for one in joined.values() if not will_be_found and not Path(one[2]["video"]).exists()]
    for file, line, fields in absent[:1]:
        cause = f"{fields['video']} does not exist ({len(absent):,} samples are on such videos)"
        warnings.warn(f"{file}:{line}: {cause}; --videos finds them in a folder", stacklevel=1)

    places: dict[str, str] = {}
    for index, (file, line, fields) in enumerate(joined.values()):
        try:
            sample = make_sample(file, line, **{"id": index} | fields)
        except ValueError as error:
            on_error(error)
            continue
        with reading(file, line, on_error):
            if (where := places.setdefault(sample.id, sample.where)) != sample.where:
                raise ValueError(f"duplicate id {sample.id!r}, first used at {where} for another label")
            yield sample


def _place(file: Path, named: str | None, given: str | None, will_be_found: bool) -> str:
    """A path starts at the file's folder. Failing that it starts here, as `divid search` writes it."""
    if given is not None:
        return str(Path(given).absolute())
    if named is None:
        stem = _LANGUAGE.sub("", file.stem)
        return stem if will_be_found else _namesake(file, stem)
    if will_be_found:
        return named.replace("\\", "/")
    tried = [(top / name).absolute() for name in (named, named.replace("\\", "/")) for top in (file.parent, Path())]
    return str(next(filter(Path.exists, tried), tried[0]))


def _namesake(file: Path, stem: str) -> str:
    videos = [each for each in sorted(file.absolute().parent.iterdir()) if ENDINGS.search(each.name)]
    found = [each for each in videos if {each.name, each.stem} & {stem, file.stem}]
    if len(found) != 1:
        cause = f"both {found[0].name} and {found[1].name} lie" if found else f"no video called {stem} lies"
        raise FileNotFoundError(f"{file}: names no video, and {cause} beside it; give the video with --video")
    return str(found[0])
