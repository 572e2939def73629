import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import divid
from divid.model.geometry import average_pool as pool
from divid.training import train
from tests.training import runs

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return example


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("name", ["drop_in_trainer.py", "drop_in_loop.py"])
def test_a_drop_in_example_is_short_and_lowers_the_loss(example, workspace, name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 25
    names = example(name, workspace / "model", workspace / "train.jsonl")
    batch = names["collate"](list(names["dataset"]))
    trained = divid.load("runs/drop_in_trainer").model if "trainer" in name else names["model"]
    assert trained(**batch).loss < divid.load(workspace / "model", dtype="float32").model(**batch).loss - 0.01


def test_the_synthetic_detail_shows_in_keyframes_and_not_in_the_temporal_rows(example, tmp_path):
    task = example("synthetic.py")
    task["write_model"](tmp_path / "model")
    model = divid.load(tmp_path / "model", device="cpu").model
    rng, rows = np.random.default_rng(0), {colour: [] for colour in task["TINTS"]}
    for _ in range(400):
        frames, (start, _), colour = task["draw"](rng)
        rows[colour].append(model.connector(model.tower(torch.from_numpy(frames[[start]]).permute(0, 3, 1, 2))))
    features = [torch.cat(parts).detach() for parts in rows.values()]
    pooled = [pool(part, 1)[:, 0] for part in features]
    means, noise = torch.stack([part.mean(0) for part in pooled]), torch.cat(pooled).std(0).norm()
    assert torch.pdist(means).max() < 0.5 * noise
    assert torch.cat(features).std(1).mean(0).norm() > 5 * noise


def test_the_learn_recipe_runs_on_the_synthetic_task(example):
    task = example("synthetic.py")
    task["VIDEOS"].update(train=4, test=2)
    task["make_task"]()
    for name, changes in [("divid", []), ("temporal", task["TEMPORAL_ALONE"])]:
        figures = train(task["RECIPE"], [f"output={name}", "train.steps=3", *changes])
        assert {"eval_mIoU", "eval_ExactMatch"} <= figures.keys()
    assert not any("keyframe_projector" in name for name in runs.weights(Path("temporal")))


def test_the_events_marks_show_only_in_high_resolution_and_follow_their_labels(example):
    task, rng, right = example("events.py"), np.random.default_rng(0), []
    for _ in range(100):
        frames, events, _ = task["draw"](rng)
        patches = frames.mean(3).reshape(-1, 2, 8, 2, 8).swapaxes(2, 3).reshape(-1, 4, 8, 8)
        marks = np.einsum("tpyx,myx->tpm", patches, task["_PATTERNS"]) / 64
        assert np.abs(marks.mean(1)).max() < task["MARK"] / 5  # Only clipping leaves anything in the mean patch.
        for (start, end), said in events.values():
            for words, seen in (task["SHAPES"], marks[start, 0, :2]), (task["TEXTURES"], marks[end - 1, 0, 2:4]):
                axis = np.abs(seen).argmax()
                right.append(words[2 * axis + (seen[axis] < 0)] in said.split())
    assert 0.8 < np.mean(right) < 0.97  # One frame is not always enough.


@pytest.mark.filterwarnings("ignore:.*(start afresh|judge|readable)")
def test_an_ablation_goes_on_from_its_base_and_scores_each_kind_of_question(example, monkeypatch):
    import ablations
    import events

    monkeypatch.setattr(events, "VIDEOS", {"train": 3, "test": 2})
    Path("short.yaml").write_text(events.RECIPE.read_text().replace("steps: 600", "steps: 1"))
    monkeypatch.setattr(ablations, "RECIPE", "short.yaml")
    monkeypatch.setattr(ablations, "BASE", [*ablations.BASE, "train.steps=1"])
    samples = events.make_task()
    ablations.pretrain(0)
    ablations.run("Uniform", 0, samples)
    result = json.loads(ablations.result_file("Uniform", 0).read_text())
    assert result["mean"] == pytest.approx(sum(result[kind] for kind in events.KINDS) / 3)
    config = divid.load(ablations.OUTPUT / "models/selection=uniform,seed=0").model.config
    assert (config.framework, config.selection, config.text_config.num_hidden_layers) == ("divid", "uniform", 4)


def test_the_grpo_recipe_runs_on_the_synthetic_task(example):
    task = example("synthetic.py")
    task["VIDEOS"].update(train=2, test=2)
    model, _ = task["make_task"]()
    rows = runs.write_rows(Path("s.jsonl"), [runs.ROWS[0] | {"video": "runs/synthetic/train/0.mp4", "query": "flash"}])
    changes = [
        f"model.name={model}",
        f"data={{train: {rows}, validation: {rows}}}",
        "train={steps: 1, global_batch: 1}",
    ]
    assert {"eval_mIoU", "reward/iou"} <= train(EXAMPLES / "grpo.yaml", [*changes, "train.device_batch=1"]).keys()
