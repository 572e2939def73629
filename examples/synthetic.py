"""A task that a tiny Divid learns from nothing in a minute, and that needs both of its branches.

A grey video lights up for a few seconds. The model must say when, and name the colour of a square that shows meanwhile.
The rest of the frame has the opposite tint, so every frame averages to grey: low resolution cannot show the colour.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from divid import DividConfig, DividForConditionalGeneration, DividProcessor
from divid.data import Sample, write_samples
from divid.video.write import write_video

FRAMES = 16  # one a second
GRID = 2  # a frame is GRID x GRID patches, and the square fills one
PATCH = 8  # pixels
TINTS = {"red": (1, -0.5, -0.5), "cyan": (-1, 0.5, 0.5), "green": (0, 0.87, -0.87), "violet": (0, -0.87, 0.87)}
CHANCE = 100 / len(TINTS)
VIDEOS = {"train": 1000, "test": 200}

RECIPE = Path(__file__).with_name("learn.yaml")
FOLDER = Path("runs/synthetic")  # as in the recipe

TEMPORAL_ALONE = ["model.framework=full", "model.keyframe_grid=1"]
"""Overrides that leave a plain LLM on the low-resolution frames."""


def draw(rng: np.random.Generator) -> tuple[np.ndarray, tuple[int, int], str]:
    """A video's frames, the span of its flash, and the square's colour."""
    length = int(rng.integers(2, 6))
    start = int(rng.integers(0, FRAMES - length))
    colour = str(rng.choice(list(TINTS)))
    weights = np.full(GRID**2, -1 / (GRID**2 - 1))
    weights[rng.integers(GRID**2)] = 1
    patches = 70 + rng.normal(0, 4, (FRAMES, GRID**2, 3))  # Noise hides what compression does to the average.
    patches[start : start + length] += 90 + 80 * weights[:, None] * TINTS[colour]
    frames = patches.reshape(FRAMES, GRID, GRID, 3).repeat(PATCH, 1).repeat(PATCH, 2)
    return frames.round().clip(0, 255).astype(np.uint8), (start, start + length), colour


def write_split(folder: Path, split: str, count: int, seed: int) -> None:
    rng, samples = np.random.default_rng(seed), []
    for index in range(count):
        frames, span, colour = draw(rng)
        video = f"{split}/{index}.mp4"
        write_video(folder / video, frames, fps=1)
        samples.append(Sample(id=f"{index}-when", video=video, query="flash", spans=[span]))
        samples.append(Sample(id=f"{index}-colour", video=video, question="colour", answer=colour))
    write_samples(folder / f"{split}.jsonl", samples)


def write_model(
    folder: Path, asked: Sequence[str] = ("flash", "colour"), answers: Sequence[str] = (*TINTS,), seconds: int = FRAMES
) -> None:
    """Three layers of width 64, with one token for each word and each second."""
    words = ["<pad>", "<end>", "<frame>", "video", *asked, "?", "to", *answers, *map(str, range(seconds + 1))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "video {% for m in messages %}{{ m.content }}{{ ' ? ' if m.role == 'user' else '<end>' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    prompts = {"timestamp": "{time:.0f}", "span": "{start:.0f} to {end:.0f}", "neutral": "video"}
    prompts |= {"grounding": "{query}", "grounding_answer": "{spans}"}

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "initializer_range": 0.1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    text = AutoConfig.for_model("qwen2", vocab_size=len(words), **sizes, **heads)
    # With no layers and no norm, the tower is linear, as is the connector. So the pooled frame is the mean pixel's.
    pixels = {"image_size": GRID * PATCH, "patch_size": PATCH, "hidden_size": 16, "num_attention_heads": 1}
    vision = AutoConfig.for_model("siglip_vision_model", num_hidden_layers=0, **pixels)
    frames = {"num_frames": seconds, "num_keyframes": 3, "temporal_grid": 1, "keyframe_grid": GRID, "frame_token_id": 2}
    config = DividConfig(text_config=text, vision_config=vision, tower_final_norm=False, connector="linear", **frames)

    processor = DividProcessor(tokenizer, chat_template=template, prompts=prompts).match(config)
    model = DividForConditionalGeneration(config)
    model.generation_config = GenerationConfig(eos_token_id=1, pad_token_id=0)
    processor.save_pretrained(folder)
    model.save_pretrained(folder)


def make_task() -> tuple[Path, Path]:
    """Write the model's shape, the videos and their samples, unless they are there. Returns model and training file."""
    if not (FOLDER / "test.jsonl").exists():  # It is written last.
        write_model(FOLDER / "model")
        for seed, (split, count) in enumerate(VIDEOS.items()):
            write_split(FOLDER, split, count, seed)
    return FOLDER / "model", FOLDER / "train.jsonl"
