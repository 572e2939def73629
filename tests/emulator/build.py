"""Compiles csrc/cuda with the host compiler, against this folder's ptx.cuh. Every output is cached by its content."""

import hashlib
import os
import re
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import pybind11
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "c++")

COMMON = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Wno-unknown-pragmas")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
RUNTIME = ("scheduler.cpp", "memory.cpp", "traffic.cpp", "instructions.cpp")


def build_module(*, edits=(), sanitize=False, ucontext=False):
    """The path of the extension module. Each of `edits` is (file, old, new), and changes a copy of that file."""
    sources = read_sources()
    for name, old, new in edits:
        assert old in sources[f"cuda/{name}"], f"{name} no longer holds {old!r}"
        sources[f"cuda/{name}"] = sources[f"cuda/{name}"].replace(old, new, 1)
    checks = SANITIZERS if sanitize else ()
    python = (f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", f"-DPYBIND={pybind11.__version__}")
    flags = {name: ("-O1", *checks) for name in sources if name.endswith(".cu")}
    flags |= {f"cuda/{name}": ("-O3",) for name in RUNTIME}
    flags["cuda/memory.cpp"] = ("-O2", *checks)  # It makes the copies of cp.async.
    flags["cuda/fiber.cpp"] = ("-O2", "-DDIVID_USE_UCONTEXT") if ucontext else ("-O2",)
    flags["cuda/module.cpp"] = ("-O0", *python)
    objects = [str(_compile(sources, name, (*COMMON, *options))) for name, options in flags.items()]
    return _cached(["-shared", *checks, *objects], {}, ".so")


def build_program(name, flags):
    """The path of the program made from this folder's file `name`."""
    path = f"cuda/{name}"
    return _cached(["-std=c++17", *flags, path], _with_includes(read_sources(), path), ".out")


def read_sources():
    """csrc by relative path, with this folder's files laid over cuda/."""
    csrc = ROOT / "csrc"
    files = {path.relative_to(csrc).as_posix(): path for path in sorted([*csrc.glob("*.h"), *csrc.glob("cuda/*")])}
    files |= {f"cuda/{path.name}": path for path in HERE.iterdir() if path.suffix in (".h", ".cpp", ".cuh")}
    return {name: path.read_text() for name, path in files.items()}


def ask_compiler(*arguments, folder=None):
    result = subprocess.run([COMPILER, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{COMPILER} {' '.join(arguments)} failed:\n{result.stderr}")
    return result.stdout.strip()


def _compile(sources, name, flags):
    return _cached([*flags, "-I.", "-x", "c++", "-c", name], _with_includes(sources, name), ".o")


def _with_includes(sources, name):
    files = {name: sources[name]}
    for included in re.findall(r'#include "(?:\.\./)?(.+)"', sources[name]):
        files |= _with_includes(sources, included if included in sources else f"cuda/{included}")
    return files


@cache
def _compiler_version():
    return ask_compiler("--version")


def _cached(arguments, files, suffix):
    key = hashlib.sha256(repr((_compiler_version(), arguments, sorted(files.items()))).encode()).hexdigest()[:24]
    target = CACHE / f"{key}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{key}.lock"):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                Path(folder, "cuda").mkdir()
                for name, text in files.items():
                    Path(folder, name).write_text(text)
                ask_compiler(*arguments, "-o", "result", folder=folder)
                Path(folder, "result").replace(target)
    return target
