"""`divid score`, `divid eval` and `divid compare`."""

from pathlib import Path
from typing import Annotated

import typer

from divid import data, evaluation
from divid.cli.options import (
    AsJson,
    Check,
    Device,
    Dtype,
    Encoder,
    Frames,
    Model,
    Settings,
    parse_settings,
)
from divid.data.text_files import read_text
from divid.progress import is_first_rank
from divid.storage.files import to_json

BenchmarkName = Annotated[
    str,
    typer.Argument(
        metavar="BENCHMARK",
        help="videomme, mvbench, charades_sta, nextgqa, rextime, cgbench, nextqa, msvd_qa, msrvtt_qa, activitynet_qa, "
        "qvhighlights, activitynet_captions, or a file of samples.",
    ),
]
Annotations = Annotated[Path | None, typer.Option(help="The folder of the published files, or the split's own file.")]
Split = Annotated[str | None, typer.Option(help="The split, if not the benchmark's usual one.")]
JudgeUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint that grades free answers.")]
JudgeModel = Annotated[str | None, typer.Option(help="The model to ask at that endpoint.")]
JudgePrompt = Annotated[
    Path | None, typer.Option(help="A file with another prompt, with the blanks {question}, {reference} and {answer}.")
]
JudgeWorkers = Annotated[int, typer.Option(min=1, max=256, help="Requests to the judge at a time.")]
JudgeTokens = Annotated[int, typer.Option(min=1, help="The longest reply; raise it for a judge that thinks first.")]


def make_judge(
    url: str | None, model: str | None, prompt: Path | None, workers: int, tokens: int
) -> "evaluation.Judge | None":
    """The judge that the options describe, if they describe one."""
    if url is None and model is None and prompt is None:
        return None
    if url is None or model is None:
        raise ValueError("a judge needs both --judge-url and --judge-model")
    wording = evaluation.Judge.prompt if prompt is None else read_text(prompt)
    return evaluation.Judge(url, model, wording, workers, tokens)


def score(
    benchmark: BenchmarkName,
    predictions: Annotated[Path, typer.Option(help="JSON Lines with id, and spans, answer or raw text.")],
    annotations: Annotations = None,
    split: Split = None,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_prompt: JudgePrompt = None,
    judge_workers: JudgeWorkers = 8,
    judge_tokens: JudgeTokens = 256,
    as_json: AsJson = False,
) -> None:
    """Score any model's predictions by a benchmark's official rules."""
    judge = make_judge(judge_url, judge_model, judge_prompt, judge_workers, judge_tokens)
    questions = evaluation.load_benchmark(benchmark, annotations, split)
    if not (given := data.read_predictions(predictions)):
        raise ValueError(f"{predictions}: holds no predictions")
    report = evaluation.score(questions, given, judge=judge)
    print(to_json(report.to_dict()) if as_json else report.to_text())


def evaluate(
    benchmark: BenchmarkName,
    out: Annotated[Path, typer.Option(help="A new folder, or that of a run to resume.")],
    model: Model = None,
    annotations: Annotations = None,
    videos: Annotated[Path | None, typer.Option(help="The folder of the videos.")] = None,
    split: Split = None,
    frames: Frames = None,
    settings: Settings = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer; 128, or 1,024 if it thinks first.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Questions on one video to answer at a time.")] = 16,
    device: Device = None,
    dtype: Dtype = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first so many videos.")] = None,
    skip_missing: Annotated[
        bool, typer.Option("--skip-missing", help="Count questions on missing or unreadable videos as wrong.")
    ] = False,
    failures: Annotated[int, typer.Option(min=0, help="How many of the worst failures to list and draw.")] = 8,
    plots: Annotated[bool, typer.Option(help="Draw the analyses.")] = True,
    own_prompts: Annotated[
        bool, typer.Option("--own-prompts", help="Ask CG-Bench, Video-MME or MVBench in the model's wording.")
    ] = False,
    subtitles: Annotated[Path | None, typer.Option(help="Ask Video-MME with the subtitles in this folder.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Answer a grounding benchmark with divid search.")] = False,
    encoder: Encoder = None,
    check: Check = True,
    speech: Annotated[bool, typer.Option("--speech", help="Give the model what is said, as divid ask does.")] = False,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_prompt: JudgePrompt = None,
    judge_workers: JudgeWorkers = 8,
    judge_tokens: JudgeTokens = 256,
    as_json: AsJson = False,
) -> None:
    """Run a model on a benchmark, then score and analyse it."""
    questions = evaluation.load_benchmark(benchmark, annotations, split, root=videos)
    report = evaluation.evaluate(
        questions,
        out,
        model,
        videos=videos,
        frames=frames,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        settings=parse_settings(settings),
        limit=limit,
        skip_missing=skip_missing,
        judge=make_judge(judge_url, judge_model, judge_prompt, judge_workers, judge_tokens),
        failures=failures,
        plots=plots,
        own_prompts=own_prompts,
        subtitles=subtitles,
        search=search,
        encoder=encoder,
        check=check,
        speech=speech,
    )
    if is_first_rank():
        print(to_json(report.to_dict()) if as_json else report.to_text(beside=questions.paper))


def compare(
    inputs: Annotated[list[Path], typer.Argument(help="Videos to draw signs into, or .jsonl files of questions.")],
    out: Annotated[Path, typer.Option(help="A new folder, or that of a run to resume or to add to.")],
    model: Model = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="divid, fewer_frames, full, slow_fast, aks, tome or aim. Repeat it; by default all."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B", help="Values to try, such as num_keyframes=2,4. Repeat it."),
    ] = None,
    frames: Frames = None,
    signs: Annotated[int, typer.Option(min=1, help="How many signs to read in each video.")] = 6,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 16,
    encoder: Annotated[str | None, typer.Option(help="The SigLIP model that scores the frames for AKS.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    plots: Annotated[bool, typer.Option(help="Draw accuracy against latency.")] = True,
    as_json: AsJson = False,
) -> None:
    """Compare Divid with its rivals on one backbone's weights, with no training."""
    varied = parse_settings(vary, "--vary")
    from divid.evaluation.compare import run, summary

    rows = run.compare(
        inputs,
        out,
        model=model,
        methods=method or (),
        vary=varied,
        frames=frames,
        signs=signs,
        max_new_tokens=max_new_tokens,
        encoder=encoder,
        device=device,
        dtype=dtype,
        plots=plots,
    )
    print("\n".join(map(to_json, rows)) if as_json else summary.as_text(rows))
