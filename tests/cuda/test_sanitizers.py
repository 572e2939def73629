import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulator.build import ROOT, ask_compiler, build_module


def test_emulated_kernels_are_clean_under_address_and_undefined_behaviour_sanitizers():
    # Python is not instrumented, so the runtime must load first, with the library whose exceptions it wraps.
    libraries = [ask_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    if not all(Path(library).is_file() for library in libraries):
        pytest.skip("needs GCC's libasan")
    module = build_module(sanitize=True).read_bytes()
    assert b"__asan_report_load" in module
    assert b"__ubsan_handle_mul_overflow_abort" in module
    # Fibers change stacks behind the sanitizer's back, which rules out its stand-in stacks.
    options = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    command = [sys.executable, "-m", "tests.cuda.generated_layouts", "emulator", "12"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | options, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "12 layouts are right\n"), result.stderr
