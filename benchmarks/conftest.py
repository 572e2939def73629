"""What every benchmark shares: timing beside rivals in one run, and the tables of results.

The tables are printed as Markdown at the end of the run, and stored under "tables" in `--benchmark-json`.
"""

import time

import pytest
import torch

TABLES = pytest.StashKey[dict[str, list[dict]]]()


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def race(benchmark, device):
    """`race({name: job, ...})` gives each job's best time in seconds. Call it once in a test.

    The jobs take turns, so that a busy machine slows all alike. pytest-benchmark records the first, which is ours.
    One untimed round warms up. Then come `rounds` rounds, or more if `seconds` allow.
    Without `warm_up` there are exactly `rounds` rounds.
    """

    def race(jobs, seconds=1.0, rounds=3, warm_up=True):
        times = {name: [] for name in jobs}
        ours, *rivals = jobs

        def run(name):
            start = time.perf_counter()
            jobs[name]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)

        def run_rivals():
            for name in rivals:
                run(name)

        if warm_up:
            for name in jobs:
                run(name)
            round_s = sum(taken.pop() for taken in times.values())
            rounds = max(rounds, min(int(seconds / round_s), 1000))
        if benchmark.disabled:
            run_rivals()
        benchmark.pedantic(lambda: run(ours), setup=run_rivals, rounds=rounds)
        best = {name: min(taken) for name, taken in times.items()}
        benchmark.extra_info["best_s"] = best
        return best

    return race


@pytest.fixture
def report(request):
    """`report(title, {column: value, ...})` adds a row to the table of that title. Put units in the columns' names."""
    tables = request.config.stash.setdefault(TABLES, {})
    return lambda title, row: tables.setdefault(title, []).append(row)


@pytest.fixture
def peak_bytes(device):
    """`peak_bytes(job)` runs it, and gives the most memory that PyTorch held beyond what it held before."""

    def peak_bytes(job):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            job()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            job()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        held = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        return peak

    return peak_bytes


def pytest_terminal_summary(terminalreporter, config):
    for title, rows in config.stash.get(TABLES, {}).items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
        widths = [max(3, *(len(line[index]) for line in lines)) for index in range(len(columns))]
        lines.insert(1, ["-" * width for width in widths])
        terminalreporter.write_line(f"\n### {title}\n")
        for line in lines:
            terminalreporter.write_line(f"| {' | '.join(map(str.ljust, line, widths))} |")


def pytest_benchmark_update_json(config, output_json):
    output_json["tables"] = config.stash.get(TABLES, {})
    output_json["torch"] = {
        "version": torch.__version__,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    return "" if value is None else str(value)
