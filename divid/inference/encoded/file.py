"""The file format of an encoded video.

Version 2 adds the pixels of a model with a shortlist, and what has been made for some frames so far. A video that has
neither is still written as version 1. Version 3 is for frames that keep their aspect, and adds their framing.
"""

import hashlib
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from divid.inference.encoded.encoding import SPARE_ROWS, Encoded, Timeline
from divid.model.generation.encoding import encoded_prefix
from divid.model.keyframes.context import contexts_of
from divid.model.keyframes.supply import Supply
from divid.model.keyframes.watching import grids_of
from divid.model.modeling import DividForConditionalGeneration
from divid.model.rows.batch import Piece
from divid.model.rows.cache import Conversation, DividCache
from divid.model.rows.grids import Framing
from divid.model.rows.store import RowStore
from divid.model.running import unwrapped
from divid.storage.versions import check_version, located

_VERSION = 3
_HEADER = "divid_encoded_video"


def write(encoded: Encoded, model_hash: str, path: Path) -> None:
    store = encoded.cache.store
    assert store is not None
    tensors = {"features": store.frames.features, "frame_of_row": store.frame_of_row[: store.video_rows]}
    tensors |= {"thumbnails": encoded.thumbnails, "tokens": torch.tensor(encoded.tokens)}
    tensors |= {f"neutral/{layer}": scores for layer, scores in store.probe_scores.items()}
    for name, (k, v) in store.rows.items():
        tensors |= {f"k/{name}": k[: store.video_rows], f"v/{name}": v[: store.video_rows]}
    frames = encoded.frames
    made = {name: sorted(tables.done) for name, tables in frames.made.items() if tables.done}
    for name, done in made.items():
        tensors |= {f"{name}/{index}": table[done] for index, table in enumerate(frames.made[name].tables)}
    tensors |= {} if frames.source is None else {"pixels": frames.source}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header: dict[str, Any] = {"version": 2 if made or frames.source is not None else 1, "model": model_hash}
    header |= {"lead_rows": len(encoded.cache.conversations[0].prefix.lead), **asdict(encoded.timeline)}
    header |= {"warnings": encoded.warnings, "made": made, "same_as": list(frames.same_as)}
    header |= {} if encoded.framing is None else {"version": 3, "framing": encoded.framing}
    header["checksum"] = _checksum(header, tensors)
    path.write_bytes(save(tensors, {_HEADER: json.dumps(header)}))


class OtherModelError(ValueError):
    """The file is sound, but not this model's."""


@torch.inference_mode()
def read(path: Path, model: DividForConditionalGeneration, model_hash: str) -> Encoded:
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
    if header["model"] != model_hash:
        raise OtherModelError(
            f"{path}: another model, dtype or settings encoded this video; open the video itself again"
        )

    model = unwrapped(model)

    def device_of(layer: str) -> torch.device:
        return next(model.model.layers[int(layer.partition(".")[0])].parameters()).device

    device = next(model.connector.parameters()).device
    tokens, lead, frames = tensors["tokens"].tolist(), range(header["lead_rows"]), range(len(tensors["features"]))
    framing = Framing(*map(tuple, header["framing"])) if "framing" in header else None
    video = Piece.of(tokens, lead_rows=len(lead), video_rows=len(tokens) - len(lead), frames=frames, framing=framing)
    contexts = contexts_of(model.config, video) if model.config.contextual_keyframes else None
    same_as = header.get("same_as", frames)
    supply = Supply(tensors["features"].to(device), tensors.get("pixels"), same_as, contexts, grids_of([video]))
    for name, done in header.get("made", {}).items():
        count = sum(key.startswith(f"{name}/") for key in tensors)
        supply.restore(model, name, done, [tensors[f"{name}/{index}"] for index in range(count)])
    store = RowStore(tensors["frame_of_row"].to(device), supply, SPARE_ROWS)
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "k":
            slots = torch.arange(store.video_rows)
            store.write(name, *(x.to(device_of(name)) for x in (slots, tensor, tensors[f"v/{name}"])))
        elif kind == "neutral":
            store.probe_scores[int(name)] = tensor.to(device_of(name))
    cache = DividCache()
    cache.store, cache.columns = store, store.video_rows
    cache.conversations = [Conversation(prefix=encoded_prefix(model, video))]
    timeline = Timeline(**{name: header[name] for name in ("times", "duration", "start", "end")})
    for text in (told := header.get("warnings", [])):
        warnings.warn(text, stacklevel=1)
    return Encoded(timeline=timeline, tokens=tokens, cache=cache, thumbnails=tensors["thumbnails"], warnings=told)


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        total.update(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
