"""`divid data`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from divid.cli.options import (
    AsJson,
    Command,
    Overrides,
)
from divid.storage.files import to_json

if TYPE_CHECKING:
    from divid.model.processing import DividProcessor

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Convert, check and describe training data.")

_File = Annotated[Path, typer.Argument(metavar="FILE", help="A file of samples.")]


@app.command(cls=Command)
def tempgcap(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or `paper` or `small` for ours.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Build timestamp-guided captions, or resume building them."""
    from divid.tempgcap.pipeline import read, run
    from divid.tempgcap.report import summary

    settings = read(recipe, overrides or ())
    report = run(settings)
    written = f"Wrote samples.jsonl, dropped.jsonl, report.html and audit.html to {settings.output}"
    print(to_json(report) if as_json else f"{summary(report)}\n{written}")


@app.command(cls=Command)
def convert(
    dataset: Annotated[
        str,
        typer.Argument(
            metavar="DATASET",
            help="csv, srt or vtt for your own labels; or charades_sta, activitynet_captions, didemo, hacs, deve_qa, "
            "webvid, llava_pretrain, llava_video, momentor, or any benchmark of `divid score`.",
        ),
    ],
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The file to convert, or its folder.")],
    out: Annotated[Path, typer.Option(help="The file of samples to write.")],
    split: Annotated[str | None, typer.Option(help="The split to take; by default the training one.")] = None,
    videos: Annotated[Path | None, typer.Option(help="Find the videos here, and clip spans to their length.")] = None,
    video: Annotated[Path | None, typer.Option(help="The one video that all your labels are on.")] = None,
    task: Annotated[str | None, typer.Option(help="Recast the samples as grounding, captioning or qa.")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out bad records and missing videos.")] = False,
) -> None:
    """Turn your own labels, or a published data set, into samples."""
    from divid.data.datasets import convert as conversion

    done = conversion.convert(dataset, path, out, split=split, videos=videos, video=video, task=task, skip_bad=skip_bad)
    print(f"{out}: {done.written:,} samples; {done.left_out:,} left out; {done.clipped_spans:,} spans clipped")


@app.command(cls=Command)
def check(
    file: _File,
    root: Annotated[Path | None, typer.Option(help="Where video paths start, if not at the file's folder.")] = None,
    model: Annotated[str | None, typer.Option(help="Also find the samples that are too long for this model.")] = None,
    max_length: Annotated[int, typer.Option(min=1, help="The most tokens in a sample, with --model.")] = 8192,
    frames: Annotated[int | None, typer.Option(min=1, help="Frames to decode a video: the model's, or 32.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=256, help="Videos to decode at a time.")] = None,
    as_json: AsJson = False,
) -> None:
    """List every bad row, video, span and id, each with its line."""
    from divid.data.checking import check_samples

    processor = None if model is None else _processor(model)
    count, problems = check_samples(
        file, root, processor=processor, max_length=max_length, frames=frames, workers=workers
    )
    for line, cause in problems:
        print(to_json({"file": str(file), "line": line, "cause": cause}) if as_json else f"{file}:{line}: {cause}")
    if model is None:
        print("note: lengths were not checked; that needs --model", file=sys.stderr)
    if problems:
        raise ValueError(f"{file}:{problems[0].line}: {problems[0].cause} (problem 1 of {len(problems):,})")
    print(to_json({"file": str(file), "samples": count}) if as_json else f"{file}: {count:,} samples, no problems")


@app.command(cls=Command)
def stats(file: _File, as_json: AsJson = False) -> None:
    """Count videos, samples, hours and words. No video is opened."""

    from divid.data.samples import stream_samples
    from divid.data.statistics import sample_stats

    figures = sample_stats(stream_samples(file))
    print(to_json(figures) if as_json else "\n".join(f"{name:<24}{_show(value)}" for name, value in figures.items()))


def _processor(model: str) -> "DividProcessor":
    # A VLM has a processor of ours only once it is converted; a Divid model's weights need not be read.
    from divid.hub.checkpoints import model_type
    from divid.model.config import DividConfig
    from divid.model.loading import load_pretrained
    from divid.model.processing import DividProcessor

    is_divid = model_type(model) == DividConfig.model_type
    return DividProcessor.from_pretrained(model) if is_divid else load_pretrained(model)[1]


def _show(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count:,} {name}" for name, count in value.items())
    return "-" if value is None else f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
