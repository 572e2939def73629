"""`divid score`."""

from pathlib import Path
from typing import Annotated

import typer

from divid import data, evaluation
from divid.data.text_files import read_text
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
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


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
