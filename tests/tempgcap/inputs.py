"""Tiny models, videos and recipes for the pipeline's tests."""

import json
import warnings

import numpy as np
import torch
import yaml
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from divid.data import read_samples
from divid.model.loading import save_pretrained
from divid.tempgcap import build
from divid.tempgcap.candidates import Candidate
from divid.video.write import write_video
from tests import tiny

PIXELS = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
ANY_DISTRACTOR = {"max_text_similarity": 1, "max_visual_similarity": 1}


def scrambled(network):
    """Large random weights, so that the output depends on the input."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim > 1:
                weight += torch.randn(weight.shape, generator=generator) * 2 * weight[0].numel() ** -0.5
    return network.eval()


def save(network, folder):
    scrambled(network).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    return str(folder)


def save_models(folder):
    captioner, processor = tiny.build()
    captioner.generation_config.eos_token_id = [2, *range(100, 120)]  # So that its noise comes to an end.
    save_pretrained(captioner, processor, folder / "captioner")
    bert = AutoConfig.for_model("bert", **SMALL, vocab_size=tiny.VOCABULARY)
    vit = AutoConfig.for_model("vit", **SMALL, image_size=16, patch_size=4)
    return {
        "captioner": str(folder / "captioner"),
        "judge": save(AutoModelForCausalLM.from_config(tiny.text_config()), folder / "judge"),
        "text_encoder": save(AutoModel.from_config(bert), folder / "text"),
        "visual_encoder": save(AutoModel.from_config(vit, add_pooling_layer=False), folder / "visual"),
    }


def film(path, scenes, fps=10):
    """One frame for each number in `scenes`. Equal numbers give the same picture."""
    cells = (np.random.default_rng(scene).integers(0, 256, (4, 4, 3), dtype=np.uint8) for scene in scenes)
    write_video(path, (each.repeat(8, 0).repeat(8, 1) for each in cells), fps)
    return path.name


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def source(folder, rows, name="own", **settings):
    return {"name": name, "annotations": write_rows(folder / f"{name}.jsonl", rows), **settings}


def tarsier_row(file, caption="A caption.", dataset="VATEX", **video):
    shown = [{"type": "video", "video": {"video_file": file, **video}}, {"type": "text", "text": "Describe it."}]
    reply = [{"type": "text", "text": caption}]
    return {
        "dataset": dataset,
        "messages": [{"role": "user", "content": shown}, {"role": "assistant", "content": reply}],
    }


def write_recipe(folder, **recipe):
    defaults = {"output": str(folder / "out"), "audit_samples": 0, "check_frames": 4}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(defaults | recipe))
    return folder / "recipe.yaml"


class Built:
    """A finished run. `kept` and `dropped` go by the last part of an id."""

    def __init__(self, folder, *overrides, **recipe):
        with warnings.catch_warnings(action="ignore"):
            self.report = build(write_recipe(folder, **recipe), overrides)
        self.folder = folder / "out"
        self.samples = read_samples(self.folder / "samples.jsonl")
        self.kept = {sample.id.rpartition("/")[2]: sample for sample in self.samples}
        self.rows = [json.loads(line) for line in (self.folder / "dropped.jsonl").read_text().split("\n") if line]
        self.dropped = {row["id"].rpartition("/")[2]: row["filter"] for row in self.rows}


def candidate(name="a", **fields):
    defaults = {"subset": "sub1", "source": "own", "where": "own.jsonl:1", "video": "v.mp4", "span": (0.0, 1.0)}
    return Candidate(id=name, **defaults | fields)
