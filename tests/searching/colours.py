"""A tiny SigLIP that has learnt to name colours, and films of them."""

import functools
import json

import numpy as np
import torch
import torch.nn.functional as F
from transformers import SiglipConfig, SiglipModel

from divid.video.write import write_video
from tests import tiny

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220), "yellow": (230, 220, 30)}
GREY, CONTEXT, SIDE = (110, 110, 110), 12, 16


def untrained(width=32):
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": tiny.VOCABULARY, "max_position_embeddings": CONTEXT, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    return SiglipModel(
        SiglipConfig(text_config=sizes | tokens, vision_config=sizes | {"image_size": 24, "patch_size": 4})
    )


@functools.cache
def trained():
    model, rng = untrained(), np.random.default_rng(0)
    model.logit_scale.requires_grad_(False).fill_(np.log(20))
    model.logit_bias.requires_grad_(False).fill_(-14)
    ids = tiny.tokenizer()(list(COLOURS), padding="max_length", max_length=CONTEXT, return_tensors="pt").input_ids
    optimizer, shades = torch.optim.Adam(model.parameters(), 2e-3), np.array([*COLOURS.values(), GREY] * 2)
    wanted = (torch.eye(4, 5) * 18 - 14).repeat(1, 2)
    for _ in range(120):
        pixels = shades[:, :, None, None] + rng.normal(0, 12, (10, 3, 1, 1)) + rng.normal(0, 4, (10, 3, SIDE, SIDE))
        output = model(ids, torch.tensor(pixels).float() / 127.5 - 1, interpolate_pos_encoding=True)
        optimizer.zero_grad()
        F.mse_loss(output.logits_per_text, wanted).backward()
        optimizer.step()
    return model


def save(folder, model=None):
    (model or trained()).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    pictures = {"size": {"height": 24, "width": 24}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    return folder


def film(path, seconds, events=(), rate=5):
    """Grey, but for the `events`: (colour, start, end)."""

    def frame(time):
        colour = next((COLOURS[name] for name, start, end in events if start <= time < end), GREY)
        return np.full((SIDE, 2 * SIDE, 3), colour, np.uint8)

    write_video(path, map(frame, np.arange(seconds * rate) / rate), rate)
    return path
