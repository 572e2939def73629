"""One's own labels as samples: which files, which video each label is on, and which labels make one sample."""

import locale
import re
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from divid.data.datasets.label_cues import label_cues
from divid.data.datasets.label_tables import label_table
from divid.data.datasets.records import reading
from divid.data.datasets.video_folder import VideoFolder
from divid.data.samples import Sample, make_sample
from divid.data.text_files import OnError
from divid.storage.endings import is_video
from divid.storage.files import StrPath, as_path

LABELS = {"csv": label_table, "srt": label_cues, "vtt": label_cues}

_LANGUAGE = re.compile(r"\.([a-z]{2,3})(?:[-_][A-Za-z0-9]{2,4})?$")  # talk.en.srt, talk.pt-BR.srt
_LANGUAGES = {name.partition("_")[0] for name in locale.locale_alias if re.match("[a-z]{2}(?:_|$)", name)} | {
    *("ara", "ben", "bul", "cat", "ces", "chi", "chs", "cht", "cze", "dan", "deu", "dut", "ell", "eng", "fas", "fil"),
    *("fin", "fra", "fre", "ger", "gre", "heb", "hin", "hrv", "hun", "ind", "ita", "jpn", "kor", "may", "msa", "nld"),
    *("nor", "per", "pol", "por", "ron", "rum", "rus", "spa", "srp", "swe", "tam", "tel", "tha", "tur", "ukr", "und"),
    *("urd", "vie", "yue", "zho"),
}


def label_files(kind: str, path: StrPath) -> list[Path]:
    """The file, or a folder's files of that kind."""
    if not (path := as_path(path)).is_dir():
        return [path]
    if files := sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == f".{kind}"):
        return files
    raise FileNotFoundError(f"{path}: holds no .{kind} file")


def read_labels(
    kind: str, path: StrPath, video: StrPath | None, on_error: OnError, folder: VideoFolder | None
) -> Iterator[Sample]:
    """Labels that differ only in their span make one sample, unless they are captions. `video` is that of all.

    Paths are absolute, unless the videos are to be found in a `folder`.
    """
    if video is not None and not as_path(video).exists():
        raise FileNotFoundError(f"{video}: no such video")
    joined: dict[object, tuple[Path, int, dict[str, Any]]] = {}
    place = cache(_place)
    for file in label_files(kind, path):
        for line, fields in LABELS[kind](file, on_error):
            if video is not None and fields.get("video"):
                raise ValueError(f"{file}:{line}: names its own video, so leave --video out; --videos gives a folder")
            fields["video"] = place(file, fields.get("video"), None if video is None else str(video), folder)
            key = (file, line) if "caption" in fields else repr(fields | {"spans": "spans" in fields})
            if (first := joined.setdefault(key, (file, line, fields))[2]) is not fields and "spans" in fields:
                first["spans"] = sorted({*first["spans"], *fields["spans"]})
    if not joined:
        raise ValueError(f"{path}: holds no labels")
    absent = [one for one in joined.values() if folder is None and not Path(one[2]["video"]).exists()]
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


def _place(file: Path, named: str | None, given: str | None, folder: VideoFolder | None) -> str:
    """A path starts at the file's folder. Failing that it starts here, as `divid search` writes it."""
    if given is not None:
        return str(as_path(given).absolute())
    if named is None:
        return _namesake(file.absolute(), folder)
    if folder is not None:
        return named.replace("\\", "/")
    names = map(as_path, (named, named.replace("\\", "/")))
    tried = [(top / name).absolute() for name in names for top in (file.parent, Path())]
    return str(next(filter(Path.exists, tried), tried[0]))


def _namesake(file: Path, folder: VideoFolder | None) -> str:
    """The video of the file's whole name. Only if there is none can the name's last part be a language."""
    language = _LANGUAGE.search(file.stem)
    stems = [file.stem, *([file.stem[: language.start()]] if language and language[1] in _LANGUAGES else [])]
    videos = sorted(filter(is_video, file.parent.iterdir()))
    if folder is not None:  # A file that lies among the videos is on one of its own sub-folder.
        own = file.parent.relative_to(folder.folder) if videos and file.is_relative_to(folder.folder) else Path()
        return next(filter(folder.candidates, (str(own / stem) for stem in stems)), str(own / stems[-1]))
    found = next(filter(None, ([each for each in videos if stem in (each.name, each.stem)] for stem in stems)), [])
    if len(found) != 1:
        cause = f"both {found[0].name} and {found[1].name} lie" if found else f"no video called {stems[-1]} lies"
        raise FileNotFoundError(f"{file}: names no video, and {cause} beside it; give the video with --video")
    return str(found[0])
