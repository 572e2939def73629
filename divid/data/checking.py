"""Finding every sample that would stop or spoil a training run, before the run starts."""

import json
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from divid.data.samples import Sample, id_problems, scan_samples
from divid.data.tasks import to_messages
from divid.progress import progress
from divid.storage.files import StrPath
from divid.storage.scratch import Scratch
from divid.video.read import read_frames

if TYPE_CHECKING:
    from divid.model.processing import DividProcessor

_FRAMES_WITHOUT_A_MODEL = 32
_AT_A_TIME = 1024  # samples in memory
_THUMBNAIL = (16, 16)  # Frames are decoded only to learn that they can be.


class Problem(NamedTuple):
    """One fault, and the line of the sample that has it."""

    line: int
    cause: str


def check_samples(
    path: StrPath,
    root: StrPath | None = None,
    *,
    processor: "DividProcessor | None" = None,
    max_length: int = 8192,
    frames: int | None = None,
    workers: int | None = None,
) -> tuple[int, list[Problem]]:
    """The number of well-formed samples in a file, and all its problems in the order of their lines.

    The file is a stream. Each video is read once, as training reads it. Lengths need a `processor`.
    """
    problems: list[Problem] = []

    def note(error: ValueError) -> None:
        line, _, cause = str(error).removeprefix(f"{path}:").partition(": ")
        problems.append(Problem(int(line), cause))

    samples, lines, seen = scan_samples(path, root, note), Scratch(), Scratch()
    read = partial(_read, count=frames or (_FRAMES_WITHOUT_A_MODEL if processor is None else processor.num_frames))
    pool, count = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, 16)), 0
    with warnings.catch_warnings(), progress("Checking") as advance:
        # The reader gets past a cut or damaged file with a warning. Here that is a finding.
        warnings.filterwarnings("error", category=UserWarning, module=r"divid\.(video|data)\.")
        try:
            while batch := [(repr(sample.video_key), sample) for sample in islice(samples, _AT_A_TIME)]:
                unseen = {key: sample for key, sample in batch if seen.get(key) is None}
                for key, found in zip(unseen, pool.map(read, unseen.values()), strict=True):
                    seen.add(key, json.dumps(found))
                for key, sample in batch:
                    causes = id_problems(sample.id, sample.line, lines)
                    times, duration, fault = json.loads(seen.get(key))
                    causes += _causes(sample, times, duration, fault, processor, max_length)
                    problems += [Problem(sample.line or 0, cause) for cause in causes]
                count += len(batch)
                advance(len(batch))
        finally:
            pool.shutdown(cancel_futures=True)
    return count, sorted(problems, key=lambda problem: problem.line)


def _read(sample: Sample, count: int) -> tuple[list[float] | None, float | None, str | None]:
    """The times of the sample's frames and its video's duration, or else why they cannot be read."""
    if sample.source is None:
        return None, None, None
    try:
        clip = read_frames(sample.source, count, size=_THUMBNAIL, start=sample.start, end=sample.end)
    except (ValueError, OSError, UserWarning) as error:
        return None, None, str(error)
    return clip.times.tolist(), float(clip.duration), None


def _causes(
    sample: Sample,
    times: list[float] | None,
    duration: float | None,
    fault: str | None,
    processor: "DividProcessor | None",
    limit: int,
) -> Iterator[str]:
    yield from sample.span_problems(duration) or sample.span_problems()
    if fault is not None:
        yield fault
    elif processor is not None:
        length = processor.count_tokens(to_messages(sample, processor.prompts), times)
        if length > limit:
            yield f"{length:,} tokens are over the limit of {limit:,}; shorten the text or use fewer frames"
