"""PEFT saves an adapter with only the name of its base. This adds the settings that the base was loaded with."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from divid.model.config import DividConfig
from divid.model.saving.companions import add_card, add_processor, own_settings
from divid.storage.files import StrPath, write_json

ADAPTER_NOTE = "divid_adapter.json"
ADAPTER_NOTE_VERSION = 1


def follow_adapters(model: Any, adapters: Mapping[str, Any]) -> None:
    """Have these adapters' configs write our files too. PEFT tells nothing else of the model where it saves."""
    base = model.config.name_or_path
    note = {
        "format_version": ADAPTER_NOTE_VERSION,
        "base": str(Path(base).resolve()) if base and Path(base).is_dir() else base,
        "base_as_typed": base,
        "base_weights": {name: float(first.sum()) for name, first in _first_numbers(model).items()},
    }
    for adapter in adapters.values():
        adapter.save_pretrained = partial(_save, adapter, model.config, note)


def differing_weights(model: Any, note: Mapping[str, Any]) -> list[str]:
    """Which weights under a model's adapter are, by more than rounding, not those that it was made on."""
    then = note["base_weights"]
    return [
        name
        for name, first in _first_numbers(model).items()
        if name in then and abs(float(first.sum()) - then[name]) > 0.01 * float(first.abs().sum()) + 1e-6
    ]


def _save(adapter: Any, config: DividConfig, note: dict[str, Any], save_directory: StrPath, **options: Any) -> None:
    type(adapter).save_pretrained(adapter, save_directory, **options)
    write_json(Path(save_directory) / ADAPTER_NOTE, note | {"settings": own_settings(config)})
    add_processor(config, save_directory)
    add_card(config, save_directory, adapter=True)


def _first_numbers(model: Any) -> dict[str, Tensor]:
    """A few numbers of each matrix that the adapters neither bring nor replace."""
    brought = {*model.peft_config, "original_module"}
    return {
        name: weight.detach()[0].flatten()[:16].float()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.is_floating_point() and not weight.is_meta and brought.isdisjoint(name.split("."))
    }
