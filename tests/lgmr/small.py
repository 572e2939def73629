"""Tiny real LGMR models, encoders and data sets."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from divid.lgmr import LGMR, LGMRConfig
from divid.lgmr.features import Example, Text
from tests.data.rows import write_rows

SIZES = {"hidden_size": 16, "heads": 2, "ffn_size": 24, "subparagraphs": 3, "window": 5}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "all", "is", ".", "##dish", *COLOURS]


def build(seed=0, noise=1.0, **settings):
    """A model whose weights are all moved off their initial values, so that no zero hides a fault."""
    torch.manual_seed(seed)
    model = LGMR(LGMRConfig(**({"video_widths": [6, 4], "text_width": 8} | SIZES | settings))).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += noise * torch.randn_like(weight) * (0.3 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
        model.predictor.out.bias[1] -= noise  # Short spans, for one that is clipped to the video would hide one too.
    return model


def example(steps, tokens, seed=0):
    """Noise for `build`'s model, with one paragraph for each count of tokens."""
    generator = torch.Generator().manual_seed(seed)
    texts = tuple(Text(torch.randn(count, 8, generator=generator)) for count in tokens)
    ends = (60 * torch.rand(len(tokens), 2, generator=generator)).sort().values.tolist()
    return Example(torch.randn(steps, 10, generator=generator), 0.0, 60.0, texts, tuple((tuple(e),) for e in ends))


def save_video_encoder(folder, kind="siglip"):
    torch.manual_seed(0)
    vision = LAYERS | {"image_size": 16, "patch_size": 8}
    if kind == "vit":
        model = AutoModel.from_config(AutoConfig.for_model(kind, **vision), add_pooling_layer=False)
    else:
        text = LAYERS | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
        model = AutoModel.from_config(AutoConfig.for_model(kind, vision_config=vision, text_config=text))
    model.save_pretrained(folder)
    settings = {"size": {"height": 16, "width": 16}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model.eval()


def save_text_encoder(folder):
    """A BERT that reads 8 tokens at a time, besides its two special ones."""
    torch.manual_seed(0)
    core = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=10).save_pretrained(folder)
    model = AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=len(VOCABULARY), **LAYERS))
    model.save_pretrained(folder)
    return model.eval()


def colour_frames(*stretches):
    """Frames of one colour after another: `("red", 3)` is three red ones."""
    colours = [COLOURS[name] for name, count in stretches for _ in range(count)]
    return np.tile(np.array(colours, np.uint8)[:, None, None], (1, 16, 16, 1))


def write_feature_set(folder, videos=4):
    """SynopGround's layout for `build`'s model. Returns the annotations' file."""
    random, rows = np.random.default_rng(0), []
    for name in ("fast", "slow", "text"):
        (folder / name).mkdir()
    for video in range(videos):
        count = 2 + video % 2
        np.save(folder / f"fast/7_{video}.npy", random.normal(size=(12 + video, 6)).astype(np.float16))
        np.savez(folder / f"slow/7_{video}.npz", features=random.normal(size=(5, 4)))
        np.savez(
            folder / f"text/7_{video}.npz", **{f"7-{video}_{i}": random.normal(size=(3 + i, 8)) for i in range(count)}
        )
        rows += [
            paragraph(qid=f"7-{video}", paragraph_number=i, relevant_windows=[[9 * i, 9 * i + 8]]) for i in range(count)
        ]
    return write_rows(folder / "train.jsonl", *rows)


def paragraph(**changes):
    return {"qid": "7-0", "paragraph_number": 0, "relevant_windows": [[3, 9]], "duration": 30} | changes
