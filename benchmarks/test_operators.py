"""The operators beside the best compositions of library calls, on whatever device is there."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from divid.bench import operators
from divid.bench.operators import STEPS, Divid, assert_agree, run_step, whole_step
from divid.bench.rivals import Sdpa
from divid.bench.shapes import case_for, videos_of
from divid.timing import kernel_clock, peak_bytes

SHAPES = list(videos_of())
HEADS = {
    "12-2-128": {},
    "28-4-128": {"heads": 28, "kv_heads": 4},
    "12-2-64": {"head_dim": 64},
}


@pytest.fixture
def compare(small, pytestconfig):
    untimed = small or pytestconfig.getoption("untimed")
    return partial(operators.compare, **({"seconds": 0, "rounds": 1} if untimed else {"seconds": 0.5}))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("heads", HEADS)
def test_layer(heads, shape, setting, compare, report):
    setting = replace(setting, **HEADS[heads])
    row = {"heads": f"{setting.heads}/{setting.kv_heads} of {setting.head_dim}", "shape": shape}
    report("A layer's operators", row | compare(whole_step(shape), shape, setting))


@pytest.mark.parametrize(
    ("shape", "step"), [(shape, step) for shape in SHAPES for step in STEPS if shape in STEPS[step]]
)
def test_step(shape, step, setting, compare, report):
    report("Each operator", {"shape": shape, "step": step, **compare(step, shape, setting)})


@pytest.mark.parametrize("shape", SHAPES)
def test_bfloat16_on_the_cpu(shape, setting, race, report):
    if setting.on_gpu:
        pytest.skip("a GPU has no float32 kernel to compare with")
    wide = case_for(shape, setting)
    cases = {"bfloat16": wide.to(dtype=torch.bfloat16), "float32": wide}
    jobs = {name: partial(run_step, whole_step(shape), Divid(case), case) for name, case in cases.items()}
    assert_agree(jobs["bfloat16"](), [x[x != -torch.inf] for x in jobs["float32"]()], torch.bfloat16)
    seconds = race(jobs, clock=kernel_clock(setting.device))
    row = {f"{name} (ms)": taken * 1e3 for name, taken in seconds.items()}
    report("bfloat16 beside float32", {"shape": shape, **row, "ratio": seconds["bfloat16"] / seconds["float32"]})


@pytest.mark.parametrize("step", ["scores", "attention", "attention+backward", "layer"])
def test_ten_times_the_frames(step, setting, device, race, report):
    cases = [case_for(shape, setting) for shape in ("long", "prompt")]
    long, short = (partial(run_step, step, Divid(case), case) for case in cases)
    assert_agree(long(), run_step(step, Sdpa(cases[0]), cases[0]), setting.dtype)
    seconds = race({"long": long, "short": short}, clock=kernel_clock(device))
    memory = peak_bytes(long, device) / peak_bytes(short, device)
    report("Ten times the frames", {"step": step, "time": seconds["long"] / seconds["short"], "memory": memory})
