"""`divid init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    out: Annotated[Path, typer.Argument(help="A new folder for the model.")],
    vlm: Annotated[str | None, typer.Option(help="A SmolVLM2 or LLaVA-OneVision folder or hub id.")] = None,
    llm: Annotated[str | None, typer.Option(help="A Qwen2, Qwen2.5, Qwen3, Llama or Qwen2-VL one.")] = None,
    vision: Annotated[str | None, typer.Option(help="A SigLIP, CLIP or BLIP-2 (EVA-CLIP ViT-g/14) one.")] = None,
    seed: Annotated[int, typer.Option(help="For the weights that start at random.")] = 0,
) -> None:
    """Make a Divid model from a whole VLM, or from a language model and a vision tower."""
    from divid.storage.files import check_new_folder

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
