"""Published data sets as samples, with every span as published."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from divid.data.datasets import chats, grounding, momentor, mvbench, questions, videomme
from divid.data.datasets.records import Records
from divid.data.samples import Sample, id_problems, make_sample
from divid.data.text_files import OnError, stop
from divid.data.values import choose
from divid.storage.files import StrPath, as_path
from divid.storage.scratch import Scratch


class _Split(NamedTuple):
    read: Callable[[Path, OnError], Records]
    files: list[str]  # The names that the publisher and the usual mirrors give it.
    is_folder: bool = False  # It is read from the folder in which such a file lies.


def _splits(read: Callable[[Path, OnError], Records], names: str, *files: str) -> dict[str, _Split]:
    return {name: _Split(read, [file.format(name) for file in files]) for name in names.split()}


_HACS = ["HACS_segments_v1.1.1.json"]
_VIDEOMME = ["test-00000-of-00001.parquet", "videomme/test-00000-of-00001.parquet"]


# The first split of each is the one to convert unless another is named.
DATASETS: Mapping[str, Mapping[str, _Split]] = {
    "activitynet_captions": _splits(grounding.activitynet_captions, "train val_1 val_2", "{}.json"),
    "activitynet_qa": _splits(questions.activitynet_qa, "train val test", "{}_q.json"),
    "cgbench": _splits(questions.cgbench, "mini", "cgbench_mini.json")
    | _splits(questions.cgbench, "full", "cgbench.json"),
    "charades_sta": _splits(grounding.charades_sta, "train test", "charades_sta_{}.txt"),
    "deve_qa": _splits(questions.deve_qa, "train val test", "DeVE-QA_{}.json"),
    "didemo": _splits(grounding.didemo, "train val test", "{}_data.json"),
    "hacs": {
        "train": _Split(partial(grounding.hacs, subset="training"), _HACS),
        "val": _Split(partial(grounding.hacs, subset="validation"), _HACS),
    },
    "llava_pretrain": _splits(chats.llava, "train", "blip_laion_cc_sbu_558k.json"),
    "llava_video": _splits(chats.llava, "train", "*_processed.json"),
    "momentor": {part: _Split(momentor.momentor, [file]) for part, file in momentor.PARTS.items()}
    | {
        "captions_1m": _Split(
            partial(momentor.momentor_captions, count=1_000_000), [*momentor.PARTS.values()], is_folder=True
        )
    },
    "msrvtt_qa": _splits(questions.msrvtt_qa, "train val", "{}_qa.json")
    | _splits(questions.msrvtt_qa, "test", "test_qa.json", "msrvtt_qa.json"),
    "msvd_qa": _splits(questions.msvd_qa, "train val", "{}_qa.json")
    | _splits(questions.msvd_qa, "test", "test_qa.json", "msvd_qa.json"),
    "mvbench": {"test": _Split(mvbench.mvbench, ["action_sequence.json", "json/action_sequence.json"], is_folder=True)}
    | {
        task: _Split(partial(mvbench.mvbench_task, task=task), [f"{task}.json", f"json/{task}.json"])
        for task in mvbench.TASKS
    },
    "nextgqa": _splits(questions.nextgqa, "val test", "{}.csv"),
    "nextqa": _splits(questions.nextqa, "train val test", "{}.csv"),
    "qvhighlights": _splits(grounding.qvhighlights, "train val", "highlight_{}_release.jsonl"),
    "rextime": _splits(questions.rextime, "val", "rextime_val.jsonl", "rextime_val.json"),
    "videomme": {"test": _Split(videomme.videomme, _VIDEOMME)}
    | {length: _Split(partial(videomme.videomme, lengths=(length,)), _VIDEOMME) for length in videomme.LENGTHS},
    "webvid": _splits(chats.webvid, "train val", "results_*_{}.csv"),
}


def dataset_file(name: str, path: StrPath, split: str | None, default: str | None = None) -> tuple[Path, str]:
    """The file that holds a split, and the split's name. `path` is that file or its folder.

    For a split of several files it is their folder.
    """
    splits = DATASETS[choose(name, DATASETS, "data set")]
    default, path = default or next(iter(splits)), as_path(path)
    if split is not None:
        choose(split, splits, f"{name} split")
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder; give the place of {name}'s published files")
    if not path.is_dir():
        named = [key for key, value in splits.items() if not value.is_folder and any(map(path.match, value.files))]
        if split is not None and named and split not in named:
            raise ValueError(
                f"{path}: this is the split {named[0]!r}, not {split!r}; give the other file or the folder"
            )
        if splits[split := split or next(iter(named), default)].is_folder:
            raise ValueError(f"{path}: the {split} split of {name} is several files; give their folder, or --split")
        return path, split
    split = split or default
    for pattern in splits[split].files:
        if len(found := sorted(path.glob(pattern))) > 1:
            raise ValueError(f"{path}: holds {', '.join(file.name for file in found)}; name one of them")
        if found:
            return found[0].parent if splits[split].is_folder else found[0], split
    present = [key for key, value in splits.items() if any(any(path.glob(pattern)) for pattern in value.files)]
    advice = (
        f"it has the splits {', '.join(present)}: choose one with --split" if present else "is it the right folder?"
    )
    raise FileNotFoundError(f"{path}: has no {' or '.join(splits[split].files)}, the {split} split of {name}; {advice}")


def read_dataset(name: str, path: StrPath, split: str | None = None, *, on_error: OnError = stop) -> Iterator[Sample]:
    """The samples of a published file, or of a split in its folder. Spans are as published, and paths are relative.

    A record that makes no valid sample raises a ValueError. With `on_error` it goes there, and is left out.
    """
    file, split = dataset_file(name, path, split)
    lines, any_read = Scratch(), False
    for line, fields in DATASETS[name][split].read(file, on_error):
        try:
            sample = make_sample(fields.pop("file", file), line, **fields)
            for problem in id_problems(sample.id, line, lines):
                raise ValueError(f"{sample.where}: {problem}")
        except ValueError as error:
            on_error(error)
        else:
            any_read = True
            yield sample
    if not any_read:
        raise ValueError(f"{file}: holds no samples of the {split} split of {name}")
