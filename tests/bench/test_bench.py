"""`divid bench`, and the page that is made from the benchmarks' results."""

import json
import os
import re
import time
import warnings
from functools import partial

import pytest
import torch

from benchmarks import publish
from divid.bench import operators, rates
from divid.bench.command import measure
from divid.bench.llm import IN_INT8, MODELS
from divid.bench.operators import Divid, compare
from divid.bench.setting import Setting
from divid.bench.shapes import videos_of
from divid.timing import race, undisturbed
from tests.data.command import run

SMALL = ("--heads", 2, "--kv-heads", 1, "--head-dim", 16, "--frames", 3, "--device", "cpu")


@pytest.fixture(autouse=True)
def small_yardstick(monkeypatch):
    monkeypatch.setitem(operators._MM_SIZE, "cpu", 64)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 256}
    monkeypatch.setattr(rates, "SHAPE", sizes | {"num_attention_heads": 2, "num_key_value_heads": 1})
    monkeypatch.setattr(rates, "_STREAMED_BYTES", 2**20)


def test_json_is_one_object_a_line_for_the_users_own_sizes(capsys):
    rows = [json.loads(line) for line in run(capsys, "bench", *SMALL, "--json").out.splitlines()]
    passes = ["prefill", "decode, 1 at once"] * 2 + ["decode, 8 at once"]
    names = [row.get("shape") or row.get("model") or row["pass"] for row in rows]
    assert names == [*videos_of(), *MODELS, *IN_INT8, *passes]
    for row in rows:
        assert [row["setting"][name] for name in ("heads", "kv_heads", "head_dim", "frames")] == [2, 1, 16, 3]
        if row["table"] == "kernels":
            assert row["speed-up"] == pytest.approx(row["rival (ms)"] / row["Divid (ms)"])


def test_the_table_names_its_setting_its_rivals_and_what_is_scaled(capsys):
    out = run(capsys, "bench", *SMALL, "--only", "model", "--dtype", "bfloat16").out
    assert all(words in out for words in ("dtype: bfloat16", "| Full ", "| Slow-Fast ", "scaled up"))
    assert "rival (ms)" not in out


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--heads", 7, "multiple of kv_heads (2)"),
        ("--frames", 0, "frames is 0"),
        ("--frames", 10**7, "GB of memory"),
        ("--head-dim", 24, "head_dim 24 has no CPU kernel"),
        ("--dtype", "int8", "choose from float32"),
        ("--only", "tower", "choose from kernels, model, rates"),
    ],
)
def test_what_cannot_be_timed_is_refused_at_once(capsys, option, value, cause):
    result = run(capsys, "bench", "--device", "cpu", option, value)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


@pytest.mark.parametrize("fault", [1.01, torch.nan])
@pytest.mark.parametrize("operator", ["frame_scores", "select_keyframes", "dual_attention"])
def test_a_wrong_result_is_never_timed(monkeypatch, operator, fault):
    right = getattr(Divid, operator)
    monkeypatch.setattr(Divid, operator, lambda *arguments: right(*arguments) * fault)
    with pytest.raises(ArithmeticError, match="the results differ"):
        compare("layer", "prompt", Setting.of("cpu", heads=2, head_dim=16, frames=3))


def test_a_core_that_is_taken_from_several_threads_gets_a_warning():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.warns(UserWarning, match="prompt had its core for only"), undisturbed("prompt", torch.device("cpu")):
        time.sleep(0.05)
    torch.set_num_threads(threads)


def test_the_page_and_the_chart_say_what_the_data_says(tmp_path):
    (page, *_), machines = (pages := [path.read_text() for path in publish.PAGES]), publish.read_machines()
    assert pages == [publish.filled(one, machines) for one in pages], "run: python -m benchmarks.publish"
    placed = {title for one in pages for _, title, _ in publish.PLACE.findall(one)}
    assert {title for tables in machines.values() for title in tables} <= placed
    assert "\n|" not in publish.PLACE.sub("", page.partition("\n## The shapes")[0]), "a table was typed by hand"

    pytest.importorskip("matplotlib")
    publish.draw(machines, tmp_path / "chart.svg")
    ours, fresh = (re.findall(r">([\d.]+x)<", path.read_text()) for path in (publish.CHART, tmp_path / "chart.svg"))
    assert ours == fresh != []


def test_a_disturbed_time_is_measured_again_and_times_that_never_agree_get_a_warning():
    def best(*times):
        return race({"ours": partial(next, iter(times))}, lambda job: job(), rounds=1, warm_up=False, confirm="prompt")

    with warnings.catch_warnings(action="error"):
        assert best(4.6, 1.1, 1.0) == {"ours": 1.0}
    with pytest.warns(UserWarning, match="prompt: its times vary too much"):
        best(1, 2, 3, 4, 5, 6)


def test_more_threads_than_free_cores_are_not_timed():
    threads = torch.get_num_threads()
    torch.set_num_threads(2 * os.cpu_count())
    try:
        with pytest.warns(UserWarning, match="so one thread is timed"):
            measure(setting := Setting.of("cpu", frames=3))
        assert setting.describe()["threads"] == 1
    finally:
        torch.set_num_threads(threads)
