"""Timing a whole command in a process of its own."""

import os
import subprocess
import sys
import time

SMALL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def whole_command(*words):
    """Its seconds, its peak memory in GB and its output. On one thread the time is CPU time."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    assert not status, words
    alone = os.environ.get("OMP_NUM_THREADS") == "1"
    return usage.ru_utime + usage.ru_stime if alone else time.perf_counter() - began, usage.ru_maxrss / 1e6, output
