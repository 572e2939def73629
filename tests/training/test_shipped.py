"""The files of train/."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import divid
from divid.recipes.reading import find_file, read_recipe
from divid.training import train
from divid.training.job import Job
from divid.training.model import part_of
from divid.training.recipe import DividRecipe
from divid.training.settings import read_deepspeed
from tests import tiny
from tests.training import runs

ROOT = Path(__file__).parents[2]


def shipped(name, *overrides):
    return read_recipe(find_file(name, ".yaml"), DividRecipe, overrides)


@pytest.mark.parametrize("size", ["1.5b", "7b"])
@pytest.mark.parametrize(("stage", "column"), [(1, (32, 2, 256, 2, 4, 1e-3)), (2, (128, 32, 128, 1, 4, 2e-5))])
def test_the_stages_have_the_values_of_table_20(monkeypatch, size, stage, column):
    monkeypatch.setenv("WORLD_SIZE", "32")
    recipe = shipped(f"stage{stage}_{size}")
    model, t = recipe.model, recipe.train
    own = (model.num_frames, model.num_keyframes, t.global_batch, t.device_batch, t.accumulation(), t.learning_rate)
    assert own == column
    assert (model.temporal_grid, model.keyframe_grid, recipe.data.max_length, recipe.tune.tower) == (4, 8, 8192, False)
    assert (t.schedule, t.warmup, t.weight_decay, t.epochs, t.precision) == ("cosine", 0.03, 0, 1, "bf16")
    assert recipe.data.samples_per_video == 1
    assert recipe.data.max_bad_samples > 0 and t.timeout_s > 1800
    assert read_deepspeed(t.deepspeed)["zero_optimization"]["stage"] == 2
    assert stage == 1 or model.name == shipped(f"stage1_{size}").output


@pytest.mark.filterwarnings("ignore:.*these weights")
def test_the_stages_and_the_fine_tune_run_one_after_another(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.Qwen2ForCausalLM(tiny.text_config()).save_pretrained("llm")
    tiny.tokenizer().save_pretrained("llm")
    transformers.SiglipVisionModel(tiny.vision_config()).save_pretrained("vision")
    Path("data/tempgcap").mkdir(parents=True)
    rows = [row | {"video": str(workspace / row["video"])} for row in runs.ROWS[:6]]
    files = {"llava_pretrain": 5, "webvid": 4, "tempgcap/samples": 1, "llava_video": 4, "deve_qa": 2}
    for name, row in (files | dict.fromkeys(["didemo", "activitynet_captions", "charades_sta"], 0)).items():
        runs.write_rows(Path(f"data/{name}.jsonl"), [rows[row]])
    small = [
        "model.keyframe_grid=4",
        "train={deepspeed: null, global_batch: 2, workers: 0, device: cpu, report_to: []}",
    ]

    train("stage1_7b", [*small, "model={llm: llm, vision: vision}", "train.epochs=3"])
    llm, first = runs.weights(Path("llm")), runs.weights(Path("runs/stage1_7b"))
    assert all(torch.equal(first[name], weight.bfloat16()) for name, weight in llm.items())
    assert not any(weight.any() for name, weight in first.items() if part_of(name) == "routers")
    assert not torch.equal(first["model.layers.0.keyframe_projector.weight"], torch.eye(32).bfloat16())
    assert train("stage2_7b", small)["step"] == (1 + 3 + 3 + 1 + 1 + 1) / 2
    train("charades_sta.yaml", small)
    config = divid.load("runs/charades_sta").model.config
    assert (config.num_frames, config.num_keyframes, config.writes_timestamps) == (128, 32, False)


@pytest.mark.parametrize("name", ["lora", ROOT / "examples/lora.yaml"])
def test_the_lora_recipes_need_only_samples(workspace, tmp_path, name):
    with pytest.raises(ValueError, match=r"data.train is missing; add it to the recipe, or pass data.train="):
        shipped(name)
    given = [f"data.train={workspace}/train.jsonl", f"model.name={workspace}/model", f"output={tmp_path}"]
    assert train(name, [*given, "train.steps=2"])["step"] == 2


@pytest.mark.parametrize("framework", ["divid", "full", "slow_fast"])
def test_stage_2_leaves_every_framework_the_same_room_for_text(workspace, tmp_path, framework):
    rows = runs.write_rows(tmp_path / "s.jsonl", runs.ROWS[-1:])
    model = f"model={{name: {workspace}/model, random_weights: true, vision_config: {{patch_size: 2}}}}"
    changes = [model, f"model.framework={framework}", "model.text_config={max_position_embeddings: 32768}"]
    job = Job("stage2_7b", [*changes, f"data.train={rows}", "train={deepspeed: null, device: cpu}"])
    video_rows = {"divid": 128 * 16, "full": 128 * 64, "slow_fast": 128 * 16 + 32 * 64}[framework]
    assert job.max_length - video_rows == 8192 - 128 * 16


def test_an_unknown_name_suggests_a_recipe():
    with pytest.raises(FileNotFoundError, match="did you mean 'stage2_7b'"):
        train("stage2-7b.yaml")


def test_the_slurm_script_gives_each_node_its_place(tmp_path):
    """Slurm cannot run here, so three short scripts stand in for its commands and for torchrun."""
    commands = {
        "scontrol": "echo node7; echo node8",
        "srun": 'shift 3; for SLURM_NODEID in 0 1; do export SLURM_NODEID; "$@"; done',
        "torchrun": "printf '%s|' \"$@\"; echo",
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node[7-8]", "JOB_NUM_NODES": "2", "JOB_ID": "50123", "CPUS_PER_TASK": "4"}
    environment = {f"SLURM_{key}": value for key, value in slurm.items()} | {"PATH": f"{tmp_path}:{os.defpath}"}
    assert "\n#SBATCH --time=" in (ROOT / "train/slurm.sh").read_text()
    command = ["train/slurm.sh", "stage2_7b", "output=a b"]
    printed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [
        f"--nnodes|2|--node-rank|{node}|--master-addr|node7|--master-port|20123|--nproc-per-node|gpu|"
        "-m|divid|train|stage2_7b|output=a b|"
        for node in (0, 1)
    ]
