"""The model that a recipe asks for, with the parts that it asks to train."""

import importlib
import importlib.util
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel, set_seed

from divid.extras import require
from divid.model.config import DividConfig
from divid.model.conversion import Converted, from_backbones, reconfigured
from divid.model.loading import load_pretrained
from divid.model.migration import CONVERSION
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.storage.versions import located
from divid.training.recipe import DividRecipe, TuneSection

# The modules of each part. Every other weight is the LLM's.
_PARTS = {
    "tower": re.compile(r"tower"),
    "connector": re.compile(r"connector"),
    "projectors": re.compile(r"model\.layers\.\d+\.keyframe_projector"),
    "routers": re.compile(r"model\.(layers\.\d+\.(router|selection|temporal|spatial)|correction)"),
}
_LORA_TARGETS = r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"


def part_of(weight: str) -> str:
    """The key of `tune` that a weight belongs to."""
    return next(
        (part for part, modules in _PARTS.items() if modules.match(weight.split("base_model.model.")[-1])), "llm"
    )


def load_model(recipe: DividRecipe, conversion: int = CONVERSION, **changes: Any) -> Converted:
    """The model and its processor, as training starts. Whatever is random in it follows the recipe's seed."""
    for index, name in enumerate(recipe.imports):
        import_code(name, recipe.where(f"imports.{index}"))
    set_seed(recipe.train.seed)
    section, settings = recipe.model, recipe.model.settings | changes
    backbones = {name: settings.pop(name, {}) for name in ("text_config", "vision_config")}
    early = {} if any(backbones.values()) else settings  # Settings must fit the new shape, not the source's.
    try:
        with warnings.catch_warnings():
            if section.random_weights:  # It does not matter which weights fit.
                warnings.filterwarnings("ignore", ".*these weights")
            if section.llm is None or section.vision is None:
                model, processor = load_pretrained(
                    section.name, dtype=recipe.train.dtype, conversion=conversion, **early
                )
            else:
                model, processor = from_backbones(section.llm, section.vision, dtype=recipe.train.dtype, **early)
        if section.random_weights:
            set_seed(recipe.train.seed)
            model = _afresh(model, backbones, settings)
    except ValueError as error:
        key = next((key for key in settings if key in str(error)), "name")
        raise ValueError(f"{recipe.where(f'model.{key}')}: {error}") from None
    with located(recipe.where("model.prompts")):
        processor.prompts = replace(processor.prompts, **section.prompts.model_dump(exclude_none=True))
    if section.prompts.neutral is not None:
        model = reconfigured(model, **processor.prompt_settings())
    model.own_processor = processor.match(model.config)
    return model, processor


def choose_weights(model: DividForConditionalGeneration, recipe: DividRecipe) -> PreTrainedModel:
    """Freeze what does not learn, and add the LoRA. Returns the model, or PEFT's wrapper around it."""
    tune, tuned = recipe.tune, model
    for name, weight in model.named_parameters():
        weight.requires_grad_(getattr(tune, part_of(name)))
    if tune.lora:
        tuned = _with_lora(model, tune)
    if recipe.train.gradient_checkpointing:
        renamed = hasattr(model, "activation_checkpointing_enable")  # Newer transformers warn of the old name.
        (model.activation_checkpointing_enable if renamed else model.gradient_checkpointing_enable)()
        model.disable_input_require_grads()  # Only reentrant checkpointing needs that hook. It rules out CUDA graphs.
    if not (learning := [weight for weight in tuned.parameters() if weight.requires_grad]):
        raise ValueError(f"{recipe.where('tune')}: no weight of this model would learn; turn on a part that it has")
    if recipe.train.deepspeed is None:  # Small updates vanish in bfloat16. DeepSpeed keeps float32 copies itself.
        for weight in learning:
            weight.data = weight.data.float()
    return tuned


def save_model(tuned: PreTrainedModel, processor: DividProcessor, dtype: torch.dtype, folder: Path) -> None:
    """Write a plain model that loads with no PEFT."""
    model = tuned if isinstance(tuned, DividForConditionalGeneration) else tuned.merge_and_unload()
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)


def _with_lora(model: DividForConditionalGeneration, tune: TuneSection) -> PreTrainedModel:
    peft = require("peft", extra="train", purpose="tune.lora")
    whole = [
        name
        for name, module in model.named_modules()
        if any(modules.fullmatch(name) for modules in _PARTS.values())
        and any(weight.requires_grad for weight in module.parameters())
    ]
    config = peft.LoraConfig(
        r=tune.lora,
        lora_alpha=tune.lora_alpha or 2 * tune.lora,
        lora_dropout=tune.lora_dropout,
        target_modules=_LORA_TARGETS,
        modules_to_save=whole,
    )
    model.name_or_path = None  # Given a name, PEFT asks the hub about it at every checkpoint.
    return peft.get_peft_model(model, config)


def _afresh(
    model: DividForConditionalGeneration, backbones: dict[str, dict[str, Any]], own: dict[str, Any]
) -> DividForConditionalGeneration:
    settings = model.config.to_dict() | own
    for name, changes in backbones.items():
        if unknown := sorted(set(changes) - set(settings[name])):
            raise ValueError(f"{name} has no {unknown[0]!r}; it has {', '.join(sorted(settings[name]))}")
        if "num_hidden_layers" in changes:
            settings[name].pop("layer_types", None)
        settings[name] |= changes
    fresh = DividForConditionalGeneration._from_config(DividConfig(**settings), dtype=model.dtype)
    fresh.generation_config = model.generation_config
    return fresh


def import_code(name: str, where: str) -> ModuleType:
    """Run a user's Python file or module, which may register a selection rule or hold a reward."""
    if not name.endswith(".py"):
        if not (package := name.partition(".")[0]).isidentifier() or importlib.util.find_spec(package) is None:
            raise ValueError(f"{where}: no module {name!r} is installed; for a file, give its path with .py")
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"divid_imports_{Path(name).stem}", name)
    if not Path(name).is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"{where}: {name}: no such file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
