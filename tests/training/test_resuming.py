import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import divid
from tests import tiny
from tests.training import runs

# Keyframes drawn at random and dropout make the run depend on the random state too.
CHANGES = ["train.steps=7", "train.save_every=2", "model.selection=importance"]
LORA = ["tune.lora=2", "tune.lora_dropout=0.2"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_step_4():
    passes, backward = iter(range(4 * 3 + 2)), torch.Tensor.backward
    torch.Tensor.backward = lambda *args, **options: die() if next(passes, None) is None else backward(*args, **options)


def die_while_saving_step_6():
    save = torch.save

    def fatal(what, file, **options):
        save(what, file, **options)
        if str(file).endswith("checkpoint-6/optimizer.pt"):
            os.truncate(file, 100)
            die()

    torch.save = fatal


def die_while_publishing_the_model():
    replace = Path.replace
    Path.replace = lambda path, target: die() if Path(target).name == "config.json" else replace(path, target)


@pytest.mark.parametrize(
    ("death", "resumed_from", "extra"),
    [
        (die_in_step_4, 2, []),
        (die_in_step_4, 2, LORA),
        (die_while_saving_step_6, 4, []),
        (die_while_publishing_the_model, 7, []),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(run, launch, tmp_path, capsys, death, resumed_from, extra):
    out, unbroken = tmp_path / "out", run(*CHANGES, *extra, name="unbroken")
    assert launch(*CHANGES, *extra, before=death)[0] == [-signal.SIGKILL]
    assert not (out / "config.json").exists()
    resumed = run(*CHANGES, *extra, "train.workers=1")
    assert f"resuming from {out}/checkpoint-{resumed_from}\n" in capsys.readouterr().err
    runs.assert_same_weights(out, tmp_path / "unbroken", atol=0 if torch.get_num_threads() == 1 else 1e-5)
    assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=1e-5)
    assert [line["step"] for line in runs.log(out)] == list(range(1, 8))
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == ["checkpoint-6", "checkpoint-7"]


def fill_the_disk_after_step_2():
    rename = Path.replace

    def then_full(path, target):
        if Path(target).name == "checkpoint-2":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return rename(path, target)

    Path.replace = then_full


def test_a_full_disk_keeps_the_last_checkpoint(run, launch, reference, tmp_path):
    changes = ["train.save_every=2", "train.keep_checkpoints=1"]
    codes, [error] = launch(*changes, before=fill_the_disk_after_step_2)
    assert codes == [2]
    assert "cannot save step 4" in error
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert not divid.load(tmp_path / "out/checkpoint-2").model.config.writes_timestamps  # Two steps teach no spans.
    run(*changes)
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(run, reference, tmp_path):
    run("train.save_every=2", "train.log_every=2")
    record = json.loads((tmp_path / "out/run.json").read_text())
    (tmp_path / "out/run.json").write_text(json.dumps({key: record[key] for key in ("version", "identity")}))
    os.truncate(tmp_path / "out/checkpoint-4/optimizer.pt", 100)
    with pytest.raises(ValueError, match=r"checkpoint-4: .*optimizer.pt .*remove this checkpoint"):
        run("train.save_every=2")
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    run("train.save_every=3", "train.log_every=1")
    assert [line["step"] for line in runs.log(tmp_path / "out")] == [2, 3, 4]
    assert (tmp_path / "out/checkpoint-3").is_dir()
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)


def test_a_finished_run_is_left_alone_and_another_recipe_is_refused(run, workspace, tmp_path):
    samples = runs.write_rows(tmp_path / "own.jsonl", runs.ROWS[-2:])
    first = run(f"data.train={samples}")
    written = (tmp_path / "out/model.safetensors").stat().st_mtime_ns
    assert run(f"data.train={samples}", "train.log_every=3") == first
    assert (tmp_path / "out/model.safetensors").stat().st_mtime_ns == written
    with pytest.raises(ValueError, match=r"train.learning_rate = 0.01, not 0.5; undo the change"):
        run(f"data.train={samples}", "train.learning_rate=0.5")
    runs.write_rows(samples, runs.ROWS[-1:])
    with pytest.raises(ValueError, match=r"the hash of .*own.jsonl"):
        run(f"data.train={samples}")


def test_a_folder_in_other_use_is_refused(run, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/.lock"), pytest.raises(OSError, match="another run is writing here"):
        run()
    (tmp_path / "out/config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds files that no run wrote"):
        run()
    (tmp_path / "out/run.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match=r"run.json: a run of version 2 needs a newer Divid"):
        run()


def test_a_lora_run_resumes_only_on_the_base_that_it_began_with(run, tmp_path):
    changes = [f"model.name={tiny.save(tmp_path / 'base')}", "tune.lora=2", "train={steps: 2, save_every: 1}"]
    first = run(*changes)
    record = json.loads((tmp_path / "out/run.json").read_text())
    (tmp_path / "out/run.json").write_text(json.dumps({key: record[key] for key in ("version", "identity")}))
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    (tmp_path / "base").rename(tmp_path / "kept")
    tiny.save(tmp_path / "base", seed=1)
    with pytest.raises(ValueError, match="the hash of the base model's weights"):
        run(*changes)
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "kept").rename(tmp_path / "base")
    assert run(*changes)["loss"] == pytest.approx(first["loss"])
