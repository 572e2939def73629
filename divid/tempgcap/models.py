"""Naming a model so that a worker can load it, and holding one model a process. Imports torch only on use."""

import gc
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_LOADERS = {  # Each takes a name, a device and a dtype.
    "captioner": "divid.tempgcap.networks:load_captioner",
    "judge": "divid.tempgcap.networks:Judge",
    "text_encoder": "divid.hub.encoders:TextEncoder",
    "visual_encoder": "divid.hub.encoders:ImageEncoder",
}

_held: dict[object, Any] = {}


class ModelSpec(NamedTuple):
    """A model, and where and how it runs."""

    role: str
    name: str
    devices: tuple[str, ...]
    dtype: str
    threads: int
    identity: tuple[object, ...]  # All that decides its results.

    @contextmanager
    def running(self, seat: int) -> Iterator[Any]:
        """The model on this seat's device. The number of threads is fixed, for it changes the last bits of a sum."""
        import torch

        place = self.name, self.devices[seat % len(self.devices)], self.dtype
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            if (self.role, place) not in _held:
                release_model()
                _held[self.role, place] = pkgutil.resolve_name(_LOADERS[self.role])(*place)
            with torch.inference_mode():
                yield _held[self.role, place]
        finally:
            torch.set_num_threads(threads)


def specify(role: str, name: str, devices: Sequence[str], dtype: str, threads: int) -> ModelSpec:
    """Check that the model and the devices exist. With no `devices`, take every GPU, or else the CPU."""
    import torch

    from divid.hub.checkpoints import choose_device, model_type, read_settings
    from divid.hub.identity import checkpoint_id

    model_type(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    places = list(map(choose_device, devices or gpus or ["cpu"]))
    if len({place.type for place in places}) > 1:
        raise ValueError(f"devices {list(devices)} are of several kinds, whose results differ; give one kind")
    identity: tuple[object, ...] = checkpoint_id(name, also=(".jinja", ".model")), dtype, places[0].type
    if role == "captioner" and "spatial_merge_size" in (read_settings(name, "config.json") or {}).get(
        "vision_config", {}
    ):
        identity += (
            "keeps the aspect",
        )  # Release 0.1 showed such a tower squashed frames, so its captions are not used.
    return ModelSpec(role, name, tuple(map(str, places)), dtype, threads, identity)


def release_model() -> None:
    """Free the model that this process holds."""
    if _held:
        _held.clear()
        gc.collect()
