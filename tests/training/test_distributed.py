import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from divid.training.batches import Batches
from divid.training.job import Job
from tests.training import runs

ROOT = Path(__file__).parents[2]


@pytest.fixture
def zero2(tmp_path):
    """The shipped settings, with buckets so small that a pass fills several."""
    settings = json.loads((ROOT / "train/zero2.json").read_text())
    settings["zero_optimization"] |= {"reduce_bucket_size": 4000, "allgather_bucket_size": 4000}
    (tmp_path / "zero2.json").write_text(json.dumps(settings))
    return f"train.deepspeed={tmp_path / 'zero2.json'}"


def test_the_ranks_of_these_tests_get_unequal_labels_and_text_beside_video(workspace):
    dataset = Job(workspace / "recipe.yaml").dataset
    first, second = (Batches(items=len(dataset), size=1, passes=8, seed=0, rank=r, processes=2) for r in range(2))
    pairs = [(dataset[a], dataset[b]) for [a], [b] in zip(first, second, strict=True)]
    assert any((a.frames is None) != (b.frames is None) for a, b in pairs)
    labels = [[sum(x != -100 for tokens in item.sequences for x in tokens.labels) for item in pair] for pair in pairs]
    assert any(a > 3 * b or b > 3 * a for a, b in labels)


def test_zero_2_under_torchrun_ends_with_the_weights_of_one_process(workspace, reference, tmp_path, zero2):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PROCESSES": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PATH": path}
    command = [ROOT / "train/one_node.sh", workspace / "recipe.yaml", f"output={tmp_path / 'out'}", zero2, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "engine: DeepSpeed ZeRO-2, 2 x cpu" in done.stderr
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)
    assert json.loads(done.stdout)["loss"] == pytest.approx(runs.log(reference)[-1]["loss"], rel=1e-5)
    moved = runs.weights(reference)["lm_head.weight"] - runs.weights(workspace / "model")["lm_head.weight"]
    assert moved.abs().max() > 1e-2


@pytest.mark.parametrize("engine", ["DDP", "DeepSpeed ZeRO-2"])
def test_two_ranks_with_a_learning_tower_train_and_validate_as_one(run, launch, workspace, tmp_path, zero2, engine):
    changes = ["tune.tower=true", "train.gradient_checkpointing=true", f"data.validation={workspace}/train.jsonl"]
    alone = run(*changes, name="alone")
    codes, errors = launch(*changes, *[zero2] * (engine != "DDP"), ranks=2)
    assert codes == [0, 0], errors
    assert f"engine: {engine}, 2 x cpu" in errors[0]
    assert "step 1/4" not in errors[1]
    runs.assert_same_weights(tmp_path / "out", tmp_path / "alone", atol=1e-5)
    together = json.loads((tmp_path / "out/run.json").read_text())["result"]
    for name in ("eval_loss", "eval_mIoU", "gate/0", "gate/1", "grad_norm"):
        assert together[name] == pytest.approx(alone[name], rel=1e-4)


def die_while_saving_step_4():
    save = torch.save

    def fatal(what, file, **options):
        save(what, file, **options)
        if "checkpoint-4" in str(file) and "optim_states" in str(file):
            os.truncate(file, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = fatal


@pytest.mark.parametrize("changes", [[], ["tune.lora=2", "train.precision=bf16"]], ids=["float32", "lora-bfloat16"])
def test_zero_2_killed_while_saving_resumes_to_the_same_weights(launch, tmp_path, zero2, changes):
    changes = [zero2, "train.save_every=2", *changes]
    codes, errors = launch(*changes, name="unbroken", ranks=2)
    assert codes == [0, 0], errors
    assert -signal.SIGKILL in launch(*changes, ranks=2, before=die_while_saving_step_4)[0]
    codes, errors = launch(*changes, ranks=2)
    assert codes == [0, 0], errors
    assert "checkpoint-2" in errors[0]
    runs.assert_same_weights(tmp_path / "out", tmp_path / "unbroken")


def test_a_rank_whose_samples_are_all_skipped_does_not_hang_the_other(run, launch, workspace, tmp_path, zero2):
    rows = [*runs.ROWS[:3], *({"video": f"gone-{n}.mp4", "query": "q", "spans": [[0, 1]]} for n in range(2))]
    data = f"data.train={{file: {runs.write_rows(tmp_path / 'some.jsonl', rows)}, root: {workspace}}}"
    run(data, "data.max_bad_samples=null", name="alone")
    codes, errors = launch(data, "data.max_bad_samples=null", zero2, ranks=2)
    assert codes == [0, 0], errors
    assert runs.log(tmp_path / "out")[-1]["skipped"] == 2
    runs.assert_same_weights(tmp_path / "out", tmp_path / "alone", atol=1e-5)


def spoil_the_loss_of_rank_1():
    if os.environ["RANK"] == "1":
        loss = torch.nn.functional.cross_entropy
        torch.nn.functional.cross_entropy = lambda *args, **options: loss(*args, **options) * torch.inf


def test_a_loss_that_is_not_finite_on_one_rank_stops_both(launch, zero2):
    codes, errors = launch(zero2, ranks=2, before=spoil_the_loss_of_rank_1)
    assert codes == [2, 2], errors
    assert all("step 1: the loss is not finite on" in error and "train.jsonl:" in error for error in errors)


def test_deepspeed_needs_no_launcher_for_one_process(launch, reference, tmp_path, zero2):
    codes, errors = launch(zero2)
    assert codes == [0], errors
    assert "engine: DeepSpeed ZeRO-2, 1 x cpu" in errors[0]
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage 3 is not supported; use stage 2"),
        ({"optimizer": {"type": "AdamW"}}, "remove 'optimizer'"),
        ({"fp16": {"enabled": True}}, "remove 'fp16'"),
        ([], "must be a JSON object"),
    ],
)
def test_deepspeed_settings_that_are_not_tested_are_refused(run, tmp_path, settings, message):
    (tmp_path / "bad.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        run(f"train.deepspeed={tmp_path / 'bad.json'}")
