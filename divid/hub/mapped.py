"""Weights that are mapped from safetensors files. They take no memory until they are read, and may be written to.

A write goes to a private copy of its page, and the system keeps a record of such pages. So a weight is known to be what
its file holds without reading it, however it might have been changed.
"""

import json
import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_DTYPES = {"F32": torch.float32, "I32": torch.int32, "I64": torch.int64}
_PRESENT_OR_SWAPPED, _OF_A_FILE = 0xC0, 0x20  # In the last byte of an entry of /proc/self/pagemap.


class MappedFile(mmap.mmap):
    """The tensors of a safetensors file. Each keeps the file mapped, even once it is deleted.

    Attributes:
        metadata: The header's.
        shapes: Of the tensors that have a dtype which Divid maps, by name.
    """

    def __new__(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_COPY)

    def __init__(self, path: Path) -> None:
        self._start = 8 + int.from_bytes(self[:8], "little")
        self._entries = json.loads(self[8 : self._start])
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", {})
        self.shapes = {
            name: tuple(entry["shape"])
            for name, entry in self._entries.items()
            if entry["dtype"] in _DTYPES and math.prod(entry["shape"])
        }
        self._hashes: dict[tuple[object, ...], int] = {}

    def tensor(self, name: str, known_hash: int | None = None) -> Tensor:
        """With `known_hash`, `untouched_hashes` gives that for the tensor."""
        entry, shape = self._entries[name], self.shapes[name]
        place = {"offset": self._start + entry["data_offsets"][0], "count": math.prod(shape)}
        tensor = torch.frombuffer(self, dtype=_DTYPES[entry["dtype"]], **place).view(shape)
        if known_hash is not None:
            self._hashes[_place(tensor)] = known_hash
            _files[id(self)] = self
        return tensor

    def _has_written(self, start: int, stop: int) -> bool:
        """Whether any page between these addresses is no longer the file's. A system that cannot say counts as yes."""
        first, pages = start // mmap.PAGESIZE, (stop - 1) // mmap.PAGESIZE - start // mmap.PAGESIZE + 1
        try:
            with Path("/proc/self/pagemap").open("rb", buffering=0) as record:
                flags = np.frombuffer(os.pread(record.fileno(), 8 * pages, 8 * first), np.uint8)[7::8].copy()
        except OSError:
            return True
        return len(flags) < pages or bool(((flags & _PRESENT_OR_SWAPPED != 0) & (flags & _OF_A_FILE == 0)).any())


_files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


def untouched_hashes(weights: Sequence[Tensor]) -> list[int | None]:
    """The known hash of each weight that is still what its file holds, and None for the others."""
    hashes: list[int | None] = [None] * len(weights)
    places = [_place(weight) for weight in weights] if _files else []
    for file in _mapped_files():
        own = [index for index, place in enumerate(places) if place in file._hashes]
        ends = [weights[index].data_ptr() + end for index in own for end in (0, weights[index].nbytes)]
        if own and not file._has_written(min(ends), max(ends)):
            for index in own:
                hashes[index] = file._hashes[places[index]]
    return hashes


def is_mapped(weight: Tensor) -> bool:
    """Whether moving the weight would bring it into memory, and lose its known hash."""
    return any(_place(weight) in file._hashes for file in _mapped_files())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """A safetensors file whose tensors are in this order and start on a page, neither of which its library offers."""
    names, header, stop = (
        {dtype: name for name, dtype in _DTYPES.items()},
        {"__metadata__": dict[str, object](metadata)},
        0,
    )
    for name, tensor in tensors.items():
        offsets = [stop, stop := stop + tensor.nbytes]
        header[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % mmap.PAGESIZE)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.detach().contiguous().numpy().data)


def _mapped_files() -> list[MappedFile]:
    return [file for reference in _files.valuerefs() if (file := reference()) is not None]


def _place(weight: Tensor) -> tuple[object, ...]:
    if type(weight) not in (Tensor, torch.nn.Parameter) or not weight.is_cpu:
        return ()
    return weight.data_ptr(), weight.dtype, weight.shape, weight.is_contiguous()
