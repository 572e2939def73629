"""`divid lgmr`."""

from pathlib import Path
from typing import Annotated

import typer

from divid import lgmr
from divid.cli.options import AsJson, Command, Device, Overrides, VideoPath
from divid.progress import is_first_rank
from divid.storage.files import check_file_place, check_not_an_input, to_json

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Find each paragraph of a synopsis in a long video, with LGMR."
)

_Model = Annotated[str, typer.Option(help="The folder that `divid lgmr train` wrote, or a hub id.")]


@app.command(cls=Command)
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or videos, or synopground.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from divid.lgmr import training

    figures = training.train(recipe, overrides or ())
    if is_first_rank():
        _show({name: value for name, value in figures.items() if name.startswith(("step", "loss", "eval_"))}, as_json)


@app.command("eval", cls=Command)
def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The annotations.")],
    model: _Model,
    format: Annotated[str, typer.Option(help="samples, synopground or activitynet_captions.")] = "samples",
    videos: Annotated[Path | None, typer.Option(help="The folder of the videos.")] = None,
    video_features: Annotated[list[Path] | None, typer.Option(help="A folder of features; once a stream.")] = None,
    text_features: Annotated[Path | None, typer.Option(help="The folder of the paragraphs' features.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Give the model one paragraph at a time.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the predictions to this file.")] = None,
    plots: Annotated[
        Path | None, typer.Option(help="Draw each synopsis against its true spans, in this folder.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: R@0.1 to R@0.7 and mIoU, in percent."""
    from divid.lgmr.synopses import read_synopses

    synopses = read_synopses(file, format, videos)
    if out is not None:
        features = [path for folder in (*(video_features or ()), text_features) if folder for path in folder.glob("*")]
        check_not_an_input(out, [file, *features, *Path(model).glob("*")])
        check_file_place(out)
    grounder = lgmr.load(model, device=device)
    from divid.lgmr import evaluation

    _show(
        evaluation.evaluate(grounder, synopses, video_features or (), text_features, alone=alone, out=out, plots=plots),
        as_json,
    )


@app.command(cls=Command)
def ground(
    video: VideoPath,
    synopsis: Annotated[Path, typer.Argument(metavar="SYNOPSIS", help="Paragraphs in order, between blank lines.")],
    model: _Model,
    plot: Annotated[Path | None, typer.Option(help="Draw spans and attention into this .png or .svg file.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Print one span for each paragraph."""
    from divid.lgmr.synopses import read_paragraphs
    from divid.plots.figure import check_figure_path
    from divid.plots.lgmr import plot_synopsis
    from divid.video.read import probe

    paragraphs = read_paragraphs(synopsis)
    probe(video)  # Refuse what can be refused before PyTorch takes its seconds to load.
    if plot is not None:
        check_figure_path(plot, video, synopsis)
    grounding = lgmr.load(model, device=device).ground(video, paragraphs)
    for number, (text, (start, end)) in enumerate(zip(paragraphs, grounding.spans, strict=True), 1):
        row = {"id": str(number), "query": text, "spans": [[start, end]]}
        print(to_json(row) if as_json else f"{start:.1f} to {end:.1f} s: {text}")
    if plot is not None:
        plot_synopsis(grounding, plot)


def _show(figures: dict[str, float], as_json: bool) -> None:
    lines = (f"{name:<12}{value:>9,{'d' if isinstance(value, int) else '.2f'}}" for name, value in figures.items())
    print(to_json(figures) if as_json else "\n".join(lines))
