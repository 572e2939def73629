import json
import re
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import divid
from divid.data import read_predictions
from divid.evaluation import grounding_metrics
from divid.model.variants import SELECTIONS
from divid.ops import diagnosis
from divid.training import VideoDataset, collate, train
from divid.training.dry_run import describe
from divid.training.job import Job
from divid.training.model import part_of
from divid.training.run import trainer_for
from tests import tiny
from tests.model import qwen
from tests.training import runs


def changed_parts(workspace, folder):
    before, after = runs.weights(workspace / "model"), runs.weights(folder)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name].to(after[name].dtype), after[name])}


def test_the_trainer_takes_the_steps_of_a_plain_loop(workspace, reference):
    loaded = divid.load(workspace / "model")
    model, dataset = loaded.model.train(), VideoDataset(workspace / "train.jsonl", loaded.processor)
    model.tower.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    trainer = trainer_for(Job(workspace / "recipe.yaml", ["train.device_batch=4"]))
    for indices, line in zip(trainer.get_train_dataloader().batch_sampler, runs.log(reference), strict=True):
        loss = model(**collate([dataset[index] for index in indices])).loss
        loss.backward()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    torch.testing.assert_close(runs.weights(reference), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ([], {"connector", "projectors", "routers", "llm"}),
        (["tune.tower=true"], {"tower", "connector", "projectors", "routers", "llm"}),
        (["tune={llm: false, routers: false}", "train.gradient_checkpointing=true"], {"connector", "projectors"}),
        (["train.precision=bf16", "tune.connector=false"], {"projectors", "routers", "llm"}),
        (
            ["tune={lora: 2, tower: true}", "train.precision=bf16"],
            {"tower", "connector", "projectors", "routers", "llm"},
        ),
    ],
)
def test_only_the_chosen_parts_learn(run, workspace, tmp_path, changes, parts):
    run(*changes, "train.steps=2", f"data.validation={workspace}/train.jsonl")
    assert set(map(part_of, changed_parts(workspace, tmp_path / "out"))) == parts


def test_gradient_checkpointing_runs_layers_again_and_changes_nothing(workspace, reference, tmp_path):
    job = Job(workspace / "recipe.yaml", [f"output={tmp_path}/out", "train.gradient_checkpointing=true"])
    calls = []
    job.model.model.layers[0].mlp.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    trainer_for(job).run()
    assert sum(calls) == 2 * 4 * 4
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)


def test_a_merged_lora_is_the_model_that_was_validated(run, workspace, tmp_path):
    figures = run("tune={lora: 2, connector: false}", f"data.validation={workspace}/train.jsonl", "train.save_every=2")
    adapter = json.loads((tmp_path / "out/checkpoint-4/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] is None  # A name would have been looked up on the hub.
    changed = changed_parts(workspace, tmp_path / "out")
    assert "model.layers.0.mlp.up_proj.weight" in changed
    assert all(re.search(r"_proj\.weight|router|keyframe_projector", name) for name in changed)
    loaded = divid.load(tmp_path / "out")
    loss = loaded.model(**collate(list(VideoDataset(workspace / "train.jsonl", loaded.processor)))).loss
    assert figures["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_run_learns_spans_logs_them_and_ground_reads_them(run, workspace, tmp_path):
    rows = [{"video": f"{n}.mp4", "query": "x", "spans": [span]} for n, span in enumerate([[1, 3], [0, 2]])]
    data = f"{{file: {runs.write_rows(tmp_path / 's.jsonl', rows)}, root: {workspace}}}"
    figures = run(
        f"data={{train: {data}, validation: {data}}}",
        "model={random_weights: true, prompts: {grounding: '{query}?', grounding_answer: '{spans}'}}",
        "model.prompts.span='{start:.0f} to {end:.0f}'",
        "model.text_config.initializer_range=0.1",
        "train={steps: 50, global_batch: 2, device_batch: 2, adam_epsilon: 1e-8, log_every: 25, validate_every: 30}",
        "train={report_to: tensorboard, validate_first: true}",
    )
    validations = {line["step"]: line["eval_mIoU"] for line in runs.log(tmp_path / "out") if "eval_mIoU" in line}
    assert (list(validations), validations[0], figures["eval_mIoU"], figures["eval_R@0.5"]) == (
        [0, 30, 50],
        0,
        100,
        100,
    )
    written = [divid.parse_spans(one.text) for one in read_predictions(tmp_path / "out/validation.jsonl")]
    assert grounding_metrics(written, [row["spans"] for row in rows])["mIoU"] == 100
    answer = divid.load(tmp_path / "out").open(workspace / "1.mp4").ground("x")
    assert (answer.spans, answer.source) == ([(0, 2)], "text")
    [events] = (tmp_path / "out").rglob("events.out.*")
    tags = set(EventAccumulator(str(events)).Reload().Tags()["scalars"])
    assert {"train/loss", "train/tokens_per_second", "train/gate/0", "train/gate/1", "eval/mIoU", "eval/R@0.5"} <= tags


def test_a_setting_is_checked_against_the_new_shape(run):
    figures = run("model={random_weights: true, fusion_every: 3, text_config: {num_hidden_layers: 3}}", "train.steps=1")
    assert [name for name in figures if name.startswith("gate/")] == ["gate/2"]


def test_the_logged_gates_are_the_routers(run):
    figures = run("model={random_weights: true, spatial_gate: 0.2, fusion_every: 2}", "train.steps=1")
    assert figures["gate/1"] == figures["gate"] == pytest.approx(0.2)
    assert "gate/0" not in figures


@pytest.mark.filterwarnings("ignore:.*these weights")
@pytest.mark.parametrize(
    "setting",
    [
        *("framework=full", "framework=slow_fast", "selection=weighted", "selection=debiased", "router=add"),
        *("router=scalar", "branch_lora=2", "fusion=head", "fusion=output", "num_frames=3", "keyframe_grid=2"),
    ],
)
def test_a_variant_is_one_override(run, workspace, tmp_path, setting):
    run(f"model.{setting}", "train.steps=1", "train.device_batch=4", "tune.lora=2")
    name, value = setting.split("=")
    assert str(getattr(divid.load(tmp_path / "out").model.config, name)) == value


def test_a_recipe_imports_a_selection_rule(run, tmp_path):
    (tmp_path / "rule.py").write_text(
        "from divid.model.variants import Selection, register_selection\n"
        "@register_selection('least')\n"
        "class Least(Selection):\n"
        "    calls = []\n"
        "    def rank(self, scores, frames):\n"
        "        self.calls.append(self.layer)\n"
        "        return -scores\n"
    )
    run(f"imports={tmp_path}/rule.py", "model.selection=least", "train.steps=1")
    assert set(SELECTIONS.pop("least").calls) == {0, 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.num_keyframe=3", "did you mean 'model.num_keyframes'"),
        ("model.selection=unifrom", "^override 'model.selection=unifrom': .*choose from top_k, uniform"),
        ("model.llm=a", "either name, or both llm and vision"),
        ("model.text_config.hidden_size=8", "need random_weights"),
        ("model.prompts.grounding=When?", "^override .*needs \\['query'\\]"),
        ("tune={llm: no, routers: no, projectors: no, connector: no}", "no weight of this model would learn"),
        ("train.device_batch=3", r"global_batch \(4\) must be a multiple"),
        ("train.report_to=tensorbord", "did you mean 'tensorboard'"),
        ("imports=gone.py", "gone.py: no such file"),
        ("imports=no_such_module", "no module 'no_such_module'"),
        ("data.train=gone.jsonl", "gone.jsonl: cannot be read"),
        ("train.deepspeed=zero3", "did you mean 'zero2'"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(run, tmp_path, override, message):
    with pytest.raises((ValueError, OSError), match=message):
        run(override)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("module", "override", "extra"),
    [
        ("peft", "tune.lora=2", "train"),
        ("deepspeed", "train.deepspeed=zero2", "deepspeed"),
        ("accelerate", "version=1", "train"),
    ],
)
def test_a_missing_extra_gives_its_command(run, monkeypatch, module, override, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install ".[{extra}]"')):
        run(override)


BAD_ROWS = [
    ({"video": "gone.mp4", "query": "q", "spans": [[0, 1]]}, "gone.mp4: no such file"),
    ({"video": "recipe.yaml", "query": "q", "spans": [[0, 1]]}, "recipe.yaml"),
    ({"video": "0.mp4", "query": "q", "spans": [[3, 1]]}, "ends before it starts"),
    ({"video": "0.mp4", "query": "q", "spans": [[3, 7]]}, "ends after the video, which ends at 6.0 s"),
    ({"video": "0.mp4", "question": "q", "answer": "a" * 9000}, "over the limit of 8,192"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_ROWS)
def test_a_bad_sample_stops_the_run_with_its_line(run, workspace, tmp_path, row, cause):
    samples = runs.write_rows(tmp_path / "s.jsonl", [runs.ROWS[0], row])
    with pytest.raises((ValueError, OSError), match=f"^{samples}:2: .*{cause}") as caught:
        run(f"data.train={{file: {samples}, root: {workspace}}}", "train.workers=1")
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "out/config.json").exists()


def test_skipped_samples_are_counted_once_and_logged(run, workspace, tmp_path, capsys):
    samples = runs.write_rows(tmp_path / "s.jsonl", [runs.ROWS[0], *(row for row, _ in BAD_ROWS)])
    assert run(f"data.train={{file: {samples}, root: {workspace}}}", "data.max_bad_samples=null")["skipped"] == 5
    problems = [json.loads(line)["problem"] for line in (tmp_path / "out/skipped.jsonl").read_text().splitlines()]
    assert sorted(problem.split(": ")[0] for problem in problems) == [f"{samples}:{line}" for line in range(2, 7)]
    assert capsys.readouterr().err.count("warning: skipped") == 5
    runs.write_rows(samples, [BAD_ROWS[0][0]])
    with pytest.raises(ValueError, match="every sample was skipped"):
        run(f"data.train={samples}", "data.max_bad_samples=null", name="none")


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_named_and_not_saved(workspace, tmp_path, what):
    changes = [f"output={tmp_path}/out", "train={global_batch: 1, steps: 6, save_every: 1}"]
    job = Job(workspace / "recipe.yaml", changes)

    def spoil(module, inputs, output):
        if len(output) == 4 and what == "loss":  # the frames of line 3
            return output * torch.nan
        if len(output) == 4 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    job.model.connector.register_forward_hook(spoil)
    with pytest.raises(ValueError, match=rf"the {what} is not finite on {workspace}/train.jsonl:3;"):
        trainer_for(job).run()
    for checkpoint in (tmp_path / "out").glob("checkpoint-*"):
        assert all(weight.isfinite().all() for weight in runs.weights(checkpoint).values())


def test_wrong_kernels_stop_the_run_before_its_first_step(run, tmp_path, monkeypatch):
    monkeypatch.setitem(diagnosis._TOLERANCES, torch.float32, 1e-12)
    with pytest.raises(ValueError, match="kernels are wrong on cpu"):
        run()
    assert not (tmp_path / "out/log.jsonl").exists()


def test_a_dry_run_shows_the_plan_and_writes_nothing(workspace, tmp_path):
    changes = [f"output={tmp_path}/out", "train={steps: null, epochs: 3}", "tune={llm: false, routers: false}"]
    job = Job(workspace / "recipe.yaml", [*changes, f"data.train={{file: {workspace}/train.jsonl, repeat: 2}}"])
    text = describe(job)
    assert "Samples: 16 an epoch, on 4 videos, in 12 items" in text
    assert re.search(r"video +\d+  '0.0s\[4 tokens\]1.0s\[4 tokens\] ... ", text)
    assert re.search(r"LABEL +25  'From 1.0 to 3.0 seconds.<\|im_end\|>'", text)
    assert f"Trainable parameters: {(16 + 1 + 3 * 33) * 32:,} of {job.model.num_parameters():,}" in text
    assert "Global batch: 4 items, 5.3 samples" in text
    assert "Steps: 9 (3.00 epochs)" in text
    assert not (tmp_path / "out").exists()


def test_a_run_too_short_to_teach_spans_leaves_a_model_that_still_grounds(run, workspace, tmp_path, capsys):
    run("train={steps: 3, save_every: 2}", "tune.lora=2")
    assert "does not write spans yet" in capsys.readouterr().err
    answer = divid.load(tmp_path / "out").open(workspace / "0.mp4").ground("a door opens", best_guess=True)
    assert (answer.source, len(answer.spans)) == ("scores", 1)
    saved = [*(tmp_path / "out").glob("[!.]*.*"), *(tmp_path / "out").glob("checkpoint-*/*")]
    assert len({path.stat().st_mode for path in saved}) == 1


def test_a_model_that_is_to_learn_spans_is_told_the_time_of_its_frames(run, workspace, tmp_path):
    qwen.save("qwen2_vl", tmp_path / "qwen")
    rows = f"data.train={{file: {runs.write_rows(tmp_path / 's.jsonl', runs.ROWS[:1])}, root: {workspace}}}"
    run(f"model={{name: {tmp_path / 'qwen'}, keyframe_grid: 6}}", rows, "train={steps: 1, global_batch: 1}")
    trained = divid.load(tmp_path / "out")
    assert "0.5 second" in trained.processor.apply_chat_template(tiny.chat(str(workspace / "0.mp4"), "When?"))
    assert not trained.model.config.writes_timestamps


@pytest.mark.parametrize("lora", [0, 2])
def test_checkpointing_leaves_no_hook_and_changes_no_gradient(run, workspace, tmp_path, lora):
    changes = [f"tune={{lora: {lora}, connector: false}}", "train.steps=1"]
    job = Job(workspace / "recipe.yaml", [*changes, "train.gradient_checkpointing=true"])
    assert not any(module._forward_hooks for module in job.model.model.modules())
    for name in ("true", "false"):
        run(*changes, f"train.gradient_checkpointing={name}", name=name)
    runs.assert_same_weights(tmp_path / "true", tmp_path / "false", atol=1e-6)


def test_a_tilde_in_a_recipe_leads_home(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").symlink_to(workspace)
    paths = ["output=~/run", "data.cache=~/features", "data.train=~/work/train.jsonl", "model.name=~/work/model"]
    train("~/work/recipe.yaml", [*paths, "train.steps=1"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["features", "run", "work"]
