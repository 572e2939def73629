import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from divid.tempgcap.models import specify
from divid.tempgcap.runner import Runner, Step


def squares(numbers, *, log, stop_at=None):
    """Each result also shows what shared its batch."""
    if stop_at in numbers and not Path(log).with_suffix(".resumed").exists():
        raise KeyboardInterrupt
    with Path(log).open("a") as file:
        file.write(f"{numbers}\n")
    return [np.array([number**2, sum(numbers)]) if number % 2 else [number**2, sum(numbers)] for number in numbers]


def run(folder, numbers, **settings):
    """The results, and the batches that were computed."""
    (log := folder / "log").write_text("")
    with Runner(folder / "cache", batch_size=2) as runner:
        results = runner.run(Step("squaring", squares, {"log": str(log), **settings}), numbers)
    return [list(result) for result in results], log.read_text().splitlines()


def test_only_new_inputs_are_computed_and_each_once(tmp_path):
    assert run(tmp_path, [1, 2, 1, 3]) == ([[1, 3], [4, 3], [1, 3], [9, 3]], ["[1, 2]", "[3]"])
    assert run(tmp_path, [4, 3, 2]) == ([[16, 4], [9, 3], [4, 3]], ["[4]"])
    assert run(tmp_path, [4], stop_at=9)[1] == ["[4]"]  # Other settings are another step.


def test_an_interrupted_step_goes_on_with_the_same_batches(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, list(range(7)), stop_at=4)
    (tmp_path / "log.resumed").touch()
    results, batches = run(tmp_path, list(range(7)), stop_at=4)
    assert batches == ["[4, 5]", "[6]"]
    assert results == run(tmp_path, list(range(7)))[0]


def test_a_damaged_shard_is_computed_again(tmp_path):
    expected = run(tmp_path, list(range(6)))[0]
    shard = sorted(tmp_path.rglob("*.entry"))[1]
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    with pytest.warns(UserWarning, match="damaged"):
        results, batches = run(tmp_path, list(range(6)))
    assert (results, len(batches)) == (expected, 1)


def test_a_worker_that_dies_gives_one_clear_error(tmp_path):
    step = Step("dying", lambda _: os.kill(os.getpid(), signal.SIGKILL), {})
    with (
        pytest.raises(ChildProcessError, match="a worker died in the step dying"),
        Runner(tmp_path, workers=2) as runner,
    ):
        runner.run(step, [1])


def test_a_model_is_known_by_its_content_and_the_first_releases_results_are_kept(tmp_path, models):
    def run(folder, work, **changes):
        spec = specify("text_encoder", str(folder), ["cpu"], "float32", 1)._replace(**changes)
        with Runner(tmp_path / "cache") as runner:
            return runner.run(Step("counting", lambda _, items: work, {}, spec), ["a"])

    folder = Path(models["text_encoder"])
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
    assert run(folder, [1], identity=(stamps, "float32", "cpu")) == run(folder, [2]) == [1]
    first, second = (shutil.copytree(folder, tmp_path / name, copy_function=shutil.copy) for name in "ab")
    (second / "notes.txt").write_text("another model")
    assert (run(first, [3]), run(second, [4])) == ([1], [4])
