"""The operators beside the best compositions of library calls."""

import warnings
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from divid import ops
from divid.bench.rivals import Sdpa, rivals_for
from divid.bench.setting import Setting
from divid.bench.shapes import WITH_BACKWARD, case_for, videos_of
from divid.ops.cases import Case
from divid.tables import Row
from divid.timing import Job, first_run, kernel_clock, peak_bytes, race, undisturbed, wall_clock

_VOTING = [shape for shape, videos in videos_of().items() if videos[0].turns[0].voters]
STEPS = {
    "scores": _VOTING,
    "selection": _VOTING,
    "selection+backward": WITH_BACKWARD,
    "attention": list(videos_of()),
    "attention+backward": WITH_BACKWARD,
}
_MM_SIZE = {"cpu": 1024, "cuda": 8192}


class Divid:
    """Our operators behind the rivals' interface. The back end is named, so that it cannot fall back."""

    def __init__(self, case: Case) -> None:
        self.case, self.backend = case, case.q.device.type

    def frame_scores(self, q: Tensor, k: Tensor) -> Tensor:
        return ops.frame_scores(q, k, self.case.frame_of_row, self.case.layout, backend=self.backend)

    def select_keyframes(self, scores: Iterable[Tensor], features: Tensor) -> Tensor:
        assert isinstance(scores, Tensor)
        return ops.select_keyframes(scores, features, self.case.layout, self.case.top_k, backend=self.backend)[1]

    def dual_attention(self, q: Tensor, k: Tensor, v: Tensor, key_k: Tensor, key_v: Tensor, router: Tensor) -> Tensor:
        return ops.dual_attention(q, k, v, key_k, key_v, router, self.case.layout, backend=self.backend)


def whole_step(shape: str) -> str:
    """All that a layer asks of the operators on this shape."""
    return "layer+backward" if shape in WITH_BACKWARD else "layer" if shape in _VOTING else "attention"


def run_step(step: str, operators: Divid | Sdpa, case: Case) -> list[Tensor]:
    """The results of one of `STEPS`, or of "layer": all three operators, with "+backward" the attention's too."""
    name, _, backward = step.partition("+")
    if name == "selection":
        features = case.features.detach().requires_grad_() if backward else case.features
        chosen = operators.select_keyframes(case.scores, features)
        return [chosen, *(torch.autograd.grad(chosen, features, case.keyframes_grad) if backward else ())]
    # Selection gets the case's scores: those of random keys hold near ties, which rounding would break either way.
    scores = [] if name == "attention" else operators.frame_scores(case.q, case.k)
    if name == "scores":
        return [*scores]
    keyframes = [operators.select_keyframes(case.scores, case.features)] if name == "layer" else []
    inputs = [x.detach().requires_grad_() if backward else x for x in case.attention_inputs]
    out = operators.dual_attention(*inputs)
    return [out, *(torch.autograd.grad(out, inputs, case.out_grad) if backward else ()), *scores, *keyframes]


def assert_agree(results: Iterable[Tensor], others: Iterable[Tensor], dtype: torch.dtype) -> None:
    """A time is worth nothing if the results differ by more than the rounding of inputs in `dtype` explains."""
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    for result, other in zip(results, others, strict=True):
        unpadded = result[result != -torch.inf].view(other.shape)
        if not (error := (unpadded.float() - other.float()).abs().max()) <= tolerance * other.abs().max():
            raise ArithmeticError(f"the results differ by {error:.2g}, where the largest is {other.abs().max():.2g}")


def compare(step: str, shape: str, setting: Setting, *, seconds: float = 1.0, rounds: int = 3) -> Row:
    """Check one step against every rival, and then time them all beside `torch.mm`."""
    case, device = case_for(shape, setting), setting.device
    rivals = {"PyTorch": Sdpa} if step.startswith(("scores", "selection")) else rivals_for(device)
    jobs = {"Divid": partial(run_step, step, Divid(case), case)}
    check = partial(first_run, clock=wall_clock(device), device=device)
    (ours, _, peak), unable = check(jobs["Divid"]), []
    peaks = {"Divid": peak}
    for name, make in rivals.items():
        try:
            job = partial(run_step, step, make(case), case)
            theirs, _, peaks[name] = check(job)
            assert_agree(ours, theirs, setting.dtype)
        except Exception as error:
            if make is Sdpa:
                raise
            # It may need a compiler, or another card. Ours has agreed with the first rival already.
            warnings.warn(f"{name} is left out, because it fails here: {error}", stacklevel=1)
            unable.append(name)
        else:
            jobs[name] = job

    # Few CPUs have a fast product in half precision, and our kernels there compute in float32.
    size = _MM_SIZE[device.type]
    a, b, product = torch.randn(3, size, size, dtype=setting.dtype if setting.on_gpu else None, device=device)
    turns: dict[str, Job] = {}
    for name, job in jobs.items():  # As in a model, a product comes before each job. So none finds a warmer cache.
        turns |= {name: job, f"mm after {name}": lambda: torch.mm(a, b, out=product)}
    with undisturbed(shape, device):
        taken = race(
            turns,
            kernel_clock(device),
            seconds=seconds,
            rounds=rounds,
            warm_up=False,
            confirm=shape if seconds else None,
        )
    others = list(jobs)[1:]
    best = min(others, key=taken.__getitem__)
    row: Row = {"Divid (ms)": taken["Divid"] * 1e3, "rival (ms)": taken[best] * 1e3}
    row["speed-up"] = taken[best] / taken["Divid"]
    if flops := _flops_of(jobs["Divid"]):
        rate, mm_rate = flops / taken["Divid"], 2 * size**3 / min(taken[f"mm after {name}"] for name in jobs)
        row |= {"GFLOP/s": rate / 1e9, "of torch.mm (%)": 100 * rate / mm_rate}
    if setting.on_gpu:  # A first run there also compiles, and makes the libraries' workspaces.
        peaks = {name: peak_bytes(jobs[name], device) for name in ("Divid", best)}
    row |= {"Divid (MB)": peaks["Divid"] / 1e6, "rival (MB)": peaks[best] / 1e6}
    row["rival"] = best
    if len(others) > 1:
        row |= {f"{name} (ms)": taken[name] * 1e3 for name in others}
    return row | ({"left out": ", ".join(unable)} if unable else {})


def _flops_of(job: Job) -> int:
    with FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()
