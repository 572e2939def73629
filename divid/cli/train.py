"""`divid train`, `divid distill` and `divid init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from divid.cli.options import AsJson, Overrides
from divid.progress import is_first_rank
from divid.storage.files import check_new_folder, to_json

_Recipe = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE.yaml",
        help="A file, or one of Divid's own: lora, stage1_1.5b, stage2_1.5b, stage1_7b, stage2_7b, charades_sta.",
    ),
]


def train(
    recipe: _Recipe,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the data, weights and steps, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume its run. Works unchanged under torchrun and deepspeed."""
    from divid.training.dry_run import describe
    from divid.training.job import Job
    from divid.training.run import trainer_for

    if dry_run and as_json:
        raise ValueError("a dry run has no figures for --json to print; leave one of the two out")
    job = Job(recipe, overrides or ())
    if dry_run:
        lines = [describe(job)]
    elif as_json:
        lines = [to_json({"model": job.recipe.output, **trainer_for(job).run()})]
    else:
        lines = [f"{name:<20}{value:.6g}" for name, value in trainer_for(job).run().items() if "/" not in name]
        lines.append(f"{'model':<20}{job.recipe.output}")
    if is_first_rank():
        print("\n".join(lines))


def distill(
    out: Annotated[Path, typer.Argument(help="The folder for the run and its model.")],
    overrides: Overrides = None,
    vlm: Annotated[str | None, typer.Option(help="The VLM to convert and teach; by default the recipe's.")] = None,
    videos: Annotated[Path | None, typer.Option(help="A folder of videos. They need no labels.")] = None,
    pictures: Annotated[Path | None, typer.Option(help="A folder of pictures to insert into the videos.")] = None,
    recipe: Annotated[str, typer.Option(help="A file, or the name of one in train/distill.")] = "default",
    as_json: AsJson = False,
) -> None:
    """Teach a converted VLM to answer as its source does, or resume that. Works under torchrun and deepspeed."""
    from divid.training.distill.report import as_text
    from divid.training.distill.run import distill

    given = {"output": out, "vlm": vlm, "data.videos": videos, "data.pictures": pictures}
    options = [
        f"{key}={json.dumps(str(value), ensure_ascii=False)}" for key, value in given.items() if value is not None
    ]
    report = distill(recipe, [*options, *(overrides or ())])
    if is_first_rank():
        print(to_json(report) if as_json else as_text(report))


def init(
    out: Annotated[Path, typer.Argument(help="A new folder for the model.")],
    vlm: Annotated[str | None, typer.Option(help="A SmolVLM2, LLaVA-OneVision or Qwen-VL folder or hub id.")] = None,
    llm: Annotated[str | None, typer.Option(help="A Qwen2, Qwen2.5, Qwen3, Llama or Qwen2-VL one.")] = None,
    vision: Annotated[str | None, typer.Option(help="A SigLIP, CLIP or BLIP-2 (EVA-CLIP ViT-g/14) one.")] = None,
    seed: Annotated[int, typer.Option(help="For the weights that start at random.")] = 0,
) -> None:
    """Make a Divid model from a whole VLM, or from a language model and a vision tower."""
    if (llm is None, vision is None) != (vlm is not None,) * 2:
        raise ValueError("give either --vlm, or both --llm and --vision")
    check_new_folder(out)
    import torch

    from divid.model.conversion import from_backbones, from_vlm
    from divid.model.loading import save_pretrained

    torch.manual_seed(seed)
    model, processor = from_backbones(llm, vision) if llm and vision else from_vlm(vlm or "")
    save_pretrained(model, processor, out)
    print(f"{out}: {model.num_parameters():,} parameters")
