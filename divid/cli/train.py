"""`divid train`."""

import os
from typing import Annotated

import typer

from divid.storage.files import to_json

_Recipe = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE.yaml",
        help="A file, or one of Divid's own: lora, stage1_1.5b, stage2_1.5b, stage1_7b, stage2_7b, charades_sta.",
    ),
]
_Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to it, such as train.epochs=3.")
]


def train(
    recipe: _Recipe,
    overrides: _Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the data, weights and steps, and stop.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the last figures as one JSON object.")] = False,
) -> None:
    """Train a model, or resume its run. Works unchanged under torchrun and deepspeed."""
    from divid.training.dry_run import describe
    from divid.training.job import Job
    from divid.training.run import trainer_for as DividTrainer

    if dry_run and as_json:
        raise ValueError("a dry run has no figures for --json to print; leave one of the two out")
    job = Job(recipe, overrides or ())
    if dry_run:
        lines = [describe(job)]
    elif as_json:
        lines = [to_json({"model": job.recipe.output, **DividTrainer(job).run()})]
    else:
        lines = [f"{name:<20}{value:.6g}" for name, value in DividTrainer(job).run().items() if "/" not in name]
        lines.append(f"{'model':<20}{job.recipe.output}")
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(lines))
