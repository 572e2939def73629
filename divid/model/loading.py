"""Opening any model that Divid can run, and saving one."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from divid.hub.checkpoints import choose_device, load_weights, model_type, quiet_transformers, read_settings, summarise
from divid.model.adapters import load_adapter
from divid.model.config import DividConfig
from divid.model.conversion import LOADING_OPTIONS, OWN_WEIGHTS, Converted, fitted, from_vlm, split_settings, vlm_names
from divid.model.migration import CONVERSION, EARLIER_DEFAULT, from_vlm_as
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prepared import load_prepared
from divid.model.processing import DividProcessor
from divid.model.registry import VLMS
from divid.ops.int8 import misfit
from divid.progress import progress
from divid.storage.files import StrPath, atomic_folder
from divid.storage.versions import located

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Loaded:
    """A model with its processor."""

    def __init__(self, model: DividForConditionalGeneration, processor: DividProcessor) -> None:
        self.model, self.processor = model, processor


def load_for_inference(
    name: StrPath | None, device: torch.device | str | None, dtype: torch.dtype | str | None, **settings: Any
) -> Converted:
    """The model on its device, in eval mode. `divid.load` describes the arguments."""
    if (spread := "device_map" in settings) and device is not None:
        raise ValueError("give device or device_map, not both")
    place = choose_device(device)
    obstacle = _int8_obstacle(place, settings)
    if dtype is None:
        native_bf16 = place.type == "cuda" and torch.cuda.get_device_capability(place) >= (8, 0)
        dtype = "bfloat16" if native_bf16 else "float32" if obstacle else "int8"
    int8 = dtype in ("int8", torch.int8)
    if int8 and obstacle:
        raise ValueError(f"dtype is 'int8', but {obstacle}")
    if not int8 and isinstance(dtype, str) and dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; choose from int8, {', '.join(_DTYPES)}")
    with progress("Loading the model"):
        if int8:
            name = DEFAULT_MODEL if name is None else name
            model, processor = load_prepared(
                name, settings, lambda: load_pretrained(name, dtype=torch.float32, **settings)
            )
            return model.use_int8().eval(), processor
        model, processor = load_pretrained(name, dtype=_DTYPES[dtype] if isinstance(dtype, str) else dtype, **settings)
        return (model if spread else model.to(place)).eval(), processor


def _int8_obstacle(device: torch.device, settings: dict[str, Any]) -> str | None:
    if device.type != "cpu":
        return f"that is for a CPU, and the device is {device}"
    return next((f"it does not go with {name}" for name in LOADING_OPTIONS if name in settings), None) or misfit()


def load_pretrained(
    name: StrPath | None = None, *, dtype: torch.dtype | str = "auto", conversion: int = CONVERSION, **settings: Any
) -> Converted:
    """A Divid model and its processor, on the CPU. A VLM is converted as it loads, and an adapter is merged.

    `settings` override the config. `conversion` is for what was stored with an earlier one.
    """
    name = name if name is not None else DEFAULT_MODEL if conversion == CONVERSION else EARLIER_DEFAULT
    _refuse_a_folder_of_checkpoints(Path(name))
    kind = model_type(name)
    if kind == "peft":
        return load_adapter(name, partial(load_pretrained, dtype=dtype, conversion=conversion), settings)
    if (Path(name) / "adapter_config.json").exists():
        raise ValueError(f"{name}: it holds both a model and an adapter; move the adapter's files to their own folder")
    if kind in VLMS:
        if conversion < CONVERSION:
            return from_vlm_as(conversion, name, dtype, settings)
        return from_vlm(name, dtype=dtype, **settings)
    if kind != DividConfig.model_type:
        raise ValueError(
            f"{name}: a {kind!r} model is neither Divid nor a VLM that converts ({vlm_names()}); "
            "to build on a language model, run divid init"
        )
    settings, placing = split_settings(settings)
    if read_settings(name, "processor_config.json") is None:
        raise ValueError(f"{name}: it has no processor; save one there with processor.save_pretrained")
    saved = fitted(read_settings(name, "config.json") or {}, settings)
    with quiet_transformers():
        processor = DividProcessor.from_pretrained(name)
    with located(str(name)):
        processor.match(config := DividConfig(**(saved | processor.prompt_settings() | settings)))
    model, lacking, spare = load_weights(
        DividForConditionalGeneration,
        name,
        lambda key: settings and OWN_WEIGHTS.match(key),
        config=config,
        dtype=dtype,
        **placing,
    )
    if lacking:
        warnings.warn(f"{name}: with {settings}, these weights start afresh: {summarise(lacking)}", stacklevel=2)
    if spare:
        warnings.warn(f"{name}: these weights of the checkpoint are not used: {summarise(spare)}", stacklevel=2)
    model.own_processor = processor
    return model, processor


def _refuse_a_folder_of_checkpoints(folder: Path) -> None:
    """A run that has not saved its model. Which checkpoint is meant is the user's choice."""
    steps = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    if steps and not any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
        newest = max(steps, key=lambda path: int(path.name.removeprefix("checkpoint-")))
        raise ValueError(f"{folder}: not a model, but it holds checkpoints; the newest is {newest}")


def save_pretrained(model: DividForConditionalGeneration, processor: DividProcessor, folder: StrPath) -> None:
    """Write both into a new folder, whole or not at all."""
    with atomic_folder(folder) as staged, quiet_transformers():
        processor.save_pretrained(staged)
        model.save_pretrained(staged)
