"""Keeping benchmarks out of the training data: by source, by split, and by video id in any of its spellings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from divid.data.datasets.catalogue import DATASETS, dataset_file, read_dataset
from divid.data.datasets.video_folder import ENDINGS
from divid.data.json_files import read_entries
from divid.data.samples import Sample, scan_samples
from divid.data.text_files import read_csv, read_headers, read_lines, stop
from divid.tempgcap.candidates import Candidate, FilterLog
from divid.tempgcap.recipe import Leakage, Source

_TRAIN = ("train", "training")
_OTHER_SPLIT = re.compile(r"(?:val|valid|validate|validation|test|testing)(?:_?\d)?")
_ID_COLUMNS = ("youtube_id", "video_id", "id")

_TIMES = r"_\d+(?:\.\d+)?_\d+(?:\.\d+)?"
_YOUTUBE = r"([a-z0-9_-]{11})"
_EXACT_FORMS = [
    re.compile(rf"(?:^|/)(?:v_)?{_YOUTUBE}(?:{_TIMES})?$"),  # ActivityNet, HACS, Kinetics, VATEX, QVHighlights, MSVD
    re.compile(rf"(?:[?&]v=|youtu\.be/|/embed/|/shorts/){_YOUTUBE}"),
    re.compile(rf"\[{_YOUTUBE}\]$"),  # yt-dlp's default name
    re.compile(r"@n\d\d_(\d+)_"),  # DiDeMo's names hold the Flickr id, by which NExT-QA knows the same video.
]
_ANY_YOUTUBE = re.compile(rf"(?<![a-z0-9])(?={_YOUTUBE}(?![a-z0-9]))")
_FIRST_WORD = re.compile(r"(?:v_)?([a-z0-9]{5,})[_.-]")


def video_ids(name: str, *, liberal: bool = False) -> set[str]:
    """The ids that a file name, path or URL stands for. With `liberal`, also those that it may have been cut from."""
    path = ENDINGS.sub("", name.strip().replace("\\", "/").rstrip("/")).lower()
    stem = path.rpartition("/")[2]
    ids = {stem, stem.removeprefix("v_"), *(found[1] for form in _EXACT_FORMS if (found := form.search(path)))}
    if liberal:
        ids |= {re.sub(f"{_TIMES}$", "", each) for each in ids} | set(_ANY_YOUTUBE.findall(stem))
        ids |= {word[1]} if (word := _FIRST_WORD.match(stem)) else set()
    return ids


class HeldOut:
    """Every video that must not be trained on, with the file that says so."""

    def __init__(self, settings: Leakage, sources: Iterable[Source]) -> None:
        self.excluded = settings.excluded_sources
        self.benchmarks: dict[str, str] = {}
        self.other_splits: dict[str, str] = {}
        for name, path in settings.benchmarks.items():
            files = _evaluation_files(name, path)
            if not files:
                raise FileNotFoundError(f"{path}: holds no validation or test split of {name}; is it the right folder?")
            for file, split in files:
                _add(self.benchmarks, _published_names(name, file, split), file)
        for path in settings.id_lists:
            _add(self.benchmarks, _listed_names(path), path)
        for source in sources:
            for path in source.annotations if source.format in DATASETS else ():
                for file, split in _evaluation_files(source.format, path if path.is_dir() else path.parent):
                    _add(self.other_splits, _published_names(source.format, file, split), file)
                if source.format == "hacs":  # The file may have been renamed, and it holds every split.
                    file = dataset_file("hacs", path, None)[0]
                    _add(self.other_splits, _published_names("hacs", file, "val"), file)

    def note_splits(self, candidates: Iterable[Candidate]) -> None:
        """A video that one annotation puts outside the training split is held out from every source."""
        for candidate in candidates:
            if candidate.split.lower() not in _TRAIN:
                _add(self.other_splits, [candidate.video], candidate.where)

    def keep_out(self, candidates: Sequence[Candidate], log: FilterLog) -> list[Candidate]:
        """The candidates that leak nothing."""
        kept = log.sieve("excluded_source", candidates, self._excluded_source)
        kept = log.sieve("held_out_split", kept, self._other_split)
        return log.sieve("benchmark_video", kept, lambda candidate: _listed(candidate, self.benchmarks))

    def _excluded_source(self, candidate: Candidate) -> str | None:
        for name in (candidate.source, candidate.dataset, *_folders(candidate)):
            for excluded in self.excluded:
                if _plain(name).startswith(_plain(excluded)):
                    return f"it comes from {name}, and {excluded} is excluded"
        return None

    def _other_split(self, candidate: Candidate) -> str | None:
        if candidate.split.lower() not in _TRAIN:
            return f"its split is {candidate.split}"
        if folder := next((name for name in _folders(candidate) if _OTHER_SPLIT.fullmatch(name.lower())), None):
            return f"its video lies in the folder {folder}"
        return _listed(candidate, self.other_splits)


def _add(table: dict[str, str], names: Iterable[str], origin: object) -> None:
    where = str(origin)
    for name in names:
        for each in video_ids(name):
            table.setdefault(each, where)


def _listed(candidate: Candidate, table: dict[str, str]) -> str | None:
    found = min((each for each in video_ids(candidate.video, liberal=True) if each in table), default=None)
    return None if found is None else f"the video id {found} is held out by {table[found]}"


def _folders(candidate: Candidate) -> list[str]:
    """The folders that the annotation names. Those of an absolute path are the user's own, and say nothing."""
    return [] if candidate.video.startswith("/") else re.split(r"[/\\]", candidate.video)[:-1]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _evaluation_files(name: str, path: Path) -> list[tuple[Path, str]]:
    """The given file, or each split in the given folder that is not for training."""
    if not path.is_dir():
        return [dataset_file(name, path, None, default=next(split for split in DATASETS[name] if split != "train"))]
    splits = {split: layout.files for split, layout in DATASETS[name].items() if split != "train"}
    return [(file, split) for split, names in splits.items() for each in names for file in sorted(path.glob(each))]


def _published_names(name: str, file: Path, split: str) -> Iterator[str]:
    if name == "hacs":  # Its test videos have no annotations, and so make no samples.
        return (video for _, video, entry in read_entries(file, under="database") if entry["subset"] != "training")
    return _names(read_dataset(name, file, split))


def _listed_names(path: Path) -> Iterable[str]:
    """The videos of a file of samples, of a table's id column, or of a text with one id, file name or URL a line."""
    if path.suffix.lower() in (".jsonl", ".json"):
        return _names(scan_samples(path, None, stop))
    names = _id_column(path) if path.suffix.lower() in (".csv", ".tsv") else dict(read_lines(path))
    if not names:
        raise ValueError(f"{path}: lists no videos")
    for line, name in names.items():  # Taken for an id, a whole record or a spreadsheet's error would hold nothing out.
        is_file_name = name.endswith("]") or (ENDINGS.search(name) and not name.endswith("."))
        if re.search(r"[\s,;\"]|^#|^\d[.,]\d+E\+\d+$", name) and not is_file_name:
            raise ValueError(f"{path}:{line}: {name!r:.60} is not one id, file name or URL; mend or remove it")
    return names.values()


def _id_column(path: Path) -> dict[int, str]:
    cells = [cell for _, _, names in read_headers(path) for cell in names]
    for column in (cell for known in _ID_COLUMNS for cell in cells if _plain(cell) == _plain(known)):
        return {line: row[column] for line, row in read_csv(path, [column]) if row[column]}
    raise ValueError(f"{path}:1: no header names one of the columns {', '.join(_ID_COLUMNS)}")


def _names(samples: Iterable[Sample]) -> Iterator[str]:
    for sample in samples:
        if isinstance(sample.video, tuple):
            yield from (part.path for part in sample.video)
        elif sample.video is not None:
            yield sample.video
