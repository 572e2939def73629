"""Opening checkpoints on disk or on the hub: one clear error, safetensors only, and no weight passed over."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import cached_file, logging

from divid.hub.revisions import download_advice, revision_of
from divid.storage.files import StrPath

# While it loads, transformers changes what threads share: PyTorch's default dtype, its initialisers and the logging.
_loading = threading.RLock()


def read_settings(name: StrPath, file: str) -> dict[str, Any] | None:
    """One JSON file of a checkpoint, or None if it has no such file."""
    path = cached_file(os.fspath(name), file, revision=revision_of(name), _raise_exceptions_for_missing_entries=False)
    if path is None:
        return None
    try:
        settings = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path}: must hold a JSON object")
    return settings


def model_type(name: StrPath) -> str:
    """What kind of model a folder or hub id holds; "peft" for an adapter."""
    if Path(name).is_file():
        raise NotADirectoryError(f"{name}: is a file; a model is a folder that holds config.json, or a hub id")
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", os.fspath(name)):
        raise FileNotFoundError(f"{name}: no such model folder")
    try:
        settings = read_settings(name, "config.json")
        if settings is None and read_settings(name, "adapter_config.json") is not None:
            return "peft"
    except OSError as error:
        raise _not_given(name, str(error)) from None
    if settings is None and not Path(name).is_dir():
        raise _not_given(name, "no config.json under that id")
    if settings is None or "model_type" not in settings:
        raise ValueError(f"{name}: not a model: it has no config.json with a model_type")
    return str(settings["model_type"])


def folder_of(name: StrPath) -> Path:
    """Where a checkpoint's files lie. A hub id's folder is named by its commit, and holds those fetched so far."""
    if Path(name).is_dir():
        return Path(name).resolve()
    return file_of(name, "adapter_config.json" if model_type(name) == "peft" else "config.json").parent


def file_of(name: StrPath, file: str) -> Path:
    """One file of a hub id, which is fetched if need be."""
    try:
        return Path(cached_file(os.fspath(name), file, revision=revision_of(name)))
    except OSError as error:
        raise _not_given(name, f"{file}: {error}") from None


def _not_given(name: StrPath, reason: str) -> FileNotFoundError:
    reason = reason.strip().splitlines()[0]
    return FileNotFoundError(
        f"{name}: no such model folder, and the hub did not give it ({reason}). {download_advice(name)}"
    )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' progress bars and loading report. Callers check the weights and speak themselves."""
    with _loading:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            logging.set_tqdm_hook(hook)


def load_weights(
    model_class: Any, name: StrPath, may_lack: Callable[[str], object] = lambda key: False, **options: Any
) -> tuple[Any, list[str], list[str]]:
    """The model, the names of the weights that the checkpoint lacked, and of those that it had to spare.

    To lack a weight, or to have it in another shape, is an error unless `may_lack(its name)`.
    """
    source = None if "state_dict" in options else name
    # On a GPU, transformers would fetch kernels from the Hub, at any later `train()` too, in place of ours.
    options = {"revision": revision_of(source), "use_kernels": False, **options}
    try:
        with quiet_transformers():
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, use_safetensors=True, ignore_mismatched_sizes=True, **options
            )
    except SafetensorError as error:
        raise ValueError(f"{name}: its weights are damaged or cut off ({error})") from None
    except OSError as error:
        if source is None or Path(source).exists():
            raise
        raise _not_given(source, str(error)) from None
    lacking = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if needed := summarise(key for key in lacking if not may_lack(key)):
        raise ValueError(f"{name}: the checkpoint lacks these weights, or they do not fit its config: {needed}")
    return model, lacking, sorted(report["unexpected_keys"])


def summarise(names: Iterable[str]) -> str:
    """Weight names as the few modules that they belong to."""
    modules = [re.sub(r"\.\d+(?=\.|$)", ".*", name.removesuffix(".weight").removesuffix(".bias")) for name in names]
    for depth in (5, 4, 3, 2, 1):
        if len(groups := sorted({".".join(module.split(".")[:depth]) for module in modules})) <= 6:
            break
    return ", ".join(groups)


def choose_device(given: torch.device | str | None) -> torch.device:
    """The device, if this machine has it. By default a GPU if there is one."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if given is None else given)
    except RuntimeError:
        raise ValueError(f"device is {given!r}; give one such as cpu, cuda or cuda:1") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {given!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):  # Each missing back end fails in its own way.
        raise ValueError(f"device is {given!r}, which this PyTorch cannot use") from None
    return device
