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

from divid.ops.diagnosis import describe_build
from divid.ops.native import DTYPES
from tests.ops.cases import GRADS, assert_accurate, overlapping_case, random_case
from tests.ops.fused_cases import assert_fused_accurate, random_inputs
from tests.ops.int8_cases import FloatLayer, assert_close_to_float, integer_case, normal

ROOT = Path(__file__).parents[2]
ISAS = ["baseline", "avx2", "avx2_vnni", "avx512"]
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


def exchange(command, kind, cases):
    """Send each case's tensors to the program. A case also has tensors like its results, by name."""
    tensors = [x.contiguous().flatten() for given, _ in cases for x in given]
    sent = b"".join(
        struct.pack("<Q", x.nbytes) + (x.view(torch.uint8).numpy().tobytes() if x.numel() else b"") for x in tensors
    )
    # LeakSanitizer cannot start in many containers, and the kernels own nothing that outlives a call.
    env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "DIVID_CPU_ISA": "baseline"}
    done = subprocess.run([*command, kind], input=sent, capture_output=True, env=env, check=False)
    assert done.returncode == 0, done.stderr.decode()
    stream = io.BytesIO(done.stdout)

    def read(x):
        return torch.frombuffer(bytearray(stream.read(x.nbytes)), dtype=x.dtype).view(x.shape) if x.numel() else x

    results = [{name: read(x) for name, x in likes.items()} for _, likes in cases]
    assert not stream.read()
    return results


def header(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def attention_case(case, workers):
    (frames, *_), top_k = case.features.shape, min(case.top_k, case.scores.shape[1])
    shape = (DTYPES[case.q.dtype], case.q.shape[1], *case.k.shape[1:])
    selection = (top_k, len(case.keyframes_grad), frames, case.features.shape[1:].numel())
    attention = (*case.attention_inputs[:5], case.router_logits.float())
    others = (case.out_grad, case.frame_of_row, case.scores, case.features, case.keyframes_grad)
    return [header(*case.layout._bounds, *shape, *selection, workers), case.layout._table, *attention, *others], {
        "scores": case.scores,
        "indices": torch.empty(len(case.keyframes_grad), dtype=torch.int64),
        "keyframes": case.keyframes_grad,
        "features_grad": case.features,
        "out": case.q,
        **dict(zip(GRADS, attention, strict=True)),
    }


def fused_case(c):
    sizes = header(DTYPES[c.x.dtype], DTYPES[c.cos.dtype], *c.x.shape, c.q.shape[1], *c.k.shape[1:], len(c.all_k))
    given = [sizes, c.x, c.residual, c.weight, c.gate, c.up, c.q, c.k, c.v, c.cos, c.sin, c.slots, c.all_k, c.all_v]
    return given, {"normed": c.x, "total": c.x, "gated": c.x, "rotated": c.q, "all_k": c.all_k, "all_v": c.all_v}


def assert_standalone_is_accurate(command, cases):
    cases = list(cases)
    sent = [attention_case(case, workers=1 + index % 5) for index, case in enumerate(cases)]
    for case, results in zip(cases, exchange(command, "attention", sent), strict=True):
        assert_accurate(case, results)

    inputs = [random_inputs(seed, (torch.float32, torch.bfloat16)[seed // 2 % 2]) for seed in range(8)]
    for c, results in zip(inputs, exchange(command, "fused", list(map(fused_case, inputs))), strict=True):
        assert_fused_accurate(c, results)

    x, weight, product = integer_case(blocks=2)
    likes = dict.fromkeys(("the tower's", "the LLM's"), product.float())
    (results,) = exchange(command, "int8_linear", [([x, weight, torch.zeros(len(weight))], likes)])
    assert all(torch.equal(out.long(), product) for out in results.values())

    for tokens, width, hidden, heads in [(67, 144, 130, 2), (3, 18, 21, 3)]:
        layer, x = FloatLayer(width, hidden, heads, joint=True), normal(2, tokens, width)
        (results,) = exchange(command, "int8_block", [([header(2, tokens, heads), x, *layer.parameters()], {"out": x})])
        assert_close_to_float(layer, x, results["out"])


@pytest.mark.parametrize("lanes", [8, 16])
def test_generated_layouts_are_clean_under_the_sanitizers(lanes, tmp_path):
    """The compiler splits a wide vector into narrow ones, so this also runs AVX-512's logic on any processor."""
    program = build_standalone(tmp_path, "c++", [*SANITIZERS, f"-DDIVID_LANES={lanes}"])
    assert_standalone_is_accurate([program], generated_cases(100 * lanes, 14))


def test_the_arm_build_is_accurate_in_an_emulator(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    flags = ["-O1", "-ffp-contract=fast", "-march=armv8.2-a+dotprod", "-static"]
    program = build_standalone(tmp_path, "aarch64-linux-gnu-g++", flags)
    assert_standalone_is_accurate(["qemu-aarch64", program], generated_cases(300, 6))


def run_with_isa(isa, code):
    env = {**os.environ, "DIVID_CPU_ISA": isa}
    return subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("isa", ISAS)
def test_each_other_instruction_set_is_accurate(isa):
    if isa == describe_build()["cpu_isa"]:
        pytest.skip(f"the other tests run {isa}")
    if run_with_isa(isa, "import divid._C; divid._C.cpu.isa()").returncode:
        pytest.skip(f"this {platform.machine()} has no {isa}")
    code = f"""
from tests.ops.cases import check
from tests.ops.fused_cases import assert_fused_accurate, random_inputs, run_fused
from tests.ops.int8_cases import check_int8
from tests.ops.test_cpu_builds import describe_build, generated_cases
assert describe_build()["cpu_isa"] == "{isa}"
for seed, case in enumerate(generated_cases(400, 20)):
    check(case, "cpu")
    inputs = random_inputs(seed, case.q.dtype)
    assert_fused_accurate(inputs, run_fused(inputs))
check_int8()
"""
    done = run_with_isa(isa, code)
    assert done.returncode == 0, done.stderr


def test_an_unknown_instruction_set_is_refused():
    done = run_with_isa("avx1024", "import divid._C; divid._C.cpu.isa()")
    assert "ValueError: DIVID_CPU_ISA is 'avx1024'; this processor has baseline" in done.stderr
