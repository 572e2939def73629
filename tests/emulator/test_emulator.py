"""The emulator itself: it agrees with NVIDIA's layouts, and it catches faults planted in copies of the real kernels."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from divid.ops.cases import Turn, Video
from tests.emulator import Emulator
from tests.emulator.build import build_program
from tests.ops.cases import assert_identical, build_case, check, run

# Few workers, so that a block walks through several tiles.
WORKERS = 1
LOOP_BARRIER = "sync_threads();  // This stage has landed, and every warp is done with the other."


@pytest.fixture(scope="module")
def case():
    return build_case([Video(3, 12, 2, 16, [Turn(40, 30, 20)])], torch.bfloat16)


def planted(file, old, new):
    return Emulator(edits=[(file, old, new)])


def test_fragment_layouts_are_those_of_cute():
    cutlass, nvcc = importlib.util.find_spec("cutlass_library"), shutil.which("nvcc")
    if not cutlass or not nvcc:
        pytest.skip("needs nvidia-cutlass and the CUDA toolkit")
    # nvcc may be a wrapper that lies far from its toolkit.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True, check=True).stderr
    toolkit = Path(plan.split('INCLUDES="-I')[1].split('"')[0])
    folders = (Path(cutlass.origin).parent / "source/include", toolkit, toolkit / "cccl")
    program = build_program("cute_layouts.cpp", [f"-isystem{folder}" for folder in folders])
    mma = ["A 256 256", "C 128 128", "B 128 128"]
    expected = [*mma, *mma, "ldmatrix 256 256", "ldmatrix.trans 256 256"]
    assert subprocess.check_output([program], text=True).splitlines() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_as_pytorch_does(dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    order = torch.randperm(2**16, generator=torch.Generator().manual_seed(0))
    for other in (torch.zeros_like(every_value), every_value.roll(1), every_value[order]):
        both = torch.stack([every_value, other])
        total = Emulator().kernels().select_keyframes_backward(both, torch.zeros(2, dtype=torch.int64), 1)
        torch.testing.assert_close(total[0], both.float().sum(0).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_ucontext_gives_the_same_results():
    case = build_case([Video(1, 2, 1, 4, [Turn(3, 2, 1)])], torch.float16, heads=2, kv_heads=1)
    assert_identical(run(case, Emulator(ucontext=True).kernels()), check(case, Emulator().kernels()))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_missing_barrier_is_caught(case, reverse):
    with pytest.raises(RuntimeError, match=r"attend_to_split.*NaN reaches an mma"):
        check(case, planted("dual_attention.cu", LOOP_BARRIER, "").kernels(WORKERS, reverse=reverse))


def test_a_race_that_one_order_of_warps_hides_shows_in_the_other(case):
    emulator = planted("dual_attention_backward.cu", "sync_threads();  // Every warp has stored", "//")
    check(case, emulator.kernels(WORKERS, reverse=True))
    with pytest.raises(AssertionError, match="router_logits_grad"):
        check(case, emulator.kernels(WORKERS))


def test_a_missing_wait_for_copies_is_caught(case):
    emulator = planted("dual_attention.cu", "wait_for_copies();", "")
    with pytest.raises(RuntimeError, match=r"attend_to_split.*NaN reaches an mma"):
        check(case, emulator.kernels(WORKERS))


def test_a_wrong_fragment_index_is_caught(case):
    emulator = planted(
        "matmul.cuh", "mma<T>(sum.at[2 * j], a, b.at[0], b.at[1])", "mma<T>(sum.at[2 * j], a, b.at[0], b.at[2])"
    )
    with pytest.raises(AssertionError, match="out: error"):
        check(case, emulator.kernels(WORKERS))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("frame < frames; frame += kThreads", "frame <= frames; frame += kThreads", "out-of-bounds load from global"),
        ("params.indices + keyframe,", "params.indices + keyframe + 1,", "out-of-bounds store to global"),
        ("&shared.histogram[digit]", "shared.histogram + 2 * kThreads", "out-of-bounds access to shared"),
        ("gpu::gather<uint8_t>", "gpu::gather<gpu::Chunk>", "misaligned"),
        ("sync_threads();  // The histogram is clear", "if (warp_index()) sync_threads(); //", "not all threads reach"),
        ("if (place >= count) return", "if (thread_index() == 5) return", "a warp has diverged"),
    ],
)
def test_a_bad_access_or_a_divergent_thread_is_caught(case, old, new, message):
    features = torch.zeros(12 * 32 + 1, dtype=torch.bfloat16)[1:].view(12, 4, 8)
    kernels = planted("select_keyframes.cu", old, new).kernels()
    with pytest.raises(RuntimeError, match=f"gather_keyframes, block \\d+: .*{message}"):
        kernels.select_keyframes(case.scores, features, case.layout._table, case.layout._bounds, 3, 3)


def test_bank_conflicts_and_wasted_sectors_are_counted(case):
    def measure(emulator):
        features, layout = torch.zeros(12, 8, 256), (case.layout._table, case.layout._bounds)
        emulator.kernels(count=True).select_keyframes(case.scores, features, *layout, 1, 1)
        return emulator.launches()[0]

    # Neighbouring lanes lie four words apart in the histogram, and four chunks apart in the frame.
    spread = "(4 * lane_index() + warp_index())"
    old = ("histogram[thread_index()], 0", "start(slice) + thread_index()")
    edits = [("select_keyframes.cu", text, text.replace("thread_index()", spread)) for text in old]
    good, bad = measure(Emulator()), measure(Emulator(edits=edits))
    digits, warps, chunks = 5, 4, 512
    assert (good.bank_conflicts, bad.bank_conflicts) == (0, 3 * digits * warps)
    assert (good.stores.sectors, bad.stores.sectors) == (1 + chunks // 2, 1 + chunks)  # One is the index.
