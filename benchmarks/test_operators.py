"""The operators beside the best compositions of library calls, on whatever device is there."""

import functools

import pytest
import torch

from benchmarks.operator_rivals import Sdpa, rivals_for
from benchmarks.operator_shapes import SHAPES, WITH_BACKWARD, build, count_flops
from divid import ops

HEADS = {"12-2-128": (12, 2, 128), "28-4-128": (28, 4, 128), "12-2-64": (12, 2, 64)}
VOTING = [shape for shape, videos in SHAPES.items() if videos[0].turns[0].voters]
STEPS = {
    "scores": VOTING,
    "selection": VOTING,
    "selection+backward": WITH_BACKWARD,
    "attention": SHAPES,
    "attention+backward": WITH_BACKWARD,
}
MM_SIZE = {"cpu": 1024, "cuda": 8192}


class Divid:
    """Our operators behind the rivals' interface. The back end is named, so that it cannot fall back."""

    def __init__(self, case):
        self.case, self.options = case, {"backend": case.q.device.type}

    def frame_scores(self, q, k):
        return ops.frame_scores(q, k, self.case.frame_of_row, self.case.layout, **self.options)

    def select_keyframes(self, scores, features):
        return ops.select_keyframes(scores, features, self.case.layout, self.case.top_k, **self.options)[1]

    def dual_attention(self, *inputs):
        return ops.dual_attention(*inputs, self.case.layout, **self.options)


def run_step(step, operators, case):
    """The results of one of `STEPS`, or of "layer": all three operators, with "+backward" the attention's too."""
    name, _, backward = step.partition("+")
    if name == "scores":
        return operators.frame_scores(case.q, case.k)
    if name == "selection":
        features = case.features.detach().requires_grad_() if backward else case.features
        keyframes = operators.select_keyframes(case.scores, features)
        return [keyframes, *(torch.autograd.grad(keyframes, features, case.keyframes_grad) if backward else ())]
    if name == "layer":
        operators.select_keyframes(operators.frame_scores(case.q, case.k), case.features)
    inputs = [x.detach().requires_grad_() if backward else x for x in case.attention_inputs]
    out = operators.dual_attention(*inputs)
    return [out, *(torch.autograd.grad(out, inputs, case.out_grad) if backward else ())]


def flops_of(step, case):
    name, _, backward = step.partition("+")
    parts = {"scores": ["scores"], "selection": [], "attention": ["forward"], "layer": ["scores", "forward"]}[name]
    flops = count_flops(case)
    return sum(flops[part] for part in parts) + (flops["backward"] if backward and parts else 0)


def whole_step(shape):
    return "layer+backward" if shape in WITH_BACKWARD else "layer" if shape in VOTING else "attention"


@functools.lru_cache(maxsize=1)
def case_for(shape, heads, device):
    return build(shape, *HEADS[heads]).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def assert_agree(results, others):
    for result, other in zip(results, others, strict=True):
        tolerance = 1e-4 if result.dtype == torch.float32 and not result.is_cuda else 5e-2
        unpadded = result[result != -torch.inf].view(other.shape)
        assert (unpadded.float() - other.float()).abs().max() <= tolerance * other.abs().max()


@pytest.fixture
def compare(device, race, peak_bytes):
    """Check one step against every rival, time them all beside `torch.mm`, and give the columns of a table."""

    def compare(step, shape, heads):
        case = case_for(shape, heads, device)
        rivals = {"PyTorch": Sdpa} if step.startswith(("scores", "selection")) else rivals_for(device)
        makers = {"Divid": Divid, **rivals}
        jobs = {name: functools.partial(run_step, step, make(case), case) for name, make in makers.items()}
        for name in rivals:
            assert_agree(jobs["Divid"](), jobs[name]())

        size, flops = MM_SIZE[device.type], flops_of(step, case)
        a, b, product = torch.randn(3, size, size, dtype=case.q.dtype, device=device)
        # As in a model, a matrix product comes before each job. So none finds a warmer cache than another.
        turns = {}
        for name, job in jobs.items():
            turns |= {name: job, f"mm after {name}": lambda: torch.mm(a, b, out=product)}
        seconds = race(turns)
        mm_rate = 2 * size**3 / min(seconds[f"mm after {name}"] for name in jobs)
        best = min(rivals, key=seconds.get)
        row = {"Divid (ms)": seconds["Divid"] * 1e3, "rival (ms)": seconds[best] * 1e3}
        row["speed-up"] = seconds[best] / seconds["Divid"]
        if flops:
            rate = flops / seconds["Divid"]
            row |= {"GFLOP/s": rate / 1e9, "of torch.mm (%)": 100 * rate / mm_rate}
        row |= {"Divid (MB)": peak_bytes(jobs["Divid"]) / 1e6, "rival (MB)": peak_bytes(jobs[best]) / 1e6}
        if len(rivals) > 1:
            row |= {"best rival": best, **{f"{name} (ms)": seconds[name] * 1e3 for name in rivals}}
        return row

    return compare


def setting(device):
    return (
        f"{torch.cuda.get_device_name()}, bfloat16"
        if device.type == "cuda"
        else f"float32, threads: {torch.get_num_threads()}"
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("heads", HEADS)
def test_layer(heads, shape, device, compare, report):
    row = compare(whole_step(shape), shape, heads)
    report(
        f"A layer's operators ({setting(device)})", {"heads": "/".join(map(str, HEADS[heads])), "shape": shape, **row}
    )


@pytest.mark.parametrize(
    ("shape", "step"), [(shape, step) for shape in SHAPES for step in STEPS if shape in STEPS[step]]
)
def test_operator(shape, step, device, compare, report):
    row = compare(step, shape, "12-2-128")
    report(f"Each operator (heads 12/2/128, {setting(device)})", {"shape": shape, "step": step, **row})


@pytest.mark.parametrize("shape", SHAPES)
def test_bfloat16_on_the_cpu(shape, device, race, report):
    if device.type != "cpu":
        pytest.skip("a GPU has no float32 kernel to compare with")
    wide = case_for(shape, "12-2-128", device)
    cases = {"bfloat16": wide.to(dtype=torch.bfloat16), "float32": wide}
    jobs = {name: functools.partial(run_step, whole_step(shape), Divid(case), case) for name, case in cases.items()}
    assert_agree(jobs["bfloat16"](), jobs["float32"]())
    seconds = race(jobs)
    row = {f"{name} (ms)": taken * 1e3 for name, taken in seconds.items()}
    row["ratio"] = seconds["bfloat16"] / seconds["float32"]
    report(f"bfloat16 beside float32 (threads: {torch.get_num_threads()})", {"shape": shape, **row})


@pytest.mark.parametrize("step", ["scores", "attention", "attention+backward", "layer"])
def test_ten_times_the_frames(step, device, race, peak_bytes, report):
    cases = [case_for(shape, "12-2-128", device) for shape in ("long", "prompt")]
    long, short = (functools.partial(run_step, step, Divid(case), case) for case in cases)
    assert_agree(long(), run_step(step, Sdpa(cases[0]), cases[0]))
    seconds = race({"long": long, "short": short})
    row = {"step": step, "time": seconds["long"] / seconds["short"], "memory": peak_bytes(long) / peak_bytes(short)}
    report(f"1,280 frames over 128 ({setting(device)})", row)
