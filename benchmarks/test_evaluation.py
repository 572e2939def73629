"""`divid eval` with eight questions on each video, against the same run with one question to an encoding."""

import itertools
import os

import numpy as np
import pytest
import torch

from divid import DividConfig, DividForConditionalGeneration, DividProcessor
from divid.data import Sample, write_samples
from divid.evaluation import evaluate, load_benchmark
from divid.inference import VideoModel
from divid.video.write import write_video
from tests import tiny

VIDEOS, QUESTIONS, FRAMES, SIDE, ANSWER_TOKENS = 2, 8, 16, 128, 12


def small_model(device):
    """The paper's proportions: 256 patches a frame, pooled to 16 and 64 tokens, and every fourth frame a keyframe.

    By the arithmetic of the linear layers, the tower costs 5 times the video's tokens; at the paper's size it is 8.
    """
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    text = tiny.text_config(hidden_size=128, intermediate_size=768, num_hidden_layers=3, **heads)
    tower = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 4, "image_size": SIDE, "patch_size": 8}
    own = {"num_frames": FRAMES, "num_keyframes": FRAMES // 4, "writes_timestamps": True, "frame_token_id": 3}
    config = DividConfig(text_config=text, vision_config=tiny.vision_config(**tower), **own)
    prompts = {"timestamp": "{time:.1f}s", "grounding": "When: {query}?"}  # A token is a byte, so these are short.
    processor = DividProcessor(tiny.tokenizer(), prompts=prompts).match(config)
    model = DividForConditionalGeneration(config).eval()
    model.generation_config.min_new_tokens = ANSWER_TOKENS
    return VideoModel(model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32), processor)


@pytest.mark.filterwarnings("ignore::UserWarning")  # A random model's answers hold no span.
def test_eight_questions_a_video(race, report, device, tmp_path):
    shared, apart = [], []
    for video in range(VIDEOS):
        noise = np.random.default_rng(video).integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)
        write_video(path := tmp_path / f"{video}.mp4", (np.roll(noise, n, 1) for n in range(150)), fps=5)
        for question in range(QUESTIONS):
            asked = {"id": f"{video}_{question}", "query": f"person {question} opens the door", "spans": [[3, 9]]}
            os.link(path, link := tmp_path / f"{asked['id']}.mp4")  # Under a name of its own it is another video.
            shared.append(Sample(video=path, **asked))
            apart.append(Sample(video=link, **asked))
    model, runs = small_model(device), itertools.count()

    def job(name, samples):
        write_samples(file := tmp_path / f"{name}.jsonl", samples)
        options = {"max_new_tokens": ANSWER_TOKENS, "plots": False}
        return lambda: evaluate(load_benchmark(file), tmp_path / f"run{next(runs)}", model, **options)

    best = race({"by video": job("shared", shared), "one at a time": job("apart", apart)}, warm_up=False)
    speedup = best["one at a time"] / best["by video"]
    seconds = {f"{name} (s)": taken for name, taken in best.items()}
    report("Evaluation", {"videos": VIDEOS, "questions a video": QUESTIONS, **seconds, "speed-up": speedup})
    assert speedup >= 4
