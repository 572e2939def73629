"""An encoded video on disk: its file, and its single frames in the cache.

The file is safetensors with a JSON header. Files of earlier versions only lack parts that they had no use for.
"""

import hashlib
import json
import warnings
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from divid.inference.encoded_video import SPARE_SLOTS, EncodedVideo, Timeline
from divid.model.batch import Sequence
from divid.model.frames import FrameCache, Frames
from divid.model.kv_cache import KVCache
from divid.model.modeling import DividForConditionalGeneration
from divid.model.packing import prefix_of
from divid.model.running import unwrapped
from divid.speech.transcript import Cue
from divid.storage.disk_cache import DiskCache, digest
from divid.storage.versions import check_version, located

_VERSION = 4
_HEADER = "divid_encoded_video"


class OtherModelError(ValueError):
    """The file is sound, but not this model's. It may be from an earlier release, and its features have some width."""

    def __init__(self, path: Path, model_hash: str, is_earlier: bool, width: int) -> None:
        super().__init__(f"{path}: another model, dtype or settings encoded this video; open the video itself again")
        self.model_hash, self.is_earlier, self.width = model_hash, is_earlier, width


def write(encoded: EncodedVideo, model_hash: str, path: Path) -> None:
    kv, frames = encoded.kv, encoded.frames
    tensors = {"features": frames.features, "frame_of_row": kv.frame_of_row[: kv.video_tokens]}
    tensors |= {"thumbnails": encoded.thumbnails, "tokens": torch.tensor(encoded.tokens)}
    tensors |= {f"neutral/{layer}": scores for layer, scores in kv.neutral_scores.items()}
    for name, (k, v) in kv.layers.items():
        tensors |= {f"k/{name}": k[: kv.video_tokens], f"v/{name}": v[: kv.video_tokens]}
    made = {name: sorted(cache.done) for name, cache in _frame_caches(frames).items() if cache.done}
    for name, done in made.items():
        tensors |= {f"{name}/{index}": table[done] for index, table in enumerate(_frame_caches(frames)[name].tables)}
    tensors |= {} if frames.source is None else {"pixels": frames.source}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header: dict[str, Any] = {"version": _VERSION, "model": model_hash, "lead_rows": frames.videos[0].lead_tokens}
    header |= {**asdict(encoded.timeline), "warnings": encoded.warnings, "made": made, "same_as": frames.same_as}
    header["transcript"] = encoded.transcript
    if layout := encoded.prefix.framing.frame_layout():
        header["framing"] = [layout[0][:2], [tick for _, _, tick in layout]]
    header["checksum"] = _checksum(header, tensors)
    path.write_bytes(save(tensors, {_HEADER: json.dumps(header)}))


@torch.inference_mode()
def read(path: Path, model: DividForConditionalGeneration, model_hash: str, told: Container[str] = ()) -> EncodedVideo:
    header, tensors = _load(path)
    if header["model"] != model_hash:
        raise OtherModelError(path, header["model"], header["version"] < _VERSION, tensors["features"].shape[2])
    model = unwrapped(model)

    def device_of(layer: str) -> torch.device:
        return next(model.model.layers[int(layer.partition(".")[0])].parameters()).device

    device, tokens = next(model.connector.parameters()).device, tensors["tokens"].tolist()
    grid, ticks = header.get("framing", (None, None))
    framing = model.tower.geometry.framing(None if grid is None else np.array([(*grid, tick) for tick in ticks]))
    video = Sequence.video_of(tokens, header["lead_rows"], len(tensors["features"]), framing)
    frames = Frames(tensors["features"].to(device), [video], tensors.get("pixels"), header["same_as"])
    for name, done in header["made"].items():
        count = sum(key.startswith(f"{name}/") for key in tensors)
        _frame_caches(frames)[name].put(done, [tensors[f"{name}/{index}"].to(device) for index in range(count)])
    kv = KVCache(tensors["frame_of_row"].to(device), frames, SPARE_SLOTS)
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "k":
            kv.write(name, *(x.to(device_of(name)) for x in (torch.arange(len(tokens)), tensor, tensors[f"v/{name}"])))
        elif kind == "neutral":
            kv.neutral_scores[int(name)] = tensor.to(device_of(name))
    for text in (text for text in header["warnings"] if text not in told):
        warnings.warn(text, stacklevel=1)
    return EncodedVideo(
        kv=kv,
        prefix=prefix_of(model.method.packing_rules(), video),
        tokens=tokens,
        timeline=Timeline(**{name: header[name] for name in ("times", "duration", "start", "end")}),
        thumbnails=tensors["thumbnails"],
        warnings=header["warnings"],
        transcript=tuple(Cue(*cue) for cue in header["transcript"]),
    )


def cache_frames(frames: Frames, disk: DiskCache, video_key: str) -> None:
    """Keep on disk what questions compute for single frames, and look there first."""
    for name, cache in _frame_caches(frames).items():
        cache.store = _DiskFrames(disk, (video_key, name), frames.device)


@dataclass(frozen=True)
class _DiskFrames:
    """One entry a frame, so that a question writes only what it added."""

    disk: DiskCache
    key: tuple[str, str]
    device: torch.device

    def get(self, frame: int) -> list[Tensor] | None:
        tensors = self.disk.get(digest(*self.key, frame), lambda path: load(path.read_bytes()))
        return None if tensors is None else [tensors[str(index)].to(self.device) for index in range(len(tensors))]

    def put(self, frame: int, values: list[Tensor]) -> None:
        tensors = {str(index): value.cpu().contiguous() for index, value in enumerate(values)}
        self.disk.put(digest(*self.key, frame), lambda path: path.write_bytes(save(tensors)))


def _frame_caches(frames: Frames) -> dict[str, FrameCache]:
    """By their names on disk."""
    return {"whole": frames.full, "keyframes": frames.contextual}


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors of a file of any version, as the newest version has them."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        version, checksum = header["version"], header.pop("checksum", None)
    except (SafetensorError, KeyError, json.JSONDecodeError):
        raise ValueError(f"{path}: not an encoded video, or a damaged one; open the video itself again") from None
    with located(str(path)):
        check_version(version, _VERSION, "encoded video")
    if checksum != _checksum(header, tensors):
        raise ValueError(f"{path}: this encoded video is damaged; open the video itself again")
    return {"warnings": [], "made": {}, "same_as": None, "transcript": []} | header, tensors


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        total.update(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
