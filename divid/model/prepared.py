"""A model that is converted once, and mapped at every later start.

Its record in the cache holds the settings, the small weights, and each matrix's place and hash. A matrix that the
source has in float32 is mapped from the source's own file. Others, such as those of a bfloat16 source, go into a file
that models of any settings share. int8_blocks.py keeps their quantised copies, so inference never reads them.
"""

import json
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from divid.hub.checkpoints import folder_of, load_weights, model_type, quiet_transformers
from divid.hub.identity import hash_of
from divid.hub.mapped import MappedFile, write_tensors
from divid.model.adapters import chain_of
from divid.model.config import DividConfig
from divid.model.conversion import Converted
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.variants import SELECTIONS
from divid.storage.disk_cache import DiskCache, MappedCache, cache_home, cache_limit_bytes, digest
from divid.storage.files import StrPath, disk_state

_VERSION = 1
_HEADER = "divid_prepared_model"
_LEAST_SHARED_BYTES = 2**18
_PACKAGE = Path(__file__).parents[1]


def load_prepared(name: StrPath, settings: Mapping[str, Any], convert: Callable[[], Converted]) -> Converted:
    """What `convert` gives in float32 for this name and these settings, with its warnings. It is called only once."""
    records = DiskCache(cache_home() / "models", cache_limit_bytes())
    # Neither the model nor the caller's next random number may depend on what the cache held.
    with quiet_transformers(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if (key := _key(name, settings)) and (prepared := records.get(key, _read)):
            return prepared
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            converted = convert()
        # The hub's files have only now arrived, and never change. A folder's must have stood still.
        after, said = _key(name, settings), [str(one.message) for one in caught if one.category is UserWarning]
        own_code = SELECTIONS[converted[0].config.selection].__module__.startswith("divid.")
        if after and own_code and (after == key or not Path(name).is_dir()):
            record, small = _describe(*converted, _sources(name))
            if record is not None:
                header = {_HEADER: json.dumps(record | {"warnings": said})}
                records.put(after, lambda path: save_file(small, path, header))
                if prepared := records.get(after, _read):
                    return prepared
    for text in said:
        warnings.warn(text, stacklevel=1)
    return converted


def _sources(name: StrPath) -> list[Path]:
    return [folder_of(one) for one in (chain_of(name) if model_type(name) == "peft" else [name])]


def _key(name: StrPath, settings: Mapping[str, Any]) -> str | None:
    """All that a conversion depends on, Divid's own code and trained weights among it. None if that cannot be told."""
    with suppress(OSError, ValueError, TypeError):  # The conversion says what is wrong with a source.
        sources = _sources(name)
        changed_ns = [file.stat().st_ctime_ns for folder in sources for file in folder.iterdir()]
        if any(ns % 10**9 == 0 and time.time_ns() - ns < 2 * 10**9 for ns in changed_ns):
            return None  # This file system counts whole seconds, so the file could change again and keep its times.
        own = sorted(file for part in ("model", "data", "hub") for file in (_PACKAGE / part).rglob("*.*"))
        code = [disk_state(file) for file in own if file.suffix != ".pyc"]
        versions = [_VERSION, torch.__version__, transformers.__version__]
        return digest(versions, code, os.fspath(name), settings, [disk_state(folder) for folder in sources])
    return None


def _describe(
    model: DividForConditionalGeneration, processor: DividProcessor, sources: list[Path]
) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """The record and the small weights. There is no record if the cache has no room for the matrices."""
    weights = model.state_dict()
    if model.lm_head.weight is model.model.embed_tokens.weight:
        del weights["lm_head.weight"]
    matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1 and weight.numel()}
    places = _find(matrices, [file for folder in sources for file in sorted(folder.glob("*.safetensors"))])
    others = {name: x for name, x in matrices.items() if name not in places and x.nbytes >= _LEAST_SHARED_BYTES}
    hashes = {name: hash_of(weights[name]) for name in (*places, *others)}
    others_key = digest(_VERSION, [(name, weight.shape, hashes[name]) for name, weight in others.items()])
    if others and not _keep_floats(others_key, others):
        return None, {}
    places |= {name: (None, name) for name in others}
    tokenizer = processor.tokenizer
    record = {
        "version": _VERSION,
        "name": model.name_or_path,
        "config": model.config.to_dict(),
        "generation": model.generation_config.to_diff_dict(),
        "tokenizer": [type(tokenizer).__name__, str(folder_of(tokenizer.name_or_path))],
        "processor": processor.to_dict() | {"chat_template": processor.chat_template},
        "floats": others_key if others else None,
        "matrices": {name: [*place, hashes[name]] for name, place in places.items()},
    }
    return record, {name: weight.clone() for name, weight in weights.items() if name not in places}


def _find(matrices: dict[str, Tensor], files: list[Path]) -> dict[str, tuple[str | None, str]]:
    """The file that holds each matrix as it is, and its name there. It goes by values, so it needs no renames."""

    def look(tensor: Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.flatten()[:16].numpy().tobytes()

    stored = dict[object, list[tuple[Path, str, Tensor]]]()
    for path in files:
        with suppress(ValueError, KeyError, TypeError):  # A file that the conversion did not read may hold anything.
            file = MappedFile(path)
            for name, tensor in ((name, file.tensor(name)) for name, shape in file.shapes.items() if len(shape) > 1):
                stored.setdefault(look(tensor), []).append((path, name, tensor))
    places: dict[str, tuple[str | None, str]] = {}
    for name, matrix in matrices.items():
        alike = stored.get(look(matrix), [])
        if (at := next((at for at, (*_, tensor) in enumerate(alike) if torch.equal(tensor, matrix)), None)) is not None:
            path, key, _ = alike.pop(at)  # Two weights that are equal must not become one.
            places[name] = str(path), key
    return places


def _floats() -> MappedCache:
    return MappedCache(cache_home() / "float32", cache_limit_bytes())


def _keep_floats(key: str, matrices: dict[str, Tensor]) -> bool:
    if (size := sum(matrix.nbytes for matrix in matrices.values())) > cache_limit_bytes():
        advice = f"keeping it takes {size / 1e9:.1f} GB, which is over DIVID_CACHE_GB"
        warnings.warn(f"the model is converted at every start, and held in float32 too: {advice}", stacklevel=1)
        return False
    if _floats().get(key, Path) is None:
        _floats().put(key, lambda path: write_tensors(path, matrices, {"version": str(_VERSION)}))
    return _floats().get(key, Path) is not None


def _read(path: Path) -> Converted | None:
    with safe_open(path, "pt") as file:
        record = json.loads(file.metadata()[_HEADER])
        weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    files: dict[str | None, Any] = {None: record["floats"] and _floats().get(record["floats"], MappedFile)}
    if record["floats"] and files[None] is None:
        return None
    for name, (source, key, known_hash) in record["matrices"].items():
        if source not in files:
            files[source] = MappedFile(Path(source))
        weights[name] = files[source].tensor(key, known_hash)

    config = DividConfig(**record["config"])
    options: dict[str, Any] = {"config": config, "state_dict": weights, "dtype": torch.float32}
    model = load_weights(DividForConditionalGeneration, record["name"], **options)[0]
    model.name_or_path = model.config.name_or_path = record["name"]
    model.generation_config = transformers.GenerationConfig.from_dict(record["generation"])
    kind, folder = record["tokenizer"]
    tokenizer = getattr(transformers, kind).from_pretrained(folder)
    model.own_processor = DividProcessor.from_args_and_dict([tokenizer], record["processor"])
    for text in record["warnings"]:
        warnings.warn(text, stacklevel=1)
    return model, model.own_processor
