"""The CPU kernels as they are built for other processors, and under the sanitizers."""

import io
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from divid.ops._diagnosis import describe_build
from tests.ops.cases import GRADS, assert_accurate, overlapping_case, random_case

ROOT = Path(__file__).parents[2]
ISAS = ["baseline", "avx2", "avx512"]
SANITIZERS = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def generated_cases(first_seed, count):
    for seed in range(first_seed, first_seed + count):
        make = overlapping_case if seed % 2 else random_case
        yield make(seed, torch.bfloat16 if seed % 3 == 0 else torch.float32, head_dims=(16, 48, 64))


def build_standalone(folder, compiler, flags):
    sources = [ROOT / "tests/ops/standalone.cpp", *sorted((ROOT / "csrc/cpu").rglob("*.cpp"))]
    common = ["-std=c++17", f"-I{ROOT / 'csrc'}", "-DDIVID_ISA=baseline", "-DDIVID_BASELINE_ONLY", "-Wno-psabi"]
    subprocess.run([compiler, *common, *flags, *sources, "-pthread", "-ldl", "-o", folder / "kernels"], check=True)
    return folder / "kernels"


def serialize(case, workers):
    (frames, *_), top_k = case.features.shape, min(case.top_k, case.scores.shape[1])
    shape = (int(case.q.dtype == torch.bfloat16), case.q.shape[1], *case.k.shape[1:])
    selection = (top_k, len(case.keyframes_grad), frames, case.features.shape[1:].numel())
    header = torch.tensor([*case.layout._bounds, *shape, *selection, workers], dtype=torch.int32)
    attention = (*case.attention_inputs[:5], case.router_logits.float(), case.out_grad)
    for x in (
        header,
        case.layout._table,
        *attention,
        case.frame_of_row,
        case.scores,
        case.features,
        case.keyframes_grad,
    ):
        yield struct.pack("<Q", x.nbytes) + (x.flatten().view(torch.uint8).numpy().tobytes() if x.numel() else b"")


def read_results(case, stream):
    likes = {
        "scores": case.scores,
        "indices": torch.empty(len(case.keyframes_grad), dtype=torch.int64),
        "keyframes": case.keyframes_grad,
        "features_grad": case.features,
        "out": case.q,
        **dict(zip(GRADS, [*case.attention_inputs[:5], case.router_logits.float()], strict=True)),
    }
    return {
        name: torch.frombuffer(bytearray(stream.read(x.nbytes)), dtype=x.dtype).view(x.shape) if x.numel() else x
        for name, x in likes.items()
    }


def assert_standalone_is_accurate(command, cases):
    cases = list(cases)
    sent = b"".join(part for index, case in enumerate(cases) for part in serialize(case, workers=1 + index % 5))
    # LeakSanitizer cannot start in many containers, and the kernels own nothing that outlives a call.
    env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "DIVID_CPU_ISA": "baseline"}
    done = subprocess.run(command, input=sent, capture_output=True, env=env, check=False)
    assert done.returncode == 0, done.stderr.decode()
    stream = io.BytesIO(done.stdout)
    for case in cases:
        assert_accurate(case, read_results(case, stream))
    assert not stream.read()


@pytest.mark.parametrize("lanes", [8, 16])
def test_generated_layouts_are_clean_under_the_sanitizers(lanes, tmp_path):
    """The compiler splits a wide vector into narrow ones, so this also runs AVX-512's logic on any processor."""
    program = build_standalone(tmp_path, "c++", [*SANITIZERS, f"-DDIVID_LANES={lanes}"])
    assert_standalone_is_accurate([program], generated_cases(100 * lanes, 14))


def test_the_arm_build_is_accurate_in_an_emulator(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    program = build_standalone(tmp_path, "aarch64-linux-gnu-g++", ["-O1", "-ffp-contract=fast", "-static"])
    assert_standalone_is_accurate(["qemu-aarch64", program], generated_cases(300, 6))


def run_with_isa(isa, code):
    env = {**os.environ, "DIVID_CPU_ISA": isa}
    return subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("isa", ISAS[:-1])
def test_each_narrower_instruction_set_is_accurate(isa):
    if ISAS.index(isa) >= ISAS.index(describe_build()["cpu_isa"]):
        pytest.skip(f"{isa} is not narrower than what the other tests run on this {platform.machine()}")
    code = f"""
from tests.ops.cases import check
from tests.ops.test_cpu_builds import describe_build, generated_cases
assert describe_build()["cpu_isa"] == "{isa}"
for case in generated_cases(400, 20):
    check(case, "cpu")
"""
    done = run_with_isa(isa, code)
    assert done.returncode == 0, done.stderr


def test_an_unknown_instruction_set_is_refused():
    done = run_with_isa("avx1024", "import divid._C; divid._C.cpu.isa()")
    assert "ValueError: DIVID_CPU_ISA is 'avx1024'; this processor has baseline" in done.stderr
