"""The int8 tower on the CPU beside float32 PyTorch. `DIVID_CPU_ISA=avx2` times the kernels that most machines run."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel

from divid.ops.diagnosis import describe_build
from divid.ops.int8 import Block, Linear, misfit
from divid.timing import model_clock
from divid.video import read_frames

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
VIDEOS = sorted((Path(__file__).parents[2] / "shared/data/videos").glob("*.mp4"))
CLOCK = model_clock(torch.device("cpu"))
TOKENS = [256, 1024]  # One frame of SmolVLM's tower at 256 and at 512 pixels.

pytestmark = pytest.mark.skipif(bool(misfit("gelu")), reason=str(misfit("gelu")))


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


@pytest.mark.parametrize(("inputs", "outputs"), [(768, 768), (768, 2304), (768, 3072), (3072, 768)])
@pytest.mark.parametrize("rows", TOKENS)
def test_product(race, report, rows, inputs, outputs):
    """Ours also quantises its input and adds a bias."""
    layer, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    ours, as_stored = Linear(layer), layer.weight.T
    transposed = as_stored.contiguous()
    jobs = {"int8": lambda: ours(x), "mm": lambda: torch.mm(x, as_stored), "mm T": lambda: torch.mm(x, transposed)}
    best = race(jobs, CLOCK, rounds=10)
    rival_s = min(best["mm"], best["mm T"])
    row = {
        "Rows": rows,
        "Inputs": inputs,
        "Outputs": outputs,
        "int8 ms": 1e3 * best["int8"],
        "torch.mm ms": 1e3 * rival_s,
    }
    report(f"The int8 product, {describe_build()['cpu_isa']}", row | {"Speed-up": rival_s / best["int8"]})


def quantized(layer):
    attention = layer.self_attn
    return Block(
        norm1=layer.layer_norm1,
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        out=attention.out_proj,
        norm2=layer.layer_norm2,
        fc1=layer.mlp.fc1,
        fc2=layer.mlp.fc2,
        heads=attention.num_heads,
        activation=layer.mlp.config.hidden_act,
    )


@pytest.mark.parametrize("size", [256, 512])
def test_tower(race, report, size):
    """The real tower's layers, on the middle frame of each video."""
    if not VIDEOS:
        pytest.skip("needs ../shared/data/videos")
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    vision, features = model.vision_model, {}
    frames = [torch.tensor(read_frames(video, 1).frames).permute(0, 3, 1, 2) for video in VIDEOS]
    pixels = torch.cat([F.interpolate(x, size, mode="bicubic", antialias=True) for x in frames]) / 127.5 - 1
    embedded = vision.embeddings(pixels, torch.ones(len(pixels), size // 16, size // 16, dtype=torch.bool))
    blocks = [quantized(layer) for layer in vision.encoder.layers]

    def ours():
        features["int8"] = functools.reduce(lambda x, block: block(x), blocks, embedded)

    def stock():
        features["transformers"] = vision.encoder(embedded).last_hidden_state

    best = race({"int8": ours, "transformers": stock}, CLOCK, rounds=2, warm_up=False)
    patches = [vision.post_layernorm(x) for x in features.values()]
    row = {"Pixels": size} | {f"{name} s a frame": s / len(pixels) for name, s in best.items()}
    row["Speed-up"] = best["transformers"] / best["int8"]
    for name, pair in {"patches": patches, "connector's rows": map(model.connector, patches)}.items():
        row[f"Cosine of {name}"] = f"{F.cosine_similarity(*pair, dim=-1).mean():.4f}"
    report(f"The layers of SmolVLM2-256M's tower, {describe_build()['cpu_isa']}", row)
