"""`divid compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divid.cli.ask import Device, Frames, Model, parse_settings
from divid.storage.files import to_json


def compare(
    inputs: Annotated[list[Path], Argument(help="Videos to draw signs into, or .jsonl files of your own questions.")],
    out: Annotated[Path, Option(help="A new folder, or that of a run to resume or to add to.")],
    model: Model = None,
    method: Annotated[
        list[str] | None, Option(help="full, slow_fast, divid, aks, tome or aim. Repeat it; by default all.")
    ] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="NAME=A,B", help="Values to try, such as num_keyframes=2,4,8. Repeat it.")
    ] = None,
    frames: Frames = None,
    signs: Annotated[int, Option(min=1, help="How many signs to read in each video.")] = 6,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 16,
    encoder: Annotated[str | None, Option(help="The SigLIP model that scores the frames for AKS.")] = None,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16; by default the device's.")] = None,
    plots: Annotated[bool, Option(help="Draw accuracy against the wait.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each method.")] = False,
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
