"""A step of GRPO whose completions share their video, beside the same step with a copy of it for each completion."""

import copy

import numpy as np
import pytest
import torch

from divid.timing import model_clock
from divid.video.write import write_video
from tests import tiny

trl = pytest.importorskip("trl", reason="needs the trl extra")

from datasets import Dataset  # noqa: E402

from divid import DividConfig, DividForConditionalGeneration, DividProcessor  # noqa: E402
from divid.training.trl import GRPOTrainer  # noqa: E402
from divid.training.trl.grpo import Prompt  # noqa: E402

COMPLETIONS = 8
NEW_TOKENS = 20
QUESTION = "When does a person walk in and sit down?"
LAZY = {"contextual_keyframes": True, "shortlist": 4, "selection": "debiased", "coarse_size": 64}


class Repeating(GRPOTrainer):
    """Gives each completion its own frames, as TRL does with images. It too decodes once and keeps tower features."""

    def _round(self, rows):
        made = super()._round(rows)
        for row, (chat, (clip,)) in enumerate(made._prompts):
            chat[0]["content"][0]["video"] = own = copy.copy(clip)
            made._prompts[row] = Prompt(chat, (own,))
        return made


def build(frames, settings):
    """Random weights, with the default model's grids and a fraction of its width and depth."""
    torch.manual_seed(0)
    text = tiny.text_config(hidden_size=256, intermediate_size=640, num_hidden_layers=4, head_dim=64)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "image_size": 128, "patch_size": 16}
    own = {"num_frames": frames, "num_keyframes": 4, "frame_token_id": 3, **settings}
    config = DividConfig(text_config=text, vision_config=tiny.vision_config(**sizes), **own)
    processor = DividProcessor(tiny.tokenizer(), prompts={"timestamp": "{time:.1f}s"}).match(config)
    model = DividForConditionalGeneration(config)
    model.tower.requires_grad_(False)
    return model, processor


def token_sum(completion_ids, **columns):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


@pytest.mark.parametrize(("name", "settings"), [("the paper's", {}), ("lazy tower", LAZY)])
def test_a_step_of_grpo(device, race, report, small, tmp_path, name, settings):
    frames, on_cpu = 6 if small else 32, device.type == "cpu"
    write_video(tmp_path / "v.mp4", np.random.default_rng(0).integers(0, 256, (frames, 128, 128, 3), np.uint8), fps=1)
    rows = Dataset.from_list([{"video": str(tmp_path / "v.mp4"), "prompt": QUESTION}])
    options = {"num_generations": COMPLETIONS, "per_device_train_batch_size": COMPLETIONS, "max_steps": 1, "beta": 0.04}
    options |= {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
    options |= {"use_cpu": on_cpu, "bf16": not on_cpu, "gradient_checkpointing": False, "logging_steps": 1}
    options |= {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    trainers, norms = {}, {}
    for job, kind in (("shared", GRPOTrainer), ("repeated", Repeating)):
        model, processor = build(frames, settings)
        args = trl.GRPOConfig(tmp_path / job, **options)
        trainers[job] = kind(model, token_sum, args, train_dataset=rows, processing_class=processor)

    def step(job):
        torch.manual_seed(0)
        trainers[job].train()
        norms.setdefault(job, trainers[job].state.log_history[0]["grad_norm"])

    jobs = {job: lambda job=job: step(job) for job in trainers}
    best = race(jobs, clock=model_clock(device), rounds=2, warm_up=not on_cpu)
    row = {"model": name, "frames": frames, "repeated (s)": best["repeated"], "shared (s)": best["shared"]}
    row["speed-up"] = best["repeated"] / best["shared"]
    report(f"A step of GRPO with {COMPLETIONS} completions of {NEW_TOKENS} tokens, and a reference", row)
    assert not on_cpu or norms["shared"] == pytest.approx(norms["repeated"], rel=1e-3)
    assert small or row["speed-up"] >= 2
