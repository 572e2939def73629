"""Opening a folder that PEFT saved: its base as it was loaded then, with the adapter merged in."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import cached_file

from divid.extras import require
from divid.hub.checkpoints import model_type, read_settings, summarise
from divid.model.conversion import Converted, fitted, reconfigured, split_settings
from divid.model.saving import ADAPTER_NOTE, ADAPTER_NOTE_VERSION, differing_weights, saved_processor
from divid.storage.files import StrPath
from divid.storage.versions import check_version, located

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def load_adapter(name: StrPath, load_base: Callable[..., Converted], settings: dict[str, Any]) -> Converted:
    """A plain model and its processor. `load_base` takes a name and settings."""
    peft = require("peft", extra="train", purpose=f"{name}: an adapter")
    settings, placing = split_settings(settings)
    note = read_settings(name, ADAPTER_NOTE) or {}
    with located(f"{name}: {ADAPTER_NOTE}"):
        check_version(note.get("format_version", 1), ADAPTER_NOTE_VERSION, "adapter")
    base, weights = chain_of(name)[1], _weights_of(name)
    config = peft.PeftConfig.from_pretrained(os.fspath(name))
    if config.is_prompt_learning:
        raise ValueError(f"{name}: a {config.peft_type.value} adapter adds tokens, which Divid cannot run; use LoRA")
    if not note:
        warnings.warn(f"{name}: it has no {ADAPTER_NOTE}, so {base} loads with its default settings", stacklevel=3)
    own = saved_processor(name)
    settings = fitted(note.get("settings", {}), settings) | settings | ({} if own is None else own.prompt_settings())
    earlier = {"conversion": 2} if note.get("format_version") == 1 else {}
    model, processor = load_base(base, **earlier, **settings)

    config.base_model_name_or_path, config.inference_mode = model.name_or_path, True
    try:
        tuned = peft.PeftModel(model, config)
        wanted = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        if lacking := summarise(key.removeprefix("base_model.model.") for key in wanted if key not in weights):
            raise ValueError(f"it lacks {lacking}")
        if note and (differing := summarise(differing_weights(model, note))):
            raise ValueError(
                f"it was made on other weights ({differing}); a base that was changed or built in memory must be "
                f"saved too, and named as base_model_name_or_path in {_CONFIG}"
            )
        if spare := summarise(peft.set_peft_model_state_dict(tuned, weights).unexpected_keys):
            raise ValueError(f"the base has no {spare}")
    except (ValueError, RuntimeError) as error:
        reason = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise ValueError(f"{name}: the adapter does not fit its base {base}: {reason}") from None
    model = tuned.merge_and_unload().requires_grad_(True).eval()
    model.model.join_weights()
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    model.own_processor = processor = (own or processor).match(model.config)
    return reconfigured(model, **placing) if placing else model, processor  # A merge needs whole float weights.


def chain_of(name: StrPath) -> list[str]:
    """An adapter, any adapters under it, and their base, once all are known to be there."""
    chain = [os.fspath(name)]
    while True:
        base = _named_base(chain[-1])
        if Path(base).resolve() in [Path(earlier).resolve() for earlier in chain]:
            raise ValueError(f"{name}: the adapter was saved over its own base, {base}; save it to another folder")
        try:
            if model_type(base) != "peft":
                return [*chain, base]
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{chain[-1]}: its base is missing; correct base_model_name_or_path in {_CONFIG}. {error}"
            ) from None
        chain.append(base)


def _named_base(name: str) -> str:
    """PEFT keeps a folder's path as it was typed, which may be relative to somewhere else. The note has it in full."""
    given = (read_settings(name, _CONFIG) or {}).get("base_model_name_or_path")
    note = read_settings(name, ADAPTER_NOTE) or {}
    noted = note.get("base")
    if noted and (not given or (given == note.get("base_as_typed") and Path(noted).is_dir())):
        return str(noted)
    if not given:
        raise ValueError(f"{name}: the adapter names no base; give one as base_model_name_or_path in {_CONFIG}")
    return str(given)


def _weights_of(name: StrPath) -> dict[str, Any]:
    path = cached_file(os.fspath(name), _WEIGHTS, _raise_exceptions_for_missing_entries=False)
    if path is None:
        raise ValueError(f"{name}: it has no {_WEIGHTS}; Divid loads no pickle, so save it with safe_serialization")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{name}: its weights are damaged or cut off ({error})") from None
