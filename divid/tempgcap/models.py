"""Naming a model so that a worker can load it, and holding one model a process. Imports torch only on use."""

import gc
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_LOADERS = {  # Each takes a name, a device and a dtype.
    "captioner": "divid.tempgcap.captioners:load_captioner",
    "judge": "divid.tempgcap.judge:Judge",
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
    identity: object  # All that decides its results.
    former_identity: object = None  # Results stored under it are still used.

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

    from divid.hub.checkpoints import choose_device, model_type
    from divid.hub.identity import checkpoint_id

    model_type(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    places = list(map(choose_device, devices or gpus or ["cpu"]))
    if len({place.type for place in places}) > 1:
        raise ValueError(f"devices {list(devices)} are of several kinds, whose results differ; give one kind")
    # Release 0.1 knew a folder by its files' sizes and dates.
    stamps = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(Path(name).glob("*")) if f.is_file()]
    version, how = checkpoint_id(name, also=(".jinja", ".model")), (dtype, places[0].type)
    return ModelSpec(role, name, tuple(map(str, places)), dtype, threads, (version, *how), (stamps or version, *how))


def release_model() -> None:
    """Free the model that this process holds."""
    if _held:
        _held.clear()
        gc.collect()


def load_network(model_class: Any, name: str, device: str, dtype: str) -> Any:
    """A transformers model, ready to run. The error for one of another kind would list every kind that there is."""
    from divid.hub.checkpoints import load_weights

    try:
        return load_weights(model_class, name, dtype=dtype)[0].to(device).eval()
    except ValueError as error:
        cause = str(error).splitlines()[0].removeprefix(f"{name}: ")
        raise ValueError(f"{name}: cannot be loaded for this step: {cause}") from None
