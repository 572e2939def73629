"""Which back ends this installation has, and which one serves a call."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from divid.ops.dispatch import in_forward_mode
from divid.ops.native import Kernels

BACKENDS = ("cuda", "cpu", "torch")
_COMPUTE_DTYPES = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.float32, torch.bfloat16)}
_FEATURE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_warned: set[str] = set()


def _load_extension() -> ModuleType | ImportError:
    try:
        return importlib.import_module("divid._C")
    except ImportError as error:
        return error


EXTENSION = _load_extension()
"""The native extension, or why it does not load. It loads at once, so that it sees every later fork."""


@functools.cache
def kernels(name: str) -> Kernels:
    """The native back end "cpu" or "cuda"."""
    return Kernels(getattr(EXTENSION, name), alignment=1 if name == "cpu" else 16)


def kernels_for(x: torch.Tensor) -> Kernels:
    """The native back end of the device that `x` is on."""
    return kernels("cpu" if x.is_cpu else "cuda")


def misfit(name: str, device: torch.device, dtype: torch.dtype, head_dim: int | None) -> str | None:
    """Why the native back end `name` cannot serve such tensors; None if it can. Selection has no `head_dim`."""
    if device.type != name:
        return f'the "{name}" back end cannot read tensors on {device}'
    dtypes = _FEATURE_DTYPES if head_dim is None else _COMPUTE_DTYPES[name]
    if dtype not in dtypes:
        return f"{dtype} has no {name.upper()} kernel ({' or '.join(map(str, dtypes))})"
    if name == "cpu" and head_dim is not None and (head_dim % 16 or head_dim > 256):
        return f"head_dim {head_dim} has no CPU kernel (multiples of 16 up to 256)"
    if name == "cuda" and head_dim not in (None, 64, 128):
        return f"head_dim {head_dim} has no CUDA kernel (64 or 128)"
    if isinstance(EXTENSION, ImportError):
        return f"the native extension did not load ({EXTENSION}): install Divid again"
    if name == "cuda":
        return _gpu_misfit(EXTENSION, device) if hasattr(EXTENSION, "cuda") else "Divid was built without nvcc"
    return None


@functools.cache
def _gpu_misfit(native: ModuleType, device: torch.device) -> str | None:
    if torch.version.hip:
        return "the CUDA kernels do not run on ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    have = major * 10 + minor
    for architecture in native.cuda_architectures.split():
        kind, number = architecture.rstrip("af").split("_")
        # Machine code runs on later GPUs of its own generation, and PTX on all later ones.
        if int(number) <= have and (kind == "compute" or int(number) // 10 == major):
            break
    else:
        return f"{device} is sm_{have}, and the CUDA kernels were built for {native.cuda_architectures}"
    return native.cuda_problem() or None


def resolve(
    requested: str | None, device: torch.device, dtype: torch.dtype, head_dim: int | None
) -> tuple[str, str | None]:
    """The back end that serves a call, and the reason if it is "torch" against the caller's wish."""
    return _resolve(requested, _default(), device, dtype, head_dim)


def _default() -> str | None:
    # os.environ.get raises and catches an error for a missing name, which is a tenth of a small operator's time.
    return os.environ["DIVID_BACKEND"] or None if b"DIVID_BACKEND" in os.environ._data else None  # type: ignore[attr-defined]


@functools.cache
def _resolve(
    requested: str | None, default: str | None, device: torch.device, dtype: torch.dtype, head_dim: int | None
) -> tuple[str, str | None]:
    name, source = (requested, "backend") if requested is not None else (default, "DIVID_BACKEND")
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; it must be one of {', '.join(map(repr, BACKENDS))}")
    if name == "torch" or (requested is None and device.type == "meta"):
        return "torch", None
    if name is not None:
        if reason := misfit(name, device, dtype, head_dim):
            raise ValueError(f'{source} is {name!r}, but {reason}; pass backend="torch"')
        return name, None
    if device.type not in _COMPUTE_DTYPES:
        return "torch", f"{device.type} has no native kernel"
    reason = misfit(device.type, device, dtype, head_dim)
    return "torch" if reason else device.type, reason


@torch.compiler.assume_constant_result
def runs_natively(
    operator: str, requested: str | None, device: torch.device, dtype: torch.dtype, head_dim: int | None
) -> bool:
    """Whether a native kernel serves this call. Warns once for each reason to fall back."""
    try:
        name, reason = resolve(requested, device, dtype, head_dim)
    except ValueError as error:
        raise ValueError(f"{operator}: {error}") from None
    if name != "torch" and operator != "frame_scores" and in_forward_mode():  # That one has no derivative at all.
        name, reason = "torch", "the native kernels have no forward-mode derivative"
        if requested is not None:
            raise NotImplementedError(f'{operator}: {reason}; pass backend="torch"')
    if reason and reason not in _warned:
        _warned.add(reason)
        message = f'{operator}: {reason}, so the slower "torch" back end runs; backend="torch" says that you mean it'
        warnings.warn(message, stacklevel=3)
    return name != "torch"


@torch.compiler.assume_constant_result
def fuses(device: torch.device, dtype: torch.dtype | None) -> bool:
    """Whether the fused operators have a kernel for such tensors, and may use it. None means mixed dtypes."""
    return _has_fused_kernels(device, dtype) and _default() != "torch" and not in_forward_mode()


@functools.cache
def _has_fused_kernels(device: torch.device, dtype: torch.dtype | None) -> bool:
    if dtype is None or dtype not in _COMPUTE_DTYPES.get(device.type, ()):
        return False
    return not misfit(device.type, device, dtype, None)
