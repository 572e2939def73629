"""A video's frames, and the cache that saves a frozen tower from seeing them twice."""

import hashlib
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from divid import __version__
from divid.data.samples import Sample
from divid.model.geometry import SQUARE, FrameTimes, Framing
from divid.model.processing import DividProcessor
from divid.model.tower import Tower
from divid.storage.disk_cache import DiskCache, digest
from divid.video.fingerprint import fingerprint

_VERSION = 1  # of an entry. It is part of the key, so other versions' entries are never read.


class Frames(NamedTuple):
    """What the model sees of one video."""

    times: list[float]
    duration: float
    values: Tensor  # pixels [frames, 3, size, size], or the tower's features [frames, patches, width]
    key: str | None = None  # in the cache
    framing: Framing = SQUARE  # also in `times`, but a loader that copies lists drops it there

    @property
    def are_features(self) -> bool:
        return self.values.ndim == 3


def decode(sample: Sample, processor: DividProcessor) -> Frames:
    """The sample's pixels. A file that the reader only gets through with a warning is refused, as in `data check`."""
    assert sample.source is not None
    reader = processor.reader
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=r"divid\.")
        try:
            clip = reader.read(sample.source, start=sample.start, end=sample.end)
        except UserWarning as warning:
            raise ValueError(str(warning)) from None
    if sample.spans and not reader.tells_seconds:
        warnings.warn(
            "this model knows its frames' order and not their times, so it cannot learn spans; "
            "convert it with writes_timestamps=True, which writes each frame's time before it",
            stacklevel=1,
        )
    times = reader.times_of(clip)
    return Frames(times, clip.duration, reader.pixels_of(clip), framing=times.framing)


class FeatureCache:
    """A frozen tower's pooled output on disk, by the video's content, the tower and the sampling.

    It holds no tower, so loader workers can read it.
    """

    def __init__(self, disk: DiskCache, tower: Tower, *, on_cpu: bool) -> None:
        self._disk, self._tower_hash, self._geometry = disk, _hash(tower, on_cpu), tower.geometry

    def read(self, sample: Sample, processor: DividProcessor) -> Frames:
        """The features if they are there, else the pixels."""
        assert sample.source is not None
        sampling = (processor.num_frames, sample.start or 0.0, sample.end)
        timing = [processor.frame_template] * bool(self._geometry.to_dict())  # It decides the framing's ticks.
        key = digest(_VERSION, __version__, self._tower_hash, fingerprint(sample.source), sampling, *timing)
        return self._get(key) or decode(sample, processor)._replace(key=key)

    def features(self, frames: Frames, tower: Tower) -> Tensor:
        """The features of what `read` gave."""
        assert frames.key is not None
        # A worker reads ahead, so an earlier step may have stored them since.
        if stored := frames if frames.are_features else self._get(frames.key):
            return stored.values
        features = run_tower(frames, tower)
        seconds = torch.tensor([*frames.times, frames.duration], dtype=torch.float64)
        tensors = {"features": features.contiguous(), "seconds": seconds}
        if layout := frames.framing.frame_layout():
            tensors |= {"grid": torch.tensor(layout[0][:2]), "ticks": torch.tensor(layout)[:, 2].clone()}
        self._disk.put(frames.key, lambda path: save_file(tensors, path))
        return features

    def _get(self, key: str) -> Frames | None:
        def read(path: Path) -> Frames:
            tensors = load_file(path)
            *times, duration = tensors["seconds"].tolist()
            layout = [[*tensors["grid"].tolist(), tick] for tick in tensors.get("ticks", ())]
            framing = self._geometry.framing(np.array(layout) if layout else None)
            features = tensors["features"].clone()  # A view would keep the file mapped.
            return Frames(FrameTimes(times, framing, [(len(times), duration)]), duration, features, key, framing)

        return self._disk.get(key, read)


def run_tower(frames: Frames, tower: Tower) -> Tensor:
    """The features with no gradient and no dropout, the same in training and in validation."""
    training = tower.training
    with torch.no_grad(), torch.autocast(tower.vision.device.type, enabled=False):
        features = tower.eval()(frames.values, grid=frames.framing.grid)
    tower.train(training)
    return features


def pin_to_inference(tower: Tower) -> None:
    """Make a frozen tower that the model calls by itself compute as in `run_tower`, once it is in eval mode."""
    running = ExitStack()

    def enter(vision: PreTrainedModel, inputs: object) -> None:
        running.enter_context(torch.no_grad())
        running.enter_context(torch.autocast(vision.device.type, enabled=False))

    tower.vision.register_forward_pre_hook(enter)
    tower.vision.register_forward_hook(lambda *_: running.close(), always_call=True)


def _hash(tower: Tower, on_cpu: bool) -> str:
    """`on_cpu` says where the tower will run. It has not moved there yet."""
    config, weights = tower.config, hashlib.sha256()
    for name, weight in sorted(tower.state_dict().items()):
        weights.update(f"{name} {weight.dtype}".encode())
        weights.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    vision = config.vision_config.to_dict() | {"image_size": tower.size}
    vision = {key: vision[key] for key in vision.keys() - {"_name_or_path", "transformers_version", "dtype"}}
    pooling = (tower.grid, config.pixel_shuffle, config.tower_final_norm)
    savings = {
        "coarse_grid": tower.coarse_grid,
        "coarse_size": config.coarse_size,
        "threshold": config.change_threshold,
    }
    savings["int8"] = tower.int8 and on_cpu
    used: list[object] = [savings] if any(savings.values()) else []
    used += [{"merged_to": tower.share}] if tower.share is not None else []
    return digest(weights.hexdigest(), vision, pooling, config.image_mean, config.image_std, *used)
