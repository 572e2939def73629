"""Training a converted VLM, whose tower sees in full only the frames on a shortlist."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import divid
from divid.training.dry_run import describe
from divid.training.job import Job
from divid.training.run import trainer_for
from tests import tiny
from tests.model.test_conversion import make_smolvlm, saved
from tests.training import runs

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("ignore:.*these weights")


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("lazy") / "model", **tiny.LAZY)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["attention_dropout"] = 0.5  # It shows if the frozen tower runs in training mode.
    (folder / "config.json").write_text(json.dumps(config))
    return f"model.name={folder}"


@pytest.mark.parametrize("tune", ["tune.lora=0", "tune.lora=2"])
def test_a_run_of_the_first_release_resumes_on_its_own_conversion(run, tmp_path, tune, monkeypatch):
    saved(make_smolvlm()[0], tmp_path / "vlm")
    changes = [
        f"model.name={tmp_path}/vlm",
        tune,
        "train={steps: 3, save_every: 1, keep_checkpoints: 3}",
    ]
    with monkeypatch.context() as then:
        then.setattr("divid.training.job.CONVERSION", 1)
        run(*changes, name="whole")
    record = json.loads((tmp_path / "whole/run.json").read_text())
    assert not divid.load(tmp_path / "whole").model.config.contextual_keyframes
    shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "out/checkpoint-1")
    (tmp_path / "out/run.json").write_text(json.dumps({"version": 1, "identity": record["identity"]}))
    for _ in range(2):
        run(*changes)
        runs.assert_same_weights(tmp_path / "out", tmp_path / "whole", atol=1e-6)
        record = json.loads((tmp_path / "out/run.json").read_text())
        assert record.pop("result") and record["conversion"] == 1
        (tmp_path / "out/run.json").write_text(json.dumps(record))
        shutil.rmtree(tmp_path / "out/checkpoint-3")
    run(*changes, "train.steps=1", name="new")
    assert divid.load(tmp_path / "new").model.config.joint_keyframes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_no_cache_only_shortlisted_frames_are_seen_in_full_and_the_loss_is_the_same(
    workspace, tmp_path, lazy, precision
):
    def train(cache):
        changes = [lazy, f"data.cache={cache}", f"output={tmp_path / cache}", f"train.precision={precision}"]
        changes += ["train={steps: 1, global_batch: 6, gradient_checkpointing: true}", f"data.validation={samples}"]
        job, seen = Job(workspace / "recipe.yaml", [*changes, f"data.train={samples}"]), []

        def watch(vision, inputs, options, output):
            assert not (vision.training or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled())
            seen.extend(len(frame[0]) == tiny.FRAME_SIZE for frame in options["pixel_values"])

        job.model.tower.vision.register_forward_hook(watch, with_kwargs=True)
        trainer = trainer_for(job)
        job.model.register_forward_hook(lambda *_: in_full.setdefault(cache, sum(seen)) and None)
        return trainer.run()

    samples, in_full = runs.write_rows(tmp_path / "s.jsonl", [runs.ROWS[0] | {"video": f"{workspace}/0.mp4"}]), {}
    on_demand, cached = train("false"), train("true")
    assert in_full == {"false": tiny.LAZY["shortlist"], "true": 6}
    for name in ("loss", "eval_loss", "grad_norm"):
        assert on_demand[name] == pytest.approx(cached[name], rel=1e-5)


@pytest.mark.parametrize("cache", ["true", "false"])
def test_two_ranks_train_a_lora_as_one_does_though_one_has_no_video(run, launch, tmp_path, lazy, cache):
    changes = [lazy, "tune.lora=2", f"data.cache={cache}"]
    run(*changes, name="alone")
    codes, errors = launch(*changes, ranks=2)
    assert codes == [0, 0], errors
    runs.assert_same_weights(tmp_path / "out", tmp_path / "alone", atol=1e-5)


@pytest.mark.parametrize("recipe", ["lora", "examples/lora.yaml"])
def test_the_lora_recipes_fit_a_converted_vlm(workspace, tmp_path, recipe):
    saved(make_smolvlm()[0], tmp_path / "vlm")
    changes = [f"model.name={tmp_path}/vlm", f"data.train={workspace}/train.jsonl", f"output={tmp_path}/out"]
    job = Job(ROOT / recipe if "/" in recipe else recipe, [*changes, "train={steps: 2, workers: 0, device: cpu}"])
    text = describe(job)
    assert "lora: " in text and "routers: " in text and "projectors" not in text
    assert trainer_for(job).run()["step"] == 2
