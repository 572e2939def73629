"""What a bug report needs: versions, the build, and whether each back end is right on this machine."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from divid import __version__
from divid.ops.backends import misfit
from divid.ops.diagnosis import backend_for, check_backend, describe_build
from divid.storage.disk_cache import cache_home

_PACKAGES = ("torch", "transformers", "av", "numpy", "accelerate", "peft", "deepspeed", "flash-attn", "decord")
_DEVICE_FILES = Path("/dev")
_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.bfloat16, torch.float16)}


def examine() -> dict[str, Any]:
    """The report as data. "ok" is false if the extension does not load, a result is wrong, or a GPU goes unused."""
    build = describe_build()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    checks = [check for device in (torch.device("cpu"), *gpus) for check in _check(device)]
    if not gpus and "CUDA_VISIBLE_DEVICES" not in os.environ and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        reason = f"torch {torch.__version__} does not see this machine's NVIDIA GPU; check its build and the driver"
        checks.append({"backend": "cuda", "status": "failed", "reason": reason})
    elif not gpus:
        checks.append({"backend": "cuda", "status": "skipped", "reason": "PyTorch sees no GPU"})
    try:
        backend = backend_for(gpus[0], torch.bfloat16, 128) if gpus else backend_for("cpu", torch.float32, 128)
    except ValueError as error:
        backend = None
        checks.append({"backend": "DIVID_BACKEND", "status": "failed", "reason": str(error)})
    return {
        "ok": build["load_error"] is None and all(check["status"] != "failed" for check in checks),
        "divid": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES},
        "threads": torch.get_num_threads(),
        "gpus": [
            "{} (sm_{}{})".format(torch.cuda.get_device_name(g), *torch.cuda.get_device_capability(g)) for g in gpus
        ],
        "build": build,
        "backend": backend,
        "cache": str(cache_home()),
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith("DIVID_")},
        "checks": checks,
    }


def describe(report: dict[str, Any]) -> str:
    """The report as text."""
    build = report["build"]
    lines = {
        "divid": f"{report['divid']}, Python {report['python']}, {report['platform']}",
        "packages": ", ".join(f"{name} {version}" for name, version in report["packages"].items() if version),
        "not installed": ", ".join(name for name, version in report["packages"].items() if not version),
        "extension": build["extension"] or f"did not load: {build['load_error']}",
        "CPU": f"{build['cpu_isa']}, {report['threads']} threads",
        "CUDA": f"built for {' '.join(build['cuda_architectures'])}" if build["cuda"] else "not built",
        "GPUs": ", ".join(report["gpus"]) or "none",
        "back end": report["backend"],
        "cache": report["cache"],
        "environment": " ".join(f"{name}={value}" for name, value in report["environment"].items()),
    }
    text = [f"{name:14}{value}" for name, value in lines.items() if value]
    for check in report["checks"]:
        what = (
            f"{check['device']} {check['dtype']}, head_dim {check['head_dim']}"
            if "dtype" in check
            else check["backend"]
        )
        detail = check.get("reason") or f"error {check['error']:.1e} against float64, allowed {check['tolerance']:.0e}"
        text.append(f"{check['status']:14}{what}: {detail}")
    return "\n".join(text)


def _check(device: torch.device) -> list[dict[str, Any]]:
    checks = []
    for dtype, head_dim in ((dtype, head_dim) for dtype in _DTYPES[device.type] for head_dim in (64, 128)):
        name = str(dtype).removeprefix("torch.")
        check = {"backend": device.type, "device": str(device), "dtype": name, "head_dim": head_dim}
        if reason := misfit(device.type, device, dtype, head_dim):
            checks.append(check | {"status": "skipped", "reason": reason})
            continue
        try:
            result = check_backend(device.type, device, dtype, head_dim)
        except RuntimeError as error:  # A launch that fails is a finding, and the rest of the report is still wanted.
            checks.append(check | {"status": "failed", "reason": str(error)})
            continue
        status = "passed" if result.passed else "failed"
        checks.append(check | {"status": status, "error": max(result.errors.values()), "tolerance": result.tolerance})
    if all(check["status"] == "skipped" for check in checks):
        reason = f"no kernel can run on {device}, so the slower torch back end would: {checks[0]['reason']}"
        return [{"backend": device.type, "status": "failed", "reason": reason}]
    return checks
