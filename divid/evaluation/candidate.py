"""The model under evaluation: loading it alike on every rank, and describing all that decides its answers."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from divid.inference.identity import model_digest
from divid.inference.model import VideoModel
from divid.inference.settings import MODEL_SETTINGS, load_with
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath

_NOT_DESCRIBED = ("num_frames", "neutral_ids", "frame_end_ids", "frame_count_ids", "format_version")


@contextmanager
def seeded(device: torch.device | None = None) -> Iterator[None]:
    """The same random numbers whatever came before, and the caller's own again afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        yield


def load_candidate(
    model: StrPath | VideoModel | None, device: str | None, dtype: str | None, settings: Mapping[str, Any]
) -> VideoModel:
    """The model, on this rank's own GPU if there are GPUs."""
    if isinstance(model, VideoModel):
        if settings or device or dtype:
            raise ValueError("a model that is loaded already takes no device, dtype or settings; give those to load")
        return model
    if device is None:
        settings = dict(settings)
        device = settings.pop("device", None)
    if device in (None, "cuda") and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    with seeded():  # A setting may add weights that the checkpoint lacks.
        return load_with(model, settings, device=device, dtype=dtype)


def describe(candidate: VideoModel) -> dict[str, Any]:
    """What people can read comes first, so that a refusal names it and not the hash, which changes with it."""
    model, processor = candidate.model, candidate.processor
    generation = json.loads(model.generation_config.to_json_string(ignore_metadata=True))
    return {
        "device": model.device.type,
        "dtype": "int8" if model.in_int8 else str(model.dtype).removeprefix("torch."),
        "backend": candidate.backend,
        "model": {name: getattr(model.config, name) for name in MODEL_SETTINGS if name not in _NOT_DESCRIBED},
        "prompts": processor.prompts.to_dict(),
        "generation": {name: value for name, value in generation.items() if name != "transformers_version"},
        "model_hash": digest(model_digest(candidate.model, processor), processor.chat_template),
    }
