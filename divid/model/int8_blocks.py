"""Quantised matrices on disk. They are named by the float weights alone, so models of any settings share them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from divid.hub.mapped import MappedFile, untouched_hashes, write_tensors
from divid.ops.int8 import quantize
from divid.storage.disk_cache import MappedCache, cache_home, cache_limit_bytes, digest

_VERSION = 1  # Of the layout and the rounding of csrc/cpu/int8/blocks.h.


@contextmanager
def kept_blocks(matrices: Sequence[Tensor], use: str) -> Iterator[Callable[[Sequence[Tensor]], Tensor]]:
    """Stands in for `int8.quantize` on these matrices. Those of a prepared model are quantised once, and then mapped.

    `use` names the way in which the block groups the matrices, which must be the same each time.
    """
    hashes = untouched_hashes(matrices)
    if not hashes or None in hashes:
        yield quantize
        return
    cache = MappedCache(cache_home() / "int8", cache_limit_bytes())
    key = digest(_VERSION, use, hashes, [matrix.shape for matrix in matrices])
    if (kept := cache.get(key, _read)) is not None:
        in_order = iter(kept)
        yield lambda parts: next(in_order)
        return
    made = list[Tensor]()

    def quantize_and_note(parts: Sequence[Tensor]) -> Tensor:
        made.append(quantize(parts))
        return made[-1]

    yield quantize_and_note
    metadata = {"version": str(_VERSION), "checksum": _checksum(made)}
    cache.put(key, lambda path: write_tensors(path, {str(at): blocks for at, blocks in enumerate(made)}, metadata))


def _read(path: Path) -> list[Tensor]:
    file = MappedFile(path)
    try:
        kept = [file.tensor(name) for name in file.shapes]
        if _checksum(kept) == file.metadata["checksum"]:
            return kept
    except (KeyError, TypeError):
        pass
    raise ValueError("it is damaged")


def _checksum(tensors: list[Tensor]) -> str:
    """All of them are about to be read anyway, and a sum runs at the memory's speed."""
    return digest([(blocks.shape, int(blocks.view(torch.int64).sum())) for blocks in tensors])
