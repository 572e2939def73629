"""Saying which model this is: by its checkpoint before it is loaded, and by its weights after."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from divid.hub.revisions import revision_of
from divid.storage.files import content_hash

_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def checkpoint_id(name: str, also: tuple[str, ...] = ()) -> list[str]:
    """A hub id with its commit; or, for a folder, hashes of its settings, weights and files that end in `also`."""
    if not Path(name).is_dir():
        return [name, Path(cached_file(name, "config.json", revision=revision_of(name))).parent.name]
    suffixes = (".json", ".safetensors", ".txt", *also)
    return [content_hash(file) for file in sorted(Path(name).iterdir()) if file.suffix in suffixes]


def weights_id(module: nn.Module, dtype: torch.dtype | None = None) -> dict[str, list[object]]:
    """The dtype and a hash of each weight, to go into a `digest`. With `dtype`, each is rounded to that first."""
    weights = ((name, weight.detach().to(dtype=dtype)) for name, weight in module.named_parameters())
    return {name: [str(weight.dtype), _hash_in_place(weight)] for name, weight in weights}


def _hash_in_place(weight: Tensor) -> int:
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
