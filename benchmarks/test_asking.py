"""`open().ask()` end to end on a GPU, with CUDA graphs and without. Weights are random, and frames are an array.

With `--small` it also runs on a CPU, where a recording stands in for the graph.
"""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from divid import DividConfig, DividProcessor
from divid.bench.models import LAYERS, TOWER_LAYERS, build, config_of
from divid.inference import VideoModel
from divid.model.conversion import conversion_settings
from divid.model.generation import graphs
from divid.timing import wall_clock
from tests import tiny
from tests.model.test_graphs import record

MODELS = {"1.5B": {}, "256M, lazy": None, "1.5B, Full": {"framework": "full"}, "1.5B, lazy": {"shortlist": 32}}
QUESTIONS = ["What happens in this video?", "Who comes in after the dog?", "What does the sign say?", "Why?"]


def default_model(processor, small):
    """The shape of SmolVLM2-256M, with the settings that its conversion gets."""
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49280}
    tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    return DividConfig(
        text_config=tiny.text_config("llama", **heads, **({"hidden_size": 36} if small else text)),
        vision_config=tiny.vision_config("smolvlm_vision", image_size=512, patch_size=16, **({} if small else tower)),
        connector="linear",
        pixel_shuffle=4,
        frame_token_id=3,
        **processor.prompt_settings(),
        **conversion_settings({}) | ({"num_frames": 3, "num_keyframes": 2, "shortlist": 2} if small else {}),
    )


def load(name, setting, small):
    processor = DividProcessor(tiny.tokenizer(), prompts={"timestamp": "{time:.1f}s"})
    if MODELS[name] is None:
        config = default_model(processor, small)
    else:
        depths = (2, 0) if small else (LAYERS, TOWER_LAYERS)
        tower = {"vision_config": tiny.vision_config(image_size=32)} if small else {}
        config = config_of(setting, *depths, frame_token_id=3, **tower, **MODELS[name])
    model = build(config, setting)
    model.generation_config = GenerationConfig(eos_token_id=2, pad_token_id=0)
    return VideoModel(model, processor.match(config))


def logits_of(ask):
    """Those of each step of an answer whose tokens are dictated, since rounding may break a near tie."""
    seen = []

    def dictate(input_ids, scores):
        seen.append(scores[0, 3:].float().clone())  # Without the end of the text, which is forbidden.
        scores = torch.full_like(scores, -torch.inf)
        scores[:, 10 + len(seen)] = 0
        return scores

    ask(logits_processor=[dictate])
    return torch.stack(seen)


@pytest.mark.filterwarnings("error:.*(back end|without a CUDA graph)")
@pytest.mark.parametrize("name", MODELS)
def test_asking(name, setting, small, report, monkeypatch):
    if not (setting.on_gpu or small):
        pytest.skip("needs a GPU")
    captures, capture = [], graphs.capture if setting.on_gpu else record
    monkeypatch.setattr(graphs, "on_gpu", lambda model: True)
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    model, clock, tokens = load(name, setting, small), wall_clock(setting.device), 3 if small else 64
    count, side = model.processor.num_frames, model.processor.frame_size
    clips, videos = np.random.default_rng(0).integers(0, 256, (2, count, side, side, 3), np.uint8), []

    def open_video(clip):
        videos[:] = [model.open(clips[clip], times=np.arange(count, dtype=float))]

    def ask(question, tokens=tokens, **options):
        videos[0].ask(question, max_new_tokens=tokens, min_new_tokens=tokens, **options)

    open_video(1)  # Libraries load their kernels at first use, which neither row should pay for.
    ask(QUESTIONS[0], 3, cuda_graph=False)
    logits = []
    for state, options in (("off", {"cuda_graph": False}), ("on", {})):
        asking = partial(ask, **options)
        row = {"model": name, "graphs": state, "open (ms)": 1e3 * clock(partial(open_video, 0))}
        row[f"first question, {tokens} tokens (ms)"] = 1e3 * clock(partial(asking, QUESTIONS[0]))
        row["further question (ms)"] = 1e3 * min(clock(partial(asking, question)) for question in QUESTIONS[1:3])
        one, many = (min(clock(partial(asking, QUESTIONS[1], n)) for _ in range(2)) for n in (1, tokens))
        row |= {"its first token (ms)": 1e3 * one, "each token (ms)": 1e3 * (many - one) / (tokens - 1)}
        open_video(1)
        logits.append(logits_of(partial(asking, QUESTIONS[3], min(tokens, 16))))
        difference = float((logits[-1] - logits[0]).norm() / logits[0].norm())
        report("Asking, end to end", row | {"captures": len(captures), "logits differ by": difference})
    assert difference < (0.1 if setting.on_gpu else 1e-4)
    assert len(captures) == 1
