"""Clocks, and timing jobs beside their rivals. A clock runs a job and gives its seconds."""

import os
import time
import warnings
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

Job = Callable[[], object]
Clock = Callable[[Job], float]

_MOST_ROUNDS, _MOST_RETRIES = 100, 5
_AGREEMENT = 1.2
_LEAST_SHARE = 0.8
_WAITS_IN_CYCLES = (2**23, 2**26, 2**29)  # About 5, 40 and 300 ms.
_OVER_ANY_L2_BYTES = 2**28


def race(
    jobs: Mapping[str, Job],
    clock: Clock,
    *,
    seconds: float = 0,
    rounds: int = 3,
    warm_up: bool = True,
    confirm: str | None = None,
) -> dict[str, float]:
    """Each job's best time, in `rounds` rounds or as many as `seconds` allow.

    The jobs take turns, so that a busy machine slows all alike. The first, which is ours, goes last in each round.
    With `confirm`, which names the race, more rounds follow until a second time agrees with each best one.
    """
    for job in jobs.values() if warm_up else ():
        job()
    ours, *rivals = jobs
    times: dict[str, list[float]] = {name: [] for name in jobs}

    def run_round() -> None:
        for name in (*rivals, ours):
            insort(times[name], clock(jobs[name]))

    def steady() -> bool:
        return all(len(taken) > 1 and taken[1] <= _AGREEMENT * taken[0] for taken in times.values())

    stop = time.perf_counter() + seconds
    while len(times[ours]) < rounds or (time.perf_counter() < stop and len(times[ours]) < _MOST_ROUNDS):
        run_round()
    for _ in range(_MOST_RETRIES if confirm else 0):
        if not steady():
            run_round()
    if confirm and not steady():
        warnings.warn(
            f"{confirm}: its times vary too much to be trusted; stop other programs, and run again", stacklevel=1
        )
    return {name: taken[0] for name, taken in times.items()}


def wall_clock(device: torch.device) -> Clock:
    """Latency as a user meets it, Python and the GPU included."""
    return _stopwatch(device, time.perf_counter)


def model_clock(device: torch.device) -> Clock:
    """The same, but CPU time on one thread of a CPU, which other processes disturb less."""
    return wall_clock(device) if device.type == "cuda" else _stopwatch(device, _cpu_timer())


def kernel_clock(device: torch.device) -> Clock:
    """On a GPU, the time of a job's kernels alone, between two events and from a cold cache."""
    if device.type != "cuda":
        return model_clock(device)

    def clock(job: Job) -> float:
        # The GPU idles until Python has queued the whole job. Then no kernel waits for the host.
        with torch.cuda.device(device):
            for cycles in _WAITS_IN_CYCLES:
                start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.zeros(_OVER_ANY_L2_BYTES, dtype=torch.uint8, device=device)
                torch.cuda._sleep(cycles)
                start.record()
                job()
                stop.record()
                queued_in_time = not start.query()
                stop.synchronize()
                if queued_in_time:
                    break
            else:
                warnings.warn("a job made the host wait for the GPU, so its time may include Python's", stacklevel=1)
            return start.elapsed_time(stop) / 1e3

    return clock


@contextmanager
def undisturbed(what: str, device: torch.device) -> Iterator[None]:
    """Warn if other work took a core from several threads. PyTorch's wait for each other, so it would suffer most."""
    wall, own = time.perf_counter(), time.thread_time()
    yield
    share = (time.thread_time() - own) / (time.perf_counter() - wall)
    if device.type == "cpu" and torch.get_num_threads() > 1 and share < _LEAST_SHARE:
        warnings.warn(
            f"{what} had its core for only {share:.0%} of the time, so its figures may be wrong; "
            "stop other programs, or set OMP_NUM_THREADS=1",
            stacklevel=1,
        )


def has_its_cores() -> bool:
    """Whether all of PyTorch's threads can run at once right now."""
    a, b, product = torch.ones(3, 512, 512)
    wall, own = time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < 0.5:
        torch.mm(a, b, out=product)
    return time.process_time() - own > _LEAST_SHARE * torch.get_num_threads() * (time.perf_counter() - wall)


@contextmanager
def time_inside(modules: Iterable[nn.Module]) -> Iterator[list[float]]:
    """A list that receives the seconds of each call of these modules, on a CPU."""
    now, taken = _cpu_timer(), list[float]()
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: taken.append(-now())))
            hooks.enter_context(module.register_forward_hook(lambda *_: taken.append(taken.pop() + now())))
        yield taken


def peak_bytes(job: Job, device: torch.device) -> int:
    """Run `job`, and give the most memory that PyTorch held beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each start and stop is told on stderr.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class FirstRun(NamedTuple):
    result: Any
    seconds: float
    peak_bytes: int


def first_run(job: Job, clock: Clock, device: torch.device) -> FirstRun:
    """All that one run can tell, since on a CPU a second one may take a minute."""
    results, seconds = list[object](), list[float]()
    peak = peak_bytes(lambda: seconds.append(clock(lambda: results.append(job()))), device)
    return FirstRun(results[-1], seconds[0], peak)


def _cpu_timer() -> Callable[[], float]:
    return time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def _stopwatch(device: torch.device, now: Callable[[], float]) -> Clock:
    def settled() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return now()

    def clock(job: Job) -> float:
        start = settled()
        job()
        return settled() - start

    return clock
