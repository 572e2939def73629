"""What can be tried of scripts/gpu_check.py without a GPU."""

import os
import subprocess
import sys
import time

import pytest

from scripts import gpu_check

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def soon():
    return time.monotonic() + 300


def test_with_no_gpu_it_says_so_and_writes_no_report(tmp_path):
    command = [sys.executable, gpu_check.__file__, "--out", tmp_path / "report.md"]
    result = subprocess.run(command, env=os.environ | NO_GPU, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("gpu-check: no GPU to check: torch")
    assert not any(tmp_path.iterdir())


def test_a_gpu_test_that_cannot_run_is_a_failure():
    step = gpu_check.run_tests("tests/cuda/test_kernels.py -m gpu -k text_alone", soon(), **NO_GPU)
    assert step.failed
    assert "needs a CUDA device" in step.output


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("import no_such_package", gpu_check.NOT_RUN),
        ("def test_a(): import no_such_package\ndef test_b(): pass", gpu_check.PASSED),
        ("def test_a(): import divid.no_such_module", gpu_check.FAILED),
    ],
)
def test_only_a_missing_optional_package_excuses_a_test(tmp_path, source, outcome):
    (tmp_path / "test_it.py").write_text(source)
    step = gpu_check.run_tests(str(tmp_path), soon(), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert step.outcome == outcome, step.output
    assert step.failed or "needs no_such_package" in step.output


def test_a_step_that_hangs_is_stopped_and_keeps_its_output(monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_S", 0.5)
    step = gpu_check.run("hang", ["sh", "-c", "trap '' INT; echo so far; sleep 600"], time.monotonic() + 2)
    assert (step.outcome, step.output) == (gpu_check.OUT_OF_TIME, "so far\n")


@pytest.mark.parametrize(
    ("script", "outcome", "reason"),
    [
        (None, gpu_check.NOT_RUN, "neither on PATH"),
        ("echo 'Device not supported'; exit 1", gpu_check.NOT_RUN, "Device not supported"),
        ('case "$*" in *layouts*) echo "Invalid read"; exit 1;; esac', gpu_check.FAILED, "Invalid read"),
    ],
)
def test_a_sanitizer_that_cannot_run_is_told_from_one_that_finds_a_fault(
    tmp_path, monkeypatch, script, outcome, reason
):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    step = gpu_check.sanitize("memcheck", soon())
    assert step.outcome == outcome
    assert reason in gpu_check.format_report(gpu_check.Card("Card", "8.0", "none"), [step])


def test_the_report_has_the_card_the_verdict_the_tables_and_the_faults():
    card, table = gpu_check.Card("Some card", "8.0", "108 multiprocessors"), "| a |\n| --- |\n| 1 |\n"
    timed = gpu_check.Step("timed", gpu_check.CUT_SHORT, 1, f"..\n### Speed\n\n{table}\n2 passed in 1s\n")
    broken = gpu_check.Step("broken", gpu_check.FAILED, 1, "E assert 1 == 2\n1 failed in 1s\n")
    assert gpu_check.format_report(card, [timed]).startswith("# Divid on Some card: passed")
    report = gpu_check.format_report(card, [timed, broken])
    assert report.startswith("# Divid on Some card: FAILED")
    assert f"## Speed\n\n{table}" in report
    assert "E assert 1 == 2" in report
