"""Saying which model this is: by its checkpoint before it is loaded, and by its weights after."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from divid.hub.checkpoints import folder_of
from divid.hub.mapped import untouched_hashes
from divid.storage.disk_cache import digest
from divid.storage.files import content_hash

_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def checkpoint_id(name: str, also: tuple[str, ...] = ()) -> list[str]:
    """A hub id with its commit; or, for a folder, hashes of its settings, weights and files that end in `also`."""
    if not Path(name).is_dir():
        return [name, folder_of(name).name]
    suffixes = (".json", ".safetensors", ".txt", *also)
    return [content_hash(file) for file in sorted(Path(name).iterdir()) if file.suffix in suffixes]


def source_ids(weights: Mapping[str, Tensor]) -> list[str]:
    """Names a model by the first numbers of each weight, so that it is known in any precision.

    There is a name for each half precision. The first is the one to look for among names that were stored.
    """
    starts = {name: next(_plain(weight)).flatten()[:64] for name, weight in weights.items() if name != "lm_head.weight"}
    starts = {name: start for name, start in starts.items() if not start.is_meta}
    in_float16 = any(start.dtype == torch.float16 for start in starts.values())
    dtypes = [torch.float16] if in_float16 else [torch.bfloat16, torch.float16]
    return [digest({name: start.to(dtype).tolist() for name, start in starts.items()}) for dtype in dtypes]


def weights_id(module: nn.Module, dtype: torch.dtype | None = None) -> dict[str, list[object]]:
    """The dtype and a hash of each weight, to go into a `digest`. With `dtype`, each is rounded to that first."""
    named, ids = dict(module.named_parameters()), dict[str, list[object]]()
    for (name, weight), known in zip(named.items(), untouched_hashes(list(named.values())), strict=True):
        rounded = weight.detach().to(dtype=dtype) if dtype else weight
        is_known = known is not None and rounded.dtype == weight.dtype
        ids[name] = [str(rounded.dtype), *([known] if is_known else map(hash_of, _plain(rounded)))]
    return ids


@torch.no_grad()
def weights_sample(module: nn.Module) -> object:
    """A value that changes when the module's weights do, at a small part of the cost of `weights_id`.

    Fused optimizers and PEFT's merges write past PyTorch's count of changes. So each matrix's first row and first
    column count too, which any update of whole rows or columns touches. A mapped weight that is untouched is not read.
    """
    weights = [part for weight in module.parameters() if not weight.is_meta for part in _plain(weight) if part.numel()]
    samples, known = dict[object, list[Tensor]](), untouched_hashes(weights)
    for weight in (weight for weight, own in zip(weights, known, strict=True) if own is None):
        edges = [weight] if weight.ndim == 1 else [(matrix := torch.atleast_2d(weight).flatten(1))[0], matrix[:, 0]]
        samples.setdefault((weight.device, weight.dtype), []).extend(edges)
    counts = [0 if weight.is_inference() else weight._version for weight in weights]
    return counts, known, {kind: hash_of(torch.cat(parts)) for kind, parts in samples.items()}


def _plain(weight: Tensor) -> Iterator[Tensor]:
    """The ordinary tensors behind a weight. A quantised one, as torchao makes, has several."""
    if not hasattr(weight, "__tensor_flatten__"):
        yield weight
        return
    for name in weight.__tensor_flatten__()[0]:
        if isinstance(part := getattr(weight, name), Tensor):
            yield from _plain(part)


def hash_of(weight: Tensor) -> int:
    """64 bits of a tensor's bytes, the same on every device. Copying a large model off its GPU would take seconds."""
    data = weight.detach().contiguous().view(-1).view(torch.uint8)
    if len(data) % 8 or data.data_ptr() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    total, first = data.new_zeros((), dtype=torch.int64), 0
    for words in data.view(torch.int64).split(2**24 if data.is_cuda else 2**16) if len(data) else ():
        # Each word is offset by its place, then scrambled one to one. Products wrap around.
        mixed = torch.arange(first, first := first + len(words), device=data.device).mul_(_ODD[0]).add_(words)
        for odd in _ODD[1:]:
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).mul_(odd)
        total += mixed.sum()
    return int(total)
