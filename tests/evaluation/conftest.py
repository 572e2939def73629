import pytest

from tests.data.command import overriding, run
from tests.data.rows import write_rows
from tests.evaluation.runs import MIXED, stand_in


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture
def mixed(tmp_path):
    """A file with every kind of sample, beside its videos."""
    for seed, name in enumerate("abc"):
        stand_in(tmp_path / f"{name}.mp4", seed)
    return write_rows(tmp_path / "samples.jsonl", *MIXED)


@pytest.fixture
def run_eval(capsys, tiny_model, tmp_path):
    """`divid eval` into `tmp_path / "out"`. Later options override these."""
    usual = {"--model": tiny_model, "--out": tmp_path / "out", "--max-new-tokens": 4, "--device": "cpu"}

    def run_eval(benchmark, *options):
        plots = [] if "--plots" in options else ["--no-plots"]
        return run(capsys, "eval", benchmark, *plots, *overriding(usual, *options))

    return run_eval
