"""`divid ask` and `divid ground`."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from divid.cli.options import AsJson, Device, Encoder, Frames, Model, Settings, VideoPath, parse_settings, starting

if TYPE_CHECKING:
    from divid.inference.answer import Answer
    from divid.inference.video import Video

Start = Annotated[str | None, typer.Option(help="Look only from here on, in seconds or as 1:05.")]
End = Annotated[str | None, typer.Option(help="Look only up to here. Times stay those of the whole video.")]
Cache = Annotated[bool, typer.Option(help="Keep the encoded video on disk for the next question.")]
Focus = Annotated[bool, typer.Option(help="In a long video, show each question the passages that it finds.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the evidence into this .png or .svg file.")]


@contextmanager
def _opened(
    path: Path,
    texts: list[str],
    plot: Path | None,
    model: str | None,
    device: str | None,
    settings: list[str] | None,
    frames: int | None,
    window: tuple[str | None, str | None],
    **options: Any,
) -> "Iterator[Video]":
    """Refuse what can be refused at once, before PyTorch and the model take their seconds to load."""
    from divid.data.values import to_seconds
    from divid.plots.figure import check_figure_path
    from divid.storage.versions import located
    from divid.video.read import read_frames

    if not all(text.strip() for text in texts):
        raise ValueError("a question or a query is empty")
    given = parse_settings(settings)
    if plot is not None:
        check_figure_path(plot, path)
    with located("--start and --end"):
        start, end = (None if time is None else to_seconds(time) for time in window)
    read_frames(path, 1, size=(16, 16), start=start, end=end)
    with starting():
        from divid.inference.settings import load_with

        loaded = load_with(model, given, device=device)
    with loaded.caching_last():
        yield loaded.open(path, frames=frames, start=start, end=end, **options)


def _finish(video: "Video", answers: "list[Answer]", plot: Path | None) -> None:
    if any(answer.truncated for answer in answers):
        warnings.warn("an answer was cut short at its limit of new tokens", stacklevel=1)
    if plot is not None:
        from divid.plots.evidence import plot_evidence

        plot_evidence(video, answers, plot)


def ask(
    path: VideoPath,
    questions: Annotated[list[str], typer.Argument(metavar="QUESTION...")],
    model: Model = None,
    frames: Frames = None,
    start: Start = None,
    end: End = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer; 256, or 1,024 if it thinks first.")
    ] = None,
    device: Device = None,
    cache: Cache = True,
    as_json: AsJson = False,
    plot: Plot = None,
    focus: Focus = True,
    encoder: Encoder = None,
    settings: Settings = None,
) -> None:
    """Answer questions about a video."""
    opening = {"cache": cache, "focus": focus, "encoder": encoder}
    with _opened(path, questions, plot, model, device, settings, frames, (start, end), **opening) as video:
        if len(questions) == 1 and not as_json:
            options = {"max_new_tokens": max_new_tokens}
            answers = [video.ask(questions[0], stream=lambda text: print(text, end="", flush=True), **options)]
            print(flush=True)
        else:
            answers = video.ask_many(questions, max_new_tokens=max_new_tokens)
            for answer in answers:
                shown = json.dumps(answer.to_dict()) if as_json else f"Q: {answer.question}\nA: {answer.text}"
                print(shown, flush=True)
    _finish(video, answers, plot)


def ground(
    path: VideoPath,
    queries: Annotated[list[str], typer.Argument(metavar="QUERY...")],
    model: Model = None,
    frames: Frames = None,
    start: Start = None,
    end: End = None,
    device: Device = None,
    cache: Cache = True,
    as_json: AsJson = False,
    plot: Plot = None,
    focus: Focus = True,
    encoder: Encoder = None,
    settings: Settings = None,
) -> None:
    """Find when things happen in a video."""
    opening = {"cache": cache, "focus": focus, "encoder": encoder}
    with _opened(path, queries, plot, model, device, settings, frames, (start, end), **opening) as video:
        answers = video.ground_many(queries)
        for answer in answers:
            found = ", ".join(f"{a:.1f} to {b:.1f} s" for a, b in answer.spans)
            shown = json.dumps(answer.to_dict()) if as_json else f"{answer.question}: {found} (from {answer.source})"
            print(shown, flush=True)
    _finish(video, answers, plot)
