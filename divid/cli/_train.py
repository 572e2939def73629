"""`divid train`."""

import json
import os
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    """Add the command."""

    @app.command()
    def train(
        recipe: Annotated[
            str,
            typer.Argument(
                metavar="RECIPE.yaml",
                help="A file, or one that comes with Divid: lora, stage1_1.5b, stage2_1.5b, stage1_7b, stage2_7b, "
                "charades_sta.",
            ),
        ],
        overrides: Annotated[
            list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as train.epochs=3.")
        ] = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the data, weights and steps, and stop.")] = False,
        as_json: Annotated[bool, typer.Option("--json", help="Print the last figures as one JSON object.")] = False,
    ) -> None:
        """Train a model, or resume its run. Works unchanged under torchrun and deepspeed."""
        with redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout.
            from ..training._dry_run import describe
            from ..training._job import prepare

            job = prepare(recipe, overrides or ())
            if dry_run:
                text = describe(job)
            else:
                figures = job.run()
                shown = [f"{name:<20}{value:.6g}" for name, value in figures.items() if "/" not in name]
                text = "\n".join([*shown, f"{'model':<20}{job.recipe.output}"])
                text = json.dumps({"model": job.recipe.output, **figures}) if as_json else text
        if os.environ.get("RANK", "0") == "0":
            print(text)
