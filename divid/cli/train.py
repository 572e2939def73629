"""`divid train` and `divid init`."""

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


def init(
    out: Annotated[Path, typer.Argument(help="A new folder for the model.")],
    vlm: Annotated[str | None, typer.Option(help="A SmolVLM2 or LLaVA-OneVision folder or hub id.")] = None,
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
