"""`divid eval`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from divid import evaluation
from divid.cli import score as scoring
from divid.cli.ask import Device, Encoder, Frames, Model, Settings, parse_settings
from divid.cli.search import Check
from divid.storage.files import to_json


def evaluate(
    benchmark: scoring.BenchmarkName,
    out: Annotated[Path, typer.Option(help="A new folder, or that of a run to resume.")],
    model: Model = None,
    annotations: scoring.Annotations = None,
    videos: Annotated[Path | None, typer.Option(help="The folder of the videos.")] = None,
    split: scoring.Split = None,
    frames: Frames = None,
    settings: Settings = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="Questions on one video to answer at a time.")] = 16,
    device: Device = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16; by default the device's.")] = None,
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
    judge_url: scoring.JudgeUrl = None,
    judge_model: scoring.JudgeModel = None,
    judge_prompt: scoring.JudgePrompt = None,
    judge_workers: scoring.JudgeWorkers = 8,
    judge_tokens: scoring.JudgeTokens = 256,
    as_json: scoring.AsJson = False,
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
        judge=scoring.make_judge(judge_url, judge_model, judge_prompt, judge_workers, judge_tokens),
        failures=failures,
        plots=plots,
        own_prompts=own_prompts,
        subtitles=subtitles,
        search=search,
        encoder=encoder,
        check=check,
    )
    if os.environ.get("RANK", "0") == "0":
        print(to_json(report.to_dict()) if as_json else report.to_text(beside=questions.paper))
