"""What training gains from sharing a video's tokens, and from the feature cache, with the default model."""

import numpy as np
import pytest
import torch

from divid.data import Sample, to_messages, write_samples
from divid.model.loading import load_pretrained
from divid.model.prompt import pad
from divid.training.job import Job
from divid.training.run import trainer_for
from divid.video.write import write_video

pytest.importorskip("peft", reason="needs the train extra")

QUESTIONS = 8
FEW_LAYERS = 6
FEW_FRAMES = 4


def questions(video, count):
    query = "a person in a {} coat walks in and sits down at the table".format
    colours = ["red", "green", "blue", "black", "white", "grey", "brown", "yellow"][:count]
    return [Sample(id=f"{video}-{c}", video=video, query=query(c), spans=[[i, i + 2.5]]) for i, c in enumerate(colours)]


def test_questions_on_one_video(device, race, report):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model, processor = load_pretrained(dtype=dtype)
    if device.type == "cpu":
        model.model.layers = model.model.layers[:FEW_LAYERS]
        model.model.layers[-1].is_last = True
    model.to(device).train()
    # Only the layers and the connector learn: a dense gradient of the vocabulary in each pass would slow the rival.
    for frozen in (model.tower, model.lm_head, model.model.embed_tokens):
        frozen.requires_grad_(False)
    frames = model.config.num_frames
    features = torch.randn(frames, model.tower.grid**2, model.tower.width, device=device, dtype=dtype)
    dialogues = [to_messages(sample, processor.prompts) for sample in questions("v.mp4", QUESTIONS)]
    sequences = [
        processor.builder.conversation(dialogue, np.arange(frames, dtype=float).tolist()) for dialogue in dialogues
    ]
    labels = sum(label != -100 for tokens in sequences for label in tokens.labels)
    gradients = {}

    def step(name, batches):
        model.zero_grad()
        for batch in batches:
            model(**pad(batch, [0] * len(batch), 0), tower_features=features, num_items_in_batch=labels).loss.backward()
        gradients[name] = [weight.grad for weight in model.parameters() if weight.requires_grad]

    jobs = {"shared": lambda: step("shared", [sequences]), "apart": lambda: step("apart", [[s] for s in sequences])}
    best = race(jobs, **({"rounds": 5} if device.type == "cuda" else {"rounds": 1, "warm_up": False}))
    shared, apart = (torch.cat([part.float().flatten() for part in gradients[name]]) for name in jobs)
    error = float((shared - apart).norm() / apart.norm())
    row = {
        "layers": len(model.model.layers),
        "frames": frames,
        "apart (s)": best["apart"],
        "shared (s)": best["shared"],
    }
    row |= {"speed-up": best["apart"] / best["shared"], "relative difference of the gradients": f"{error:.0e}"}
    report(f"Forward and backward for {QUESTIONS} questions on one video", row)
    assert error < (1e-4 if dtype == torch.float32 else 0.1)
    assert row["speed-up"] >= 3


def test_second_epoch(device, race, report, tmp_path):
    frames, samples = 32 if device.type == "cuda" else FEW_FRAMES, []
    for index in range(2):
        texture = np.random.default_rng(index).integers(0, 256, (36, 64, 3), np.uint8).repeat(10, 0).repeat(10, 1)
        write_video(tmp_path / f"{index}.mp4", (np.roll(texture, shift, 1) for shift in range(100)), fps=10)
        samples += questions(f"{index}.mp4", 1)
    write_samples(tmp_path / "samples.jsonl", samples)
    changes = [f"output={tmp_path}/out", f"data.train={tmp_path}/samples.jsonl", f"data.cache={tmp_path}/cache"]
    changes += [f"model.num_frames={frames}", f"model.num_keyframes={frames // 4}"]
    job = Job("lora", [*changes, "train={epochs: 1, global_batch: 1, workers: 0, save_every: 0}"])

    def epoch():
        trainer_for(job).train()

    best = race({"second": epoch, "first": epoch}, rounds=1, warm_up=False)  # A rival runs before ours.
    row = {"videos": 2, "frames": frames, "first (s)": best["first"], "second (s)": best["second"]}
    row["speed-up"] = best["first"] / best["second"]
    report("Epochs of the lora recipe, the second from the feature cache", row)
    assert row["speed-up"] >= 3
