"""`divid search` and `divid calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from divid.cli.options import (
    AsJson,
    Calibration,
    Check,
    Device,
    Encoder,
    Model,
    Settings,
    Speech,
    SpeechModel,
    parse_settings,
)
from divid.tables import markdown

_SOME_WERE_NOT_SEARCHED = 1


def search(
    paths: Annotated[list[Path], typer.Argument(metavar="VIDEO_OR_FOLDER...")],
    query: Annotated[list[str], typer.Option(help="What to look for. Repeat it for more.")],
    top: Annotated[int | None, typer.Option(min=1, help="The most hits for each query.")] = None,
    min_score: Annotated[float, typer.Option(help="The least score of a hit, from 0 to 1.")] = 0.5,
    as_json: AsJson = False,
    out: Annotated[list[Path] | None, typer.Option(help="Also write a .csv, .srt, .vtt or .html. Repeat it.")] = None,
    clips: Annotated[Path | None, typer.Option(help="Also cut each hit to a file in this folder.")] = None,
    every: Annotated[float, typer.Option(help="Seconds between the index's frames.")] = 2.0,
    encoder: Encoder = None,
    model: Model = None,
    check: Check = True,
    device: Device = None,
    cache: Annotated[bool, typer.Option(help="Keep the index on disk for the next search.")] = True,
    calibration: Calibration = None,
    speech: Speech = True,
    subtitles: Annotated[Path | None, typer.Option(help="What is said in the one video that is searched.")] = None,
    speech_model: SpeechModel = None,
    settings: Settings = None,
) -> None:
    """Find every occurrence of a thing in hours of video, or none."""
    from divid.searching.exports import write
    from divid.searching.run import run
    from divid.searching.text_formats import table

    options: dict[str, Any] = {"encoder": encoder, "model": model, "check": check, "device": device, "cache": cache}
    options |= {"calibration": calibration, "speech": speech, "subtitles": subtitles, "speech_model": speech_model}
    if given := parse_settings(settings):
        if not check:
            raise ValueError("--set is for the model that checks, and --no-check loads none; leave one out")
        from divid.inference.settings import load_with

        options["model"] = load_with(model, given, device=device)
    findings = run(paths, query, top=top, min_score=min_score, outs=out or (), clips=clips, every=every, **options)
    for line in [json.dumps(asdict(hit)) for hit in findings.hits] if as_json else [table(findings)]:
        print(line, flush=True)
    write(findings, out or (), clips)
    if findings.failures or findings.gaps:
        raise typer.Exit(_SOME_WERE_NOT_SEARCHED)


def calibrate(
    labels: Annotated[list[Path], typer.Argument(help="Files of samples: queries with spans, and some with none.")],
    out: Annotated[Path, typer.Option(help="The .json file to write, for --calibration.")],
    model: Model = None,
    encoder: Encoder = None,
    device: Device = None,
    as_json: AsJson = False,
    settings: Settings = None,
) -> None:
    """Fit the score of search and ground to a model and to your own clips."""
    from divid.evaluation import calibrate

    rows = calibrate.calibrate(labels, out, model, encoder, device, parse_settings(settings))
    print("\n".join(map(json.dumps, rows)) if as_json else f"On clips that were held out:\n\n{markdown(rows)}")
