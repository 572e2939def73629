"""A video as the model has read it, and its file format."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .._disk_cache import digest
from ..model import DividForConditionalGeneration, DividProcessor
from ..model._cache import Conversation, DividCache, Prefix
from ..model._store import RowStore

_VERSION = 1
_HEADER = "divid_encoded_video"

SPARE_ROWS = 4096
"""Room for the text of sixteen questions and their answers, so that asking does not move the video's rows."""


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Which frames were read, out of which part of the video."""

    times: list[float]
    duration: float
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Encoded:
    timeline: Timeline
    tokens: list[int]  # of the lead and the video
    cache: DividCache  # holds their rows, and no text
    thumbnails: Tensor  # uint8 [frames or 0, height, width, 3]


def model_digest(model: DividForConditionalGeneration, processor: DividProcessor) -> str:
    """A hash of all that decides a video's rows: every weight, the settings and the wording."""
    weights = hashlib.sha256()
    for name, weight in model.state_dict().items():
        if weight.is_meta:
            raise ValueError("an encoded video cannot be saved or reopened while the model's weights are offloaded")
        weights.update(f"{name} {weight.dtype}".encode())
        weights.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config, text = model.config, model.config.text_config
    own = {name: getattr(config, name) for name in config._settings() if not name.endswith("_config")}
    for name in ("num_frames", "writes_timestamps"):  # A video of any length, and any way to ask, reads the same rows.
        del own[name]
    backbone = [text.model_type, text.num_attention_heads, text.rms_norm_eps, text.hidden_act, text.rope_parameters]
    tower = [getattr(config.vision_config, name) for name in ("num_attention_heads", "hidden_act", "layer_norm_eps")]
    return digest(weights.hexdigest(), own, backbone, tower, processor._prefix([0.0, 1234.5678]).ids)


def write(encoded: Encoded, model_hash: str, path: Path) -> None:
    store = encoded.cache.store
    assert store is not None
    tensors = {"features": store.features, "frame_of_row": store.frame_of_row[: store.video_rows]}
    tensors |= {"thumbnails": encoded.thumbnails, "tokens": torch.tensor(encoded.tokens)}
    tensors |= {f"neutral/{layer}": scores for layer, scores in store.neutral_scores.items()}
    for name, (k, v) in store.rows.items():
        tensors |= {f"k/{name}": k[: store.video_rows], f"v/{name}": v[: store.video_rows]}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header = {"version": _VERSION, "model": model_hash, "lead_rows": len(encoded.cache.conversations[0].prefix.lead)}
    header |= asdict(encoded.timeline)
    header["checksum"] = _checksum(header, tensors)
    path.write_bytes(save(tensors, {_HEADER: json.dumps(header)}))


def read(path: Path, model: DividForConditionalGeneration, model_hash: str) -> Encoded:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        version, checksum = header["version"], header.pop("checksum", None)
    except (SafetensorError, KeyError, json.JSONDecodeError):
        raise ValueError(f"{path}: not an encoded video, or a damaged one; open the video itself again") from None
    if version != _VERSION:
        raise ValueError(f"{path}: this encoded video has format version {version}; upgrade Divid to read it")
    if checksum != _checksum(header, tensors):
        raise ValueError(f"{path}: this encoded video is damaged; open the video itself again")
    if header["model"] != model_hash:
        raise ValueError(f"{path}: another model, dtype or settings encoded this video; open the video itself again")

    def device_of(layer: str) -> torch.device:
        return next(model.model.layers[int(layer.partition(".")[0])].parameters()).device

    device = next(model.connector.parameters()).device
    store = RowStore(tensors["frame_of_row"].to(device), tensors["features"].to(device), SPARE_ROWS)
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "k":
            slots = torch.arange(store.video_rows)
            store.write(name, *(x.to(device_of(name)) for x in (slots, tensor, tensors[f"v/{name}"])))
        elif kind == "neutral":
            store.neutral_scores[int(name)] = tensor.to(device_of(name))
    lead, frames = range(header["lead_rows"]), range(len(store.features))
    cache = DividCache()
    cache.store, cache.columns = store, store.video_rows
    cache.conversations = [Conversation(prefix=Prefix(lead=lead, video=range(lead.stop, cache.columns), frames=frames))]
    timeline = Timeline(**{name: header[name] for name in ("times", "duration", "start", "end")})
    return Encoded(timeline=timeline, tokens=tensors["tokens"].tolist(), cache=cache, thumbnails=tensors["thumbnails"])


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        total.update(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
