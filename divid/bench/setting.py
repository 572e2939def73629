"""What is measured, and where."""

import platform
from dataclasses import dataclass
from typing import Any, Self

import torch

from divid import __version__
from divid.hub.checkpoints import choose_device
from divid.ops import int8
from divid.ops.backends import misfit
from divid.ops.diagnosis import describe_build

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_QWEN2_FFN = {1536: 8960, 3584: 18944}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The defaults are the paper's: Qwen2-1.5B on 128 frames."""

    device: torch.device
    dtype: torch.dtype
    heads: int = 12
    kv_heads: int = 2
    head_dim: int = 128
    frames: int = 128
    vocabulary: int = 151936

    @classmethod
    def of(cls, device: str | None = None, dtype: str | None = None, **sizes: int) -> Self:
        """From a user's words. What our kernels cannot run is refused, since PyTorch would be timed in their place."""
        place = choose_device(device)
        if place.type not in ("cpu", "cuda"):
            raise ValueError(f"device is {device!r}; Divid has kernels for cpu and cuda")
        dtype = dtype or ("bfloat16" if place.type == "cuda" else "float32")
        if dtype not in _DTYPES:
            raise ValueError(f"dtype is {dtype!r}; choose from {', '.join(_DTYPES)}")
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} is {size}; it must be at least 1")
        setting = cls(device=place, dtype=_DTYPES[dtype], **sizes)
        if setting.heads % setting.kv_heads:
            raise ValueError(f"heads is {setting.heads}; it must be a multiple of kv_heads ({setting.kv_heads})")
        if reason := misfit(place.type, place, setting.dtype, setting.head_dim):
            raise ValueError(f"there is no kernel to time: {reason}")
        return setting

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim

    @property
    def ffn(self) -> int:
        return _QWEN2_FFN.get(self.hidden, 4 * self.hidden)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_int8(self) -> bool:
        """Whether a model in this setting can run in int8."""
        return self.device.type == "cpu" and self.dtype == torch.float32 and not int8.misfit()

    def describe(self) -> dict[str, Any]:
        """What a figure must be quoted with."""
        chip = f"{platform.machine()} CPU ({describe_build()['cpu_isa']})"
        return {
            "device": torch.cuda.get_device_name(self.device) if self.on_gpu else chip,
            "threads": torch.get_num_threads(),
            "dtype": str(self.dtype).removeprefix("torch."),
            **{name: getattr(self, name) for name in ("heads", "kv_heads", "head_dim", "frames")},
            "divid": __version__,
            "torch": str(torch.__version__),
        }
