"""Runs the CUDA kernels' own sources on the CPU. It shows their logic, never their speed.

See docs/internals/kernels.md.
"""

import importlib.util
from functools import cache
from typing import NamedTuple

from divid.ops.native import Kernels
from tests.emulator.build import build_module

A100_MULTIPROCESSORS = 108


class Traffic(NamedTuple):
    """Of global memory, summed over the requests of warps."""

    bytes: int
    sectors: int

    @property
    def efficiency(self):
        """The share of the 32-byte sectors moved that was wanted."""
        return self.bytes / (32 * self.sectors)


class Launch(NamedTuple):
    """`LaunchRecord` of device.h."""

    name: str
    blocks: int
    shared_bytes: int
    blocks_with_mma: int
    blocks_with_store: int
    mmas: int
    shared_requests: int
    bank_conflicts: int
    copies: Traffic
    loads: Traffic
    stores: Traffic


class Emulator:
    """One build of the kernels. The arguments are those of `build_module`."""

    def __init__(self, **options):
        self._module = _load(build_module(**options))

    def kernels(self, workers=A100_MULTIPROCESSORS, *, reverse=False, count=False, survey=False, allow_nan=False):
        """A back end for CPU tensors. The switches are `Options` of device.h, and hold until the next call."""
        self._module.reset(reverse, count, survey, allow_nan)
        return Kernels(self._module.cuda, workers)

    def launches(self):
        """Those since the last call of `kernels`."""
        return [Launch(*fields[:-3], *map(Traffic._make, fields[-3:])) for fields in self._module.launches()]


@cache
def _load(path):
    # pybind11 keeps modules by name, so each build needs its own.
    spec = importlib.util.spec_from_file_location(f"build_{path.stem}.emulator", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
