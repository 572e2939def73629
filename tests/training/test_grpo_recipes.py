"""`divid train` with a grpo section."""

import json
import shutil
import sys

import pytest
import torch

import divid
from divid.training import train
from divid.training.dry_run import describe
from divid.training.job import Job
from tests import tiny
from tests.model import qwen
from tests.training import runs

REWARD = """
def token_sum(completion_ids, id, **columns):
    assert "cut" not in id and len(id) == len(completion_ids)
    return [sum(tokens) % 7 for tokens in completion_ids]
"""
LORA = ["tune.lora=2"]


@pytest.fixture(scope="module")
def grpo(workspace):
    """A random model writes no spans, so it also gets a reward that tells any completions apart."""
    (workspace / "rewards.py").write_text(REWARD)
    rewards = f"{{iou: 1, '{workspace}/rewards.py:token_sum': 0.5}}"
    return [f"grpo={{generations: 3, max_new_tokens: 4, beta: 0.1, rewards: {rewards}}}", "train.steps=3"]


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    return f"model.name={tiny.save(tmp_path_factory.mktemp('lazy') / 'model', **tiny.LAZY)}"


@pytest.mark.parametrize("tune", [[], LORA])
def test_a_run_resumes_to_the_same_weights_with_any_size_of_pass(run, workspace, grpo, tmp_path, tune):
    changes = [*grpo, *tune, "train={save_every: 2, gradient_checkpointing: true}"]
    figures = run(*changes, name="whole")
    first, *_, last = runs.log(tmp_path / "whole")
    assert first["kl"] < 1e-9 < 1e-6 < last["kl"]
    assert figures["reward"] == pytest.approx(0.5 * figures[f"reward/{workspace}/rewards.py:token_sum"], rel=1e-5)
    assert figures["tokens_per_second"] > 0 and 0 < figures["gate"] < 1

    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "out/checkpoint-2")
    record = json.loads((tmp_path / "whole/run.json").read_text())
    (tmp_path / "out/run.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"result"}}))
    run(*changes, "train.device_batch=2")
    runs.assert_same_weights(tmp_path / "out", tmp_path / "whole", atol=1e-5)
    assert [line["step"] for line in runs.log(tmp_path / "out")] == [1, 2, 3]

    trained, before = (divid.load(folder).model for folder in (tmp_path / "out", workspace / "model"))
    name = "model.layers.0.mlp.down_proj.weight"
    assert (trained.state_dict()[name] - before.state_dict()[name]).abs().max() > 1e-3
    assert not trained.config.writes_timestamps and trained.config.text_config.pad_token_id is None
    assert trained.generation_config.to_diff_dict() == before.generation_config.to_diff_dict()
    with pytest.raises(ValueError, match="was made with a grpo section; choose another output"):
        run()


def test_a_lazy_tower_learns_the_same_with_the_cache_as_without(run, grpo, lazy, tmp_path):
    changes = [*grpo, lazy, "train.steps=2"]
    run(*changes, "data.cache=false", name="on demand")
    run(*changes, "train.workers=1")
    runs.assert_same_weights(tmp_path / "out", tmp_path / "on demand", atol=1e-4)
    run(*changes, "data.cache=false", "train={precision: bf16, steps: 1}", name="bf16")
    assert runs.log(tmp_path / "bf16")[0]["kl"] < 1e-6


def test_qwen_vl_learns_the_same_with_the_cache_as_without(run, grpo, tmp_path):
    qwen.save("qwen3_vl", tmp_path / "vlm")
    changes = [*grpo, f"model={{name: {tmp_path / 'vlm'}, keyframe_grid: 6, shortlist: 2}}", *LORA, "train.steps=2"]
    run(*changes, "data.cache=false", name="on demand")
    assert run(*changes)["kl"] > 0
    runs.assert_same_weights(tmp_path / "out", tmp_path / "on demand", atol=1e-4)


def test_a_bad_sample_is_left_out_of_rewards_and_loss(run, workspace, grpo, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(b"no video")
    rows = [runs.ROWS[0] | {"video": str(workspace / "0.mp4")}, runs.ROWS[0] | {"id": "cut", "video": "cut.mp4"}]
    changes = [*grpo, f"data.train={runs.write_rows(tmp_path / 's.jsonl', rows)}", "train={steps: 2, global_batch: 1}"]
    with pytest.raises(ValueError, match=r"s.jsonl:2: .*cut.mp4"):
        run(*changes, name="stopped")
    assert run(*changes, "data.max_bad_samples=null")["skipped"] == 1
    bad, good = sorted(runs.log(tmp_path / "out"), key=lambda line: "reward" in line)
    assert "reward" not in bad and bad["grad_norm"] == 0 < good["grad_norm"]


@pytest.mark.parametrize("engine", [["train.deepspeed=zero2"], LORA])
def test_two_processes_train_together(launch, workspace, grpo, tmp_path, engine):
    codes, errors = launch(*grpo, *engine, "train.steps=2", ranks=2)
    assert codes == [0, 0], errors
    assert ("engine: DDP" if engine == LORA else "engine: DeepSpeed ZeRO-2") in errors[0]
    first, last = runs.log(tmp_path / "out")
    assert first["kl"] < 1e-9 < 1e-6 < last["kl"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("grpo.rewards={oiu: 1}", "unknown reward 'oiu'; choose from iou, format"),
        ("grpo.rewards={'json:nothing': 1}", "json has no function 'nothing'"),
        ("grpo.rewards={iou: 0}", "no reward has a weight"),
        ("grpo.generations=1", "grpo.generations is 1"),
        ("grpo.betta=1", "did you mean 'grpo.beta'"),
        ("grpo.beta=0", "it has captioning samples, and the rewards iou and format judge spans alone"),
        ("data.samples_per_video=2", "set samples_per_video to 1"),
        ("tune={lora: 2, lora_dropout: 0.1}", "set lora_dropout to 0"),
    ],
)
def test_a_wrong_recipe_is_refused(run, change, message):
    with pytest.raises(ValueError, match=message):
        run("grpo={}", change)


def test_only_grpo_needs_trl_and_it_takes_no_other_runs_folder(run, monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "trl", None)
        with pytest.raises(ModuleNotFoundError, match=r'needs trl.*pip install "\.\[trl\]"'):
            run("grpo={}")
        assert run("train.steps=1")["step"] == 1
    with pytest.raises(ValueError, match="was made without a grpo section"):
        run("grpo={}", "train.steps=1")


@pytest.mark.parametrize("name", ["grpo", "charades_sta_grpo"])
def test_the_shipped_recipes_run(workspace, tmp_path, name):
    rows = runs.write_rows(tmp_path / "s.jsonl", [runs.ROWS[0] | {"video": str(workspace / "0.mp4")}])
    given = [f"data={{train: {rows}, validation: {rows}}}", f"output={tmp_path}/out", "grpo.max_new_tokens=3"]
    given += [f"model={{name: {workspace}/model, keyframe_grid: 4}}"]
    given += ["train={steps: 1, deepspeed: null, global_batch: 2, workers: 0, device: cpu, report_to: []}"]
    assert "GRPO: 8 completions an item" in describe(Job(name, given))
    assert {"reward/iou", "reward/format", "kl", "eval_mIoU"} <= train(name, given).keys()
    assert all(torch.isfinite(weight).all() for weight in runs.weights(tmp_path / "out").values())
