"""`python -m tests.cuda.generated_layouts (emulator | gpu | cpu) COUNT [HEAD_DIM]`, for a sanitizer to watch."""

import sys

import torch

from divid.ops.backends import EXTENSION
from divid.ops.native import Kernels
from tests.ops.cases import assert_accurate, overlapping_case, random_case, run
from tests.ops.fused_cases import assert_fused_accurate, bound_to, make_inputs, random_inputs, run_fused


def main(target, count, head_dim=None):
    head_dims = (head_dim,) if head_dim else (64, 128)
    for seed in range(100, 100 + count):
        make_case = (random_case, overlapping_case)[seed // 2 % 2]
        case, workers = make_case(seed, (torch.bfloat16, torch.float16)[seed % 2], head_dims), (108, 4, 1)[seed % 3]
        if target == "gpu":
            device, kernels = "cuda", Kernels(EXTENSION.cuda, workers)
        elif target == "cpu":
            device, kernels, case = "cpu", Kernels(EXTENSION.cpu), case.to(dtype=torch.bfloat16)
        else:
            from tests.emulator import Emulator

            device, kernels = "cpu", Emulator(sanitize=True).kernels(workers)
        assert_accurate(case, {name: x.cpu() for name, x in run(case.to(device), kernels).items()})
        as_in_a_model = make_inputs(case.q.dtype, device, head_dim=case.q.shape[2], width=12 * case.q.shape[2])
        for inputs in (random_inputs(seed, case.q.dtype, device), as_in_a_model):
            assert_fused_accurate(inputs, run_fused(inputs, bound_to(kernels)))
    print(f"{count} layouts are right")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
