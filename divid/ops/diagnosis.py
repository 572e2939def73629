"""What `divid doctor` and the trainer ask: what was built, which back end will run, and whether it is right here."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from divid.ops.backends import EXTENSION, resolve
from divid.ops.cases import Turn, Video, make_case, pack, run_operators

# Several times what rounding causes, and a small part of what a wrong index or a lost tile causes.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Ragged and shared ranges, one long enough to be split, a step of decoding, and plain text.
_VIDEOS = (
    Video(lead=5, frames=37, stamp_rows=3, frame_rows=16, turns=[Turn(45, 37, 20), Turn(70, 1, 0)]),
    Video(lead=0, frames=2, stamp_rows=0, frame_rows=9, turns=[Turn(9, 9, 9)]),
    Video(lead=0, frames=0, stamp_rows=0, frame_rows=0, turns=[Turn(3, 2, 1)]),
)


@dataclass(frozen=True)
class BackendCheck:
    """How far a back end is from float64.

    Attributes:
        errors: For each result and gradient, its largest error as a share of its largest value.
        tolerance: What each error may be.
    """

    errors: dict[str, float]
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether every error is within the tolerance."""
        return all(error <= self.tolerance for error in self.errors.values())


def backend_for(device: torch.device | str, dtype: torch.dtype, head_dim: int) -> str:
    """The back end that `backend=None` picks for attention on such tensors."""
    return resolve(None, torch.device(device), dtype, head_dim)[0]


def describe_build() -> dict[str, Any]:
    """Whether the extension loads, the CPU's instruction set in use, and the GPUs that it was compiled for."""
    return {
        "extension": getattr(EXTENSION, "__file__", None),
        "load_error": str(EXTENSION) if isinstance(EXTENSION, ImportError) else None,
        "cpu_isa": None if isinstance(EXTENSION, ImportError) else EXTENSION.cpu.isa(),
        "cuda": hasattr(EXTENSION, "cuda"),
        "cuda_architectures": getattr(EXTENSION, "cuda_architectures", "").split(),
    }


def check_backend(
    backend: str,
    device: torch.device | str,
    dtype: torch.dtype,
    head_dim: int = 64,
    heads: int = 6,
    kv_heads: int = 2,
) -> BackendCheck:
    """Compare all three operators, forward and backward, with float64 on the CPU. A misfit raises ValueError."""
    if dtype not in _TOLERANCES:
        raise TypeError(f"check_backend: dtype is {dtype}; it must be float32, bfloat16, float16 or float64")
    with torch.inference_mode(False), torch.autocast(torch.device(device).type, enabled=False):
        segments, frame_of_row = pack(_VIDEOS, top_k=4, patches=36, gap=3)
        case = make_case(segments, frame_of_row, heads=heads, kv_heads=kv_heads, head_dim=head_dim, top_k=4)
        case = case.to(dtype=dtype)
        results = run_operators(case.to(device), backend)
        exact = run_operators(case.to(dtype=torch.float64), "torch")
    return BackendCheck({name: _error(results[name].cpu(), exact[name]) for name in exact}, _TOLERANCES[dtype])


def _error(result: Tensor, exact: Tensor) -> float:
    if not exact.is_floating_point():
        return 0.0 if torch.equal(result, exact) else math.inf
    difference = torch.where(result == exact, 0, result.double() - exact)  # Equal infinities pad the scores.
    error = difference.abs().max() / exact[exact.isfinite()].abs().max()
    return math.inf if error.isnan() else error.item()
