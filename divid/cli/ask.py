"""`divid ask`, `divid ground` and `divid batch`."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from divid.cli.options import (
    AsJson,
    Calibration,
    Device,
    Encoder,
    Frames,
    Model,
    Settings,
    Speech,
    SpeechModel,
    VideoPath,
    parse_settings,
    read_schema,
    starting,
)
from divid.progress import is_first_rank

if TYPE_CHECKING:
    from divid.inference.answer import Answer
    from divid.inference.video import Video

_SOME_WERE_NOT_ANSWERED = 1

Start = Annotated[str | None, typer.Option(help="Look only from here on, in seconds or as 1:05.")]
End = Annotated[str | None, typer.Option(help="Look only up to here. Times stay those of the whole video.")]
Cache = Annotated[bool, typer.Option(help="Keep the encoded video on disk for the next question.")]
Focus = Annotated[bool, typer.Option(help="In a long video, show each question the passages that it finds.")]
Subtitles = Annotated[Path | None, typer.Option(help="Take what is said from this .srt, .vtt or .ass file.")]
JsonSchema = Annotated[Path | None, typer.Option(help="Answer in JSON that obeys the JSON Schema in this file.")]
MaxNewTokens = Annotated[int | None, typer.Option(min=1, help="The longest answer; 256, or 1,024 if it thinks first.")]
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
    from divid.speech.subtitles import read_subtitles
    from divid.storage.versions import located
    from divid.video.read import read_frames

    if not all(text.strip() for text in texts):
        raise ValueError("a question or a query is empty")
    given = parse_settings(settings)
    if plot is not None:
        check_figure_path(plot, path)
    with located("--start and --end"):
        start, end = (None if time is None else to_seconds(time) for time in window)
    if options["subtitles"] is not None:
        read_subtitles(options["subtitles"])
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
    max_new_tokens: MaxNewTokens = None,
    device: Device = None,
    cache: Cache = True,
    as_json: AsJson = False,
    plot: Plot = None,
    focus: Focus = True,
    encoder: Encoder = None,
    speech: Speech = True,
    subtitles: Subtitles = None,
    speech_model: SpeechModel = None,
    schema: JsonSchema = None,
    settings: Settings = None,
) -> None:
    """Answer questions about a video."""
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "schema": read_schema(schema)}
    opening: dict[str, Any] = {"cache": cache, "focus": focus, "encoder": encoder}
    opening |= {"speech": speech, "subtitles": subtitles, "speech_model": speech_model}
    with _opened(path, questions, plot, model, device, settings, frames, (start, end), **opening) as video:
        if len(questions) == 1 and not as_json:
            answers = [video.ask(questions[0], stream=lambda text: print(text, end="", flush=True), **options)]
            print(flush=True)
        else:
            answers = video.ask_many(questions, **options)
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
    speech: Speech = True,
    subtitles: Subtitles = None,
    speech_model: SpeechModel = None,
    calibration: Calibration = None,
    best_guess: Annotated[
        bool, typer.Option("--best-guess", help="The queries do occur, so always give a span.")
    ] = False,
    settings: Settings = None,
) -> None:
    """Find each time that things happen, or are said, in a video."""
    opening: dict[str, Any] = {"cache": cache, "focus": focus, "encoder": encoder, "calibration": calibration}
    opening |= {"speech": speech, "subtitles": subtitles, "speech_model": speech_model}
    with _opened(path, queries, plot, model, device, settings, frames, (start, end), **opening) as video:
        answers = video.ground_many(queries, best_guess=best_guess)
        for answer in answers:
            print(json.dumps(answer.to_dict()) if as_json else f"{answer.question}: {_found(answer)}", flush=True)
    _finish(video, answers, plot)


def batch(
    questions: Annotated[Path, typer.Argument(help="A file of samples, which need no answers.")],
    out: Annotated[Path, typer.Option(help="The .jsonl file of predictions to write.")],
    model: Model = None,
    videos: Annotated[Path | None, typer.Option(help="Where relative paths start, if not beside the file.")] = None,
    frames: Frames = None,
    max_new_tokens: MaxNewTokens = None,
    schema: JsonSchema = None,
    device: Device = None,
    cache: Annotated[bool, typer.Option(help="Keep the encoded videos on disk.")] = False,
    focus: Focus = True,
    encoder: Encoder = None,
    calibration: Calibration = None,
    speech: Speech = True,
    speech_model: SpeechModel = None,
    settings: Settings = None,
) -> None:
    """Answer a file of questions about many videos. Repeat the command to resume."""
    from divid.evaluation import batch

    opening = {"frames": frames, "cache": cache, "focus": focus, "encoder": encoder, "speech": speech}
    opening |= {"speech_model": speech_model, "calibration": calibration and str(calibration)}  # type: ignore[dict-item]
    generation = {"max_new_tokens": max_new_tokens, "schema": read_schema(schema)}
    given = {"settings": parse_settings(settings), "opening": opening, "generation": generation}
    problems = batch.batch(questions, out, model, videos=videos, device=device, **given)  # type: ignore[arg-type]
    if problems and is_first_rank():
        print(*(f"not answered: {problem}" for problem in problems), sep="\n", file=sys.stderr)
        print(f"The other rows are in {out}. Mend these {len(problems):,}, and repeat the command.", file=sys.stderr)
        raise typer.Exit(_SOME_WERE_NOT_ANSWERED)


def _found(answer: "Answer") -> str:
    from divid.searching.text_formats import printable

    heard = [f'{a:.1f} to {b:.1f} s (heard: "{printable(words)}")' for a, b, words in answer.heard]
    seen = ", ".join(f"{a:.1f} to {b:.1f} s" for a, b in answer.spans[len(heard) :])
    return ", ".join(heard + [f"{seen} (from {answer.source})"] * bool(seen)) or "not found"
