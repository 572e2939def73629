"""The CPU back end beside other threads and processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from divid.ops.backends import kernels
from tests.ops.cases import Turn, Video, assert_identical, build_case, random_case, run

pytestmark = pytest.mark.usefixtures("two_threads")


def test_python_threads_do_not_disturb_each_other():
    cases = [random_case(seed) for seed in range(4)]
    expected = [run(case, "cpu") for case in cases]
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        for results, wanted in zip(pool.map(run, cases * 5, ["cpu"] * 20), expected * 5, strict=True):
            assert_identical(results, wanted)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_several_threads():
    case = build_case([Video(3, 40, 2, 8, [Turn(50, 50, 20)])])
    two_workers = replace(kernels("cpu"), workers=2)
    expected = run(case, two_workers)

    def child():
        torch.set_num_threads(1)  # As in a loader's worker: PyTorch's own threads would hang.
        assert_identical(run(case, two_workers), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_denormals_are_flushed_only_inside_the_kernels():
    run(build_case([Video(3, 40, 2, 8, [Turn(50, 50, 20)])]), "cpu")
    on_both_threads = torch.full((2**17,), 1e-30) * 1e-10
    assert on_both_threads.view(torch.int32).all()
