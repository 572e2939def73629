"""What the compiler made of the kernels, read from the built extension. `pytest -s` prints the main loops."""

import pytest
import torch

from divid.ops.cases import Turn, Video
from divid.ops.diagnosis import describe_build
from tests.cuda.machine_code import PRODUCTS, has_tools, read_kernels
from tests.emulator import Emulator
from tests.ops.cases import build_case, run
from tests.ops.fused_cases import bound_to, make_inputs, run_fused


def mmas_a_product(kernel):
    return 32 if kernel.name == "differentiate_keys" else kernel.head_dim // 2


@pytest.fixture(params=["sm_80", "sm_90"])
def kernels(request):
    build = describe_build()
    if request.param not in build["cuda_architectures"]:
        pytest.skip(f"the extension was not built for {request.param}")
    if not has_tools():
        pytest.skip("needs cuobjdump and nvdisasm")
    return read_kernels(build["extension"], request.param)


@pytest.fixture(scope="module")
def launched_bytes():
    """The shared memory that each kernel's launch asks for, by head_dim. The machine code does not tell."""
    emulator, sizes = Emulator(), {}
    for head_dim in (64, 128):
        kernels = emulator.kernels()
        run(build_case([Video(1, 1, 1, 1, [Turn(1, 1, 1)])], torch.bfloat16, head_dim=head_dim), kernels)
        run_fused(make_inputs(torch.bfloat16), bound_to(kernels))
        sizes[head_dim] = {launch.name: launch.shared_bytes for launch in emulator.launches()}
    return sizes


def test_no_kernel_spills_or_has_a_stack(kernels, launched_bytes):
    assert {kernel.name for kernel in kernels} == set(launched_bytes[128])
    for kernel in kernels:
        used = kernel.count()
        assert (kernel.resources["STACK"], kernel.resources["LOCAL"], used["LDL"], used["STL"]) == (0,) * 4, kernel.name


def test_a_block_fits_every_card_and_two_fit_an_a100(kernels, launched_bytes):
    for kernel in kernels:
        shared_bytes = kernel.resources["SHARED"] + launched_bytes[kernel.head_dim or 128][kernel.name]
        assert shared_bytes <= 99 * 1024, kernel.name
        assert 2 * (shared_bytes + 1024) <= 164 * 1024, kernel.name  # The driver keeps 1 KB a block.
        assert 2 * 128 * kernel.resources["REG"] <= 65536, kernel.name


def test_main_loops_are_tensor_core_pipelines(kernels, launched_bytes):
    with_products = [kernel for kernel in kernels if kernel.name in PRODUCTS]
    assert len(with_products) == 4 * len(PRODUCTS)
    print("\nkernel | head_dim | registers | shared KB | instructions | HMMA | LDSM | LDGSTS")
    for kernel in sorted(with_products, key=lambda kernel: (list(PRODUCTS).index(kernel.name), kernel.head_dim)):
        loop = kernel.main_loop()
        assert loop["HMMA"] == PRODUCTS[kernel.name] * mmas_a_product(kernel), kernel.name
        assert 0 < loop["LDSM"] <= 0.6 * loop["HMMA"], kernel.name
        assert loop["LDGSTS"] > 0, kernel.name
        assert loop["BAR"] == 1, kernel.name
        if kernel.dtype == "BFloat16":
            sizes = (kernel.head_dim, kernel.resources["REG"], launched_bytes[kernel.head_dim][kernel.name] / 1024)
            print(kernel.name, *sizes, loop.total(), loop["HMMA"], loop["LDSM"], loop["LDGSTS"], sep=" | ")


def test_no_kernel_has_a_global_atomic_or_a_generic_access(kernels):
    for kernel in kernels:
        assert not {"ATOM", "ATOMG", "RED", "REDG", "LD", "ST"} & set(kernel.count()), kernel.name
