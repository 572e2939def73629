"""Running a model on a benchmark, then scoring it."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divid import __version__
from divid.data.datasets.grounding import SALIENCY
from divid.data.datasets.questions import RIGHT_LETTER
from divid.data.predictions import read_predictions, write_predictions
from divid.evaluation.analysis import Case, analyse
from divid.evaluation.benchmark import OWN_FORMAT, Benchmark
from divid.evaluation.groups import Group, find_videos, group_by_video, report_lost
from divid.evaluation.highlights import with_scores
from divid.evaluation.judge import Judge
from divid.evaluation.official_prompts import CGBenchPrompts, MVBenchWording, VideoMMEWording, Wording
from divid.evaluation.report import Report
from divid.evaluation.results import OutputFolder
from divid.evaluation.scoring import check_judge, score
from divid.extras import require
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath, write_json

if TYPE_CHECKING:
    from divid.inference.model import VideoModel

_OFFICIAL = "official_prompts"  # Their key in a run's settings.
_MAX_NEW_TOKENS = 128


def evaluate(
    benchmark: Benchmark,
    out: StrPath,
    model: "StrPath | VideoModel | None" = None,
    *,
    videos: StrPath | None = None,
    frames: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 16,
    device: str | None = None,
    dtype: str | None = None,
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
    skip_missing: bool = False,
    judge: Judge | None = None,
    failures: int = 8,
    plots: bool = True,
    own_prompts: bool = False,
    subtitles: StrPath | None = None,
    search: bool = False,
    encoder: StrPath | None = None,
    check: bool = True,
    speech: bool = False,
) -> Report:
    """Do what `divid eval` does: run or resume, score and analyse. Under `torchrun`, call it on every rank.

    Args:
        benchmark: From `load_benchmark`.
        out: A folder that is new, or holds a run with the same settings.
        model: What `divid.load` takes, with its `device`, `dtype` and `settings`; or what it returned.
        videos: The folder of the videos. A file of samples needs none.
        frames: How many frames to read; by default the model's number.
        max_new_tokens: The longest answer; by default 128 tokens, or 1,024 for a model that thinks first.
        batch_size: How many questions on one video are answered at a time.
        limit: Use only the first so many videos. A later run can add the rest.
        skip_missing: Count the questions on a missing or unreadable video as wrong, where that would be an error.
        judge: It grades free answers.
        failures: How many of the worst failures to list and draw.
        plots: Whether to draw the analyses.
        own_prompts: Ask CG-Bench, Video-MME or MVBench in the model's own wording, and not by its official prompts.
        subtitles: The folder of Video-MME's subtitles, for its setting with them.
        search: Answer a grounding benchmark with `divid.search`, which takes `encoder` and `check`.
        speech: Give the model what is said, as `divid ask` does. No benchmark's official protocol has that.
    """
    counts = {"frames": frames, "max_new_tokens": max_new_tokens, "batch_size": batch_size, "limit": limit}
    for name, count in (counts | {"failures": failures}).items():
        if count is not None and (not isinstance(count, int) or count < int(name in counts)):
            raise ValueError(f"{name} is {count!r}; it must be a whole number of at least {int(name in counts)}")
    groups, folder = group_by_video(benchmark.samples)[:limit], OutputFolder(out)
    scored = _part_of(benchmark, groups)
    if subtitles is not None:
        if own_prompts or benchmark.name != "videomme":
            raise ValueError("--subtitles is for videomme in its official prompts")
        scored = replace(scored, split=f"{scored.split}, with subtitles")
    if speech:
        if search or subtitles is not None:
            raise ValueError("--speech does not go with --search or --subtitles; leave one out")
        scored = replace(scored, split=f"{scored.split}, with speech")
    _check_first(scored, videos, judge)
    _check_search(scored, search, encoder is not None or not check, frames)
    if benchmark.rules.paper and not benchmark.paper:
        _say(f"the paper's figures are not shown: they are for --split {benchmark.rules.paper_split}")
    found = find_videos(groups, videos, skip_missing=skip_missing, benchmark=benchmark.name)
    folder.check_ours()
    plots = plots and _can_plot()
    official = None if own_prompts else _official_prompts(benchmark, folder, subtitles)

    # PyTorch takes seconds to load, so it comes after all that can be refused without it.
    from divid.evaluation.asking import Asker
    from divid.evaluation.candidate import describe, load_candidate
    from divid.evaluation.ranks import join_ranks
    from divid.evaluation.runner import Answerer, answered
    from divid.evaluation.searching import SearchAsker
    from divid.inference.generating import THINKING_TOKENS
    from divid.searching.searcher import Searcher

    with join_ranks() as ranks, ExitStack() as held:
        if isinstance(model, str | os.PathLike | None) and "dtype" not in (settings or {}) and folder.has_results():
            dtype = dtype or folder.record()[folder.identity_key].get("dtype")  # The default may have changed since.
        candidate = load_candidate(model, device, dtype, settings or {})
        thinks = candidate.processor.builder.invites_thinking(candidate.processor.prompts.grounding)
        max_new_tokens = max_new_tokens or (THINKING_TOKENS if thinks else _MAX_NEW_TOKENS)
        asking = {"frames": frames or candidate.processor.num_frames, "max_new_tokens": max_new_tokens}
        asking |= {"batch_size": batch_size}
        record: dict[str, Any] = {"search": None} | _describe_questions(benchmark) | asking | describe(candidate)
        record[_OFFICIAL] = None if official is None else official.record
        record["speech"] = speech
        if speech:  # Older runs recorded nothing of it.
            record["model_hash"] = digest(record["model_hash"], "speech")
        asker: Answerer = Asker(candidate=candidate, official=official, speech=speech, **asking)
        if search:
            asker = SearchAsker(searcher := Searcher.load(candidate, encoder, check))
            record["search"] = {"encoder": digest(searcher.matcher.identity), "check": check}
            record["model_hash"] = digest(record["model_hash"], record["search"])  # Older runs recorded no search.
        stale, origin = (
            (folder.metrics, folder.analysis, folder.predictions, folder.plots),
            _origin(benchmark, model, videos),
        )
        unreadable = sorted(
            held.enter_context(answered(ranks, asker, found, folder, record, stale=stale, origin=origin)).values()
        )

        def finish() -> Report:
            report_lost(unreadable, len(groups), "cannot be read", skip=skip_missing)
            cases = _collect(groups, found, folder, lost=len(unreadable))
            report = _score(scored, cases, folder, judge)
            write_json(folder.analysis, analyse(scored, cases, report, failures, folder.plots if plots else None))
            _say(f"the predictions, metrics and analyses are in {folder.path}")
            return report

        return ranks.from_first(finish)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _part_of(benchmark: Benchmark, groups: Sequence[Group]) -> Benchmark:
    """The questions of `groups`. A part is named as one, lest its figures be taken for the split's."""
    ids = {sample.id for group in groups for sample in group.samples}
    if len(ids) == len(benchmark.samples):
        return benchmark
    samples = [sample for sample in benchmark.samples if sample.id in ids]
    return replace(benchmark, split=f"{benchmark.split}, first {len(groups):,} videos", samples=samples)


def _check_first(benchmark: Benchmark, videos: StrPath | None, judge: Judge | None) -> None:
    """What would otherwise show only after hours."""
    if videos is None and benchmark.name != OWN_FORMAT:
        raise ValueError(f"{benchmark.name} needs its videos; give their folder with --videos")
    check_judge(benchmark, judge)
    if judge is not None:
        require("openai", extra="judge", purpose="The judge")
    if any(RIGHT_LETTER in sample.meta for sample in benchmark.samples):
        advice = f"put {benchmark.file.stem}.json beside it"
        warnings.warn(f"{benchmark.file}: has no options, so questions are only grounded; {advice}", stacklevel=1)


def _check_search(benchmark: Benchmark, search: bool, has_its_options: bool, frames: int | None) -> None:
    if has_its_options and not search:
        raise ValueError("--encoder and --no-check are options of --search")
    if search and frames is not None:
        raise ValueError("--search takes its frames from its index, so --frames would change nothing")
    if search and (other := next((sample for sample in benchmark.samples if sample.query is None), None)):
        raise ValueError(f"{other.where}: has no query to search for; --search is for grounding benchmarks")


def _official_prompts(
    benchmark: Benchmark, folder: OutputFolder, subtitles: StrPath | None
) -> CGBenchPrompts | Wording | None:
    if benchmark.name == "videomme":
        return VideoMMEWording(benchmark, subtitles)
    if benchmark.name == "mvbench":
        return MVBenchWording()
    if benchmark.name != "cgbench":
        return None
    if folder.has_results() and not folder.record()[folder.identity_key].get(_OFFICIAL):
        warnings.warn(f"{folder.path}: began in the model's own wording, and goes on in it", stacklevel=1)
        return None
    return CGBenchPrompts.beside(benchmark)


def _can_plot() -> bool:
    try:
        require("matplotlib", extra="plots", purpose="drawing the analyses")
    except ModuleNotFoundError as error:
        warnings.warn(f"nothing will be drawn: {error}", stacklevel=1)
        return False
    return True


def _describe_questions(benchmark: Benchmark) -> dict[str, Any]:
    """The files may move, and be saved in another way, between a kill and the resume."""
    ratings = {"meta": {SALIENCY}} if benchmark.rules.ranking else None  # No answer depends on them.
    rows = [one.with_paths(lambda path: Path(path).name).model_dump_json(exclude=ratings) for one in benchmark.samples]
    return {"benchmark": benchmark.name, "split": benchmark.split, "questions_hash": digest(rows)}


def _origin(benchmark: Benchmark, model: "StrPath | VideoModel | None", videos: StrPath | None) -> dict[str, Any]:
    from divid.model.loading import DEFAULT_MODEL

    def place(name: StrPath) -> str:
        return str(Path(name).absolute() if Path(name).exists() else name)

    model = DEFAULT_MODEL if model is None else model
    return {
        "model": place(model) if isinstance(model, str | os.PathLike) else model.model.name_or_path,
        "annotations": place(benchmark.file),
        "videos": None if videos is None else place(videos),
        "libraries": {"divid": __version__} | {name: version(name) for name in ("torch", "transformers", "av")},
    }


def _collect(groups: Sequence[Group], found: Sequence[Group], folder: OutputFolder, lost: int) -> dict[str, Case]:
    """Every finished question, by its id. A video that has gone missing since it was finished still counts."""
    located = {group.name: group for group in found}
    cases, absent = {}, 0
    for group in groups:
        if (video := folder.read(group)) is None:
            absent += group.name in located
            continue
        for sample, result in zip(located.get(group.name, group).samples, video.results, strict=True):
            cases[sample.id] = Case(sample, result, video, has_file=group.name in located)
    if absent > lost:
        raise FileNotFoundError(f"{folder.path}: lacks the results of {absent - lost:,} videos; do all ranks share it?")
    if not cases:
        raise ValueError(f"{folder.path}: no video could be read, so there is nothing to score")
    return cases


def _score(benchmark: Benchmark, cases: Mapping[str, Case], folder: OutputFolder, judge: Judge | None) -> Report:
    done = [cases[sample.id] for sample in benchmark.samples if sample.id in cases]
    predictions = [case.result.prediction(case.sample) for case in done]
    if benchmark.rules.ranking is not None:
        predictions = [
            with_scores(case.sample, prediction, case.video.times, case.result.scores)
            for case, prediction in zip(done, predictions, strict=True)
        ]
    if benchmark.rules.letters_in is not None:  # The scorer reads the text in its own way.
        predictions = [replace(prediction, answer=None) for prediction in predictions]
    write_predictions(folder.predictions, predictions)
    if cut := sum(case.result.truncated for case in done):
        warnings.warn(f"{cut:,} of {len(done):,} answers were cut short by --max-new-tokens", stacklevel=1)
    if odd := [case for case in done if case.has_other_length]:
        warnings.warn(
            f"{odd[0].sample.where}: this video lasts {odd[0].video.duration:.1f} s, not {odd[0].sample.duration} s "
            f"({len(odd):,} questions are on such videos); are these the clips that were annotated?",
            stacklevel=1,
        )
    report = score(benchmark, read_predictions(folder.predictions), judge=judge)  # Just as `divid score` would.
    write_json(folder.metrics, report.to_dict())
    return report
