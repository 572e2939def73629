"""Build Divid for this machine's GPU, test it, time it, and write one report. Offline, and in under 8 minutes.

Exits with 0 if nothing failed, 1 if something did, and 2 if this machine cannot run the check.
It replaces the extension in divid/ with one for this card alone.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIRED = ("torch", "transformers", "pybind11", "ninja", "pytest", "pytest-benchmark")
ENVIRONMENT = {"DIVID_REQUIRE_GPU": "1", "DIVID_BUILD_CUDA": "1", "HF_HUB_OFFLINE": "1"}
# After a fault on the GPU every later test fails too, and would crowd the first out of the report.
PYTEST_OPTIONS = ("-q", "-rfEs", "--tb=short", "--maxfail=5", "-p", "scripts.optional_packages")

# When each stage must be over, as a share of the whole time. What one does not use is left to the next.
BUILD_END, TESTS_END, OPERATORS_END, MODEL_END = 0.35, 0.55, 0.8, 0.97
GRACE_S = 5

# Through setup.py's own plan, for `setup()` refuses pyproject.toml under the old setuptools of many GPU machines.
BUILD = """
import pathlib, setup, subprocess, sys, sysconfig
folder = pathlib.Path("build/gpu-check")
folder.mkdir(parents=True, exist_ok=True)
setup.write_plan(folder, folder / "extension.so")
subprocess.run([sys.executable, "-m", "ninja", "-f", folder / "build.ninja"], check=True)
setup.replace_file(folder / "extension.so", pathlib.Path("divid/_C" + sysconfig.get_config_var("EXT_SUFFIX")))
"""

PASSED, FAILED, OUT_OF_TIME, NOT_RUN, CUT_SHORT = "passed", "FAILED", "OUT OF TIME", "not run", "cut short"


@dataclass(frozen=True)
class Card:
    """The GPU under test."""

    name: str
    architecture: str
    details: str


@dataclass(frozen=True)
class Step:
    """One line of the report."""

    name: str
    outcome: str
    seconds: float
    output: str

    @property
    def failed(self) -> bool:
        """Whether the step counts against the kernels or the model."""
        return self.outcome in (FAILED, OUT_OF_TIME)


def find_card() -> Card:
    """The current GPU. Raises OSError with the reason if the check cannot run here."""
    if missing := [name for name in REQUIRED if not importlib.util.find_spec(name.replace("-", "_"))]:
        raise OSError(f"{sys.executable} lacks packages; run: pip install {' '.join(missing)}")
    import torch

    if not torch.cuda.is_available():
        cause = "finds no CUDA device; check nvidia-smi" if torch.version.cuda else "was built without CUDA"
        raise OSError(f"no GPU to check: torch {torch.__version__} {cause}")
    card = torch.cuda.get_device_properties(0)
    if card.major < 8:
        raise OSError(f"{card.name} has compute capability {card.major}.{card.minor}; the kernels need 8.0 or later")
    details = f"{card.multi_processor_count} multiprocessors, {card.total_memory / 2**30:.0f} GiB"
    return Card(card.name, f"{card.major}.{card.minor}", f"{details}, CUDA {torch.version.cuda}")


def run(name: str, command: Sequence[str], deadline: float, **environment: str) -> Step:
    """Run `command` in the repository until it ends, or until `time.monotonic()` reaches `deadline`."""
    start = time.monotonic()
    if deadline - start <= GRACE_S:
        return Step(name, OUT_OF_TIME, 0, "No time was left to start it; pass a larger --minutes.")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        variables = os.environ | ENVIRONMENT | environment
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            outcome = FAILED if process.wait(deadline - start - GRACE_S) else PASSED
        except subprocess.TimeoutExpired:
            outcome = OUT_OF_TIME
            process.send_signal(signal.SIGINT)  # pytest then prints what it has so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        step = Step(name, outcome, time.monotonic() - start, log.read())
    print(f"{name}: ended after {step.seconds:.0f} s", file=sys.stderr)
    return step


def run_tests(arguments: str, deadline: float, **environment: str) -> Step:
    """Run pytest. Having no test that can run here is not a failure."""
    command = [sys.executable, "-m", "pytest", *PYTEST_OPTIONS, "-p", "no:cacheprovider", *shlex.split(arguments)]
    step = run(arguments, command, deadline, **environment)
    nothing_ran = re.search(r"^(\d+ (skipped|deselected|warnings?)(, )?)+ in ", step.output, re.MULTILINE)
    return replace(step, outcome=NOT_RUN) if nothing_ran else step


def run_benchmarks(arguments: str, deadline: float, **environment: str) -> Step:
    """The same for benchmarks, whose finished rows are worth having when time runs out."""
    step = run_tests(arguments, deadline, **environment)
    cut_short = step.outcome == OUT_OF_TIME and re.search(r"^\d+ passed(?!.*error)", step.output, re.MULTILINE)
    return replace(step, outcome=CUT_SHORT) if cut_short else step


def sanitize(tool: str, deadline: float) -> Step:
    """Run small cases under one tool of compute-sanitizer, or say why that cannot be done."""
    name = f"compute-sanitizer {tool}"
    folders = [os.environ["PATH"], f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        return Step(name, NOT_RUN, 0, "compute-sanitizer is neither on PATH nor in the CUDA toolkit's bin/.")
    python = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", sys.executable]
    cases = [*python, "-m", "tests.cuda.generated_layouts", "gpu", "4"]
    step = run(name, cases, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")  # A cache would hide each tensor's ends.
    if step.outcome == FAILED:
        # Containers often forbid the debugger's interface that it needs.
        alone = run(f"{name} on PyTorch alone", [*python, "-c", "import torch; torch.ones(1).cuda().sum()"], deadline)
        if alone.outcome == FAILED:
            return replace(step, outcome=NOT_RUN, output=f"{alone.output}\nIt fails here on PyTorch alone, too.")
    return step


def check(card: Card, seconds: float, start: float) -> list[Step]:
    """Every step, ending no later than `seconds` after `start`."""
    command = [sys.executable, "-c", BUILD]
    build = run("build", command, start + BUILD_END * seconds, TORCH_CUDA_ARCH_LIST=card.architecture)
    if build.failed:
        return [build]

    # A process for each file, because one fault on the GPU spoils the rest of its process.
    files = [path.relative_to(ROOT) for name in ("ops", "model") for path in ROOT.glob(f"tests/{name}/**/test_*.py")]
    tests = ["tests/cuda -m gpu", *sorted(map(str, files))]
    # Untimed. These check the results at full size, and leave the rivals' compiled code in its cache for the timed run.
    heads = ("12-2-128", "28-4-128", "12-2-64")
    dry_runs = [f"benchmarks/test_operators.py --benchmark-disable -k 'test_layer and {name}'" for name in heads]
    deadline = start + TESTS_END * seconds
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 3 // 4, 1)) as pool:
        jobs = [pool.submit(run_tests, name, deadline, OMP_NUM_THREADS="2") for name in tests]
        jobs += [pool.submit(sanitize, tool, deadline) for tool in ("memcheck", "racecheck", "synccheck", "initcheck")]
        jobs += [pool.submit(run_dry, name, deadline) for name in dry_runs]

    operators = run_benchmarks("benchmarks/test_operators.py", start + OPERATORS_END * seconds)
    model = run_benchmarks("benchmarks/test_model.py", start + MODEL_END * seconds)
    return [build, *(job.result() for job in jobs), operators, model]


def run_dry(arguments: str, deadline: float) -> Step:
    """Run benchmarks beside other work: their times mean nothing, and the timed run checks whatever they miss."""
    step = run_tests(arguments, deadline, OMP_NUM_THREADS="2")
    unfinished = step.outcome == OUT_OF_TIME and " failed" not in step.output
    output = "\n".join(line for line in step.output.splitlines() if not line.startswith(("### ", "| ")))
    return replace(step, outcome=CUT_SHORT if unfinished else step.outcome, output=output)


def format_report(card: Card, steps: Sequence[Step]) -> str:
    """The verdict, a line a step, the benchmarks' tables, and the output of whatever did not simply pass."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers"))
    lines = [
        f"# Divid on {card.name}: {FAILED if any(step.failed for step in steps) else PASSED}\n",
        f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC.",
        f"Compute capability {card.architecture}, {card.details}, {versions}.\n",
        "| step | outcome | seconds | last line |\n|---|---|---|---|",
    ]
    for step in steps:
        last_line = step.output.strip().rpartition("\n")[2].replace("|", "/")
        lines.append(f"| {step.name} | {step.outcome} | {step.seconds:.0f} | {last_line} |")
    for step in steps:
        for title, rows in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", step.output, re.MULTILINE):
            lines.append(f"\n## {title}\n\n{rows.rstrip()}")
    if skipped := [line for step in steps for line in step.output.splitlines() if line.startswith("SKIPPED")]:
        lines += ["\n## Skipped tests\n\n```", *skipped, "```"]
    for step in steps:
        unexplained = step.failed or (step.outcome == NOT_RUN and "SKIPPED" not in step.output)
        if unexplained and "\n" in step.output:  # The table has shown a single line.
            lines += [f"\n## {step.name}: {step.outcome}\n\n```", *step.output.splitlines()[-300:], "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    """The command line."""
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check.md", help="the report (%(default)s)")
    parser.add_argument("--minutes", type=float, default=8, help="the time allowed (%(default)s)")
    options = parser.parse_args()
    try:
        card = find_card()
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    steps = check(card, 60 * options.minutes, start)
    report = format_report(card, steps)
    print(report)
    unfinished = options.out.with_name(f".{options.out.name}.{os.getpid()}")
    unfinished.write_text(report)
    unfinished.replace(options.out)
    print(f"The report is in {options.out}", file=sys.stderr)
    return int(any(step.failed for step in steps))


if __name__ == "__main__":
    sys.exit(main())
