"""`divid score` as a whole command, and how scoring and parsing grow with their input."""

import json
import random
import subprocess
import sys
import time

import pytest

from divid import parse_spans
from divid.evaluation.answers import parse_choice

QUERIES, VIDEOS = 3720, 1334  # The size of Charades-STA's test split.


def charades_like(folder, times):
    """Annotations and raw-text predictions, the slower kind, for `times` the test split's queries and videos."""
    generator = random.Random(0)

    def span():
        return sorted(round(generator.uniform(0, 30), 1) for _ in range(2))

    folder.mkdir()
    numbers = range(QUERIES * times)
    moments = ("V{} {} {}##a person opens the door.\n".format(n % (VIDEOS * times), *span()) for n in numbers)
    rows = (json.dumps({"id": str(n), "text": "From {} to {} seconds.".format(*span())}) + "\n" for n in numbers)
    (folder / "charades_sta_test.txt").write_text("".join(moments))
    (folder / "predictions.jsonl").write_text("".join(rows))
    return folder


def command(folder):
    places = ["--annotations", folder, "--predictions", folder / "predictions.jsonl"]
    subprocess.run([sys.executable, "-m", "divid", "score", "charades_sta", *places], check=True, capture_output=True)


def best_seconds(job, *arguments, rounds=3):
    def once():
        start = time.perf_counter()
        job(*arguments)
        return time.perf_counter() - start

    return min(once() for _ in range(rounds))


def test_the_command_is_quick_and_grows_linearly(benchmark, tmp_path):
    small, large = charades_like(tmp_path / "small", 1), charades_like(tmp_path / "large", 10)
    benchmark.pedantic(command, [small], rounds=3)
    small_s, large_s = benchmark.stats["min"], best_seconds(command, large, rounds=1)
    benchmark.extra_info.update(small_s=small_s, large_s=large_s, growth=large_s / small_s)
    assert small_s < 2
    assert large_s / small_s <= 12


@pytest.mark.parametrize("piece", ["1", "1:", "1,", "[1, ", "1 to ", "start 1 ", "1 minute ", "(A) ", "answer ", " \n"])
def test_parsing_a_model_stuck_in_a_loop_is_linear(benchmark, piece):
    def parse(repeats):
        parse_spans(piece * repeats)
        parse_choice(piece * repeats, ["yes", "no"])

    benchmark.pedantic(parse, [2_000], rounds=3)
    benchmark.extra_info["growth"] = growth = best_seconds(parse, 20_000, rounds=2) / benchmark.stats["min"]
    assert growth < 25  # A quadratic cost would give 100.
