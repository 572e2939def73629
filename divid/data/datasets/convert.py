"""Turning a published data set, or one's own labels, into a file of samples that is fit for training."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import get_args

from divid.data.datasets.catalogue import DATASETS, dataset_file, read_dataset
from divid.data.datasets.labels import LABELS, label_files, read_labels
from divid.data.datasets.video_folder import VideoFolder
from divid.data.samples import Sample, Task, write_samples
from divid.data.tasks import recast
from divid.data.text_files import stop
from divid.data.values import choose
from divid.progress import track
from divid.storage.files import StrPath, as_path, check_not_an_input
from divid.video.read import probe


@dataclass
class Conversion:
    """What `convert` did."""

    written: int = 0
    left_out: int = 0
    clipped_spans: int = 0
    without_duration: int = 0


def convert(
    dataset: str,
    path: StrPath,
    out: StrPath,
    *,
    split: str | None = None,
    videos: StrPath | None = None,
    video: StrPath | None = None,
    task: str | None = None,
    skip_bad: bool = False,
) -> Conversion:
    """Write a data set as samples. Spans are clipped to the video; each one left out is named in a warning.

    `dataset` is a published one, or the format of one's own labels, which may all be on one `video`.
    With `videos`, each video is looked up in that folder, and its true duration replaces the published one.
    With `skip_bad`, a malformed record or a missing video is a warning and not an error.
    """
    is_own = choose(dataset, [*DATASETS, *LABELS], "data set") in LABELS
    if is_own and split is not None:
        raise ValueError(f"{path}: one's own labels have no splits; leave --split out")
    if video is not None and (videos is not None or not is_own):
        raise ValueError(f"--video is for {', '.join(LABELS)} labels on one video, and stands in place of --videos")
    sources = label_files(dataset, path) if is_own else [dataset_file(dataset, path, split)[0]]
    check_not_an_input(out, sources)
    _check_replaceable(as_path(out))
    if task is not None:
        choose(task, get_args(Task), "task")
    result = Conversion()
    folder = None if videos is None else VideoFolder(videos, dataset)
    duration_of = lru_cache(maxsize=1 << 16)(lambda video: probe(video).duration)

    def leave_out(error: Exception) -> None:
        warnings.warn(f"{error}; left out", stacklevel=1)
        result.left_out += 1

    def fit_samples() -> Iterator[Sample]:
        on_error = leave_out if skip_bad else stop
        if is_own:
            samples = read_labels(dataset, path, video, on_error, folder)
        else:
            samples = read_dataset(dataset, path, split, on_error=on_error)
        for sample in track(samples, "Converting"):
            try:
                sample = sample if folder is None else folder.locate(sample)
                if sample.spans and (folder is not None or (is_own and Path(str(sample.video)).exists())):
                    sample = sample.model_copy(update={"duration": duration_of(sample.video)})
                if (clipped := _clip(sample, result)) is None:
                    continue
                fit = clipped if task is None else recast(clipped, task)
            except (ValueError, OSError) as error:
                message = f"{sample.where}: {str(error).removeprefix(f'{sample.where}: ')}"
                if not skip_bad:
                    raise ValueError(f"{message}; --skip-bad leaves such samples out") from None
                leave_out(ValueError(message))
                continue
            result.written += 1
            result.without_duration += bool(sample.spans) and sample.duration is None
            yield fit
        if not result.written:
            raise ValueError(f"{path}: every sample was left out, so nothing was written")

    write_samples(out, fit_samples())
    if result.without_duration:
        cause = f"{result.without_duration:,} samples have no duration, so their spans may pass the video's end"
        warnings.warn(f"{cause}; --videos reads the durations and clips them", stacklevel=1)
    return result


def _check_replaceable(out: Path) -> None:
    """Which side files and videos are read shows only on the way, so nothing but a file of samples is replaced."""
    if out.is_file() and out.suffix != ".jsonl":
        with out.open("rb") as file:
            if not b'{"version"'.startswith(file.read(10)):
                raise FileExistsError(f"{out}: holds no samples, and would be lost; write to another file")


def _clip(sample: Sample, result: Conversion) -> Sample | None:
    """The sample with its spans inside the video, or None if it had spans and none is left."""
    kept = []
    for start, end in sample.spans:
        inside = max(start, 0.0), min(end, sample.duration or math.inf)
        if inside[0] < inside[1]:
            kept.append(inside)
            result.clipped_spans += inside != (start, end)
        else:
            cause = "is reversed" if end < start else "is empty" if end == start else "lies outside the video"
            warnings.warn(f"{sample.where}: span [{start}, {end}] of {sample.id!r} {cause}; left out", stacklevel=1)
    result.left_out += bool(sample.spans and not kept)
    return None if sample.spans and not kept else sample.model_copy(update={"spans": tuple(kept)})
