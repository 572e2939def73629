"""A converted VLM beside its source: what each saving gives in time, and costs in accuracy.

    OMP_NUM_THREADS=1 python -m benchmarks.converted [--model ID] [--signs N] [--out FILE] VIDEO...

Each row adds one saving to the row above it. A model gets 32 frames of each video.

- Latency is CPU time from the frames to the answer's last token, for the first sign, with nothing reused.
- A sign is a word on a card in two frames. Every other one is small.
- KL is to the source's distribution of each token of its own descriptions, on the same prompt.
- The slides are four frames that are held, with a camera's noise, for eight frames each. A sign appears on one.
"""

import argparse
import json
import random
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

import divid
from divid.evaluation.compare.cases import with_sign
from divid.evaluation.compare.feature_cache import FeatureCache
from divid.model.loading import DEFAULT_MODEL
from divid.model.migration import NO_SAVINGS
from divid.video import read_frames

FRAMES, SIDE, SIGN_TOKENS, DESCRIPTION_TOKENS = 32, 512, 16, 40
WORDS = "basket anchor engine tunnel carpet guitar museum ladder button dinner jungle mirror"
SIGN_QUESTION = "What word is written on the yellow sign?"
PLAIN_QUESTIONS = ("Describe the video.", "What happens in this video?", "Describe what you see in detail.")
ROWS = {
    "The source, in transformers": {"framework": "full"},
    "Projected keyframes": NO_SAVINGS,
    "+ contextual keyframes": {"shortlist": 0, "int8_tower": False, "change_threshold": 0},
    "+ lazy tower, with a shortlist of 8": {"shortlist": 8, "int8_tower": False, "change_threshold": 0},
    "+ int8": {"shortlist": 8, "change_threshold": 0},
    "+ unchanged frames": {"shortlist": 8},
    "+ a shortlist of 4 (the default)": {},
}
SLIDE_ROWS = list(ROWS)[-3:-1]
MEMORY = FeatureCache()


def signs_on(videos, count):
    rng = random.Random(0)
    words = rng.sample(WORDS.split(), count)
    return [(w, with_sign(videos[i // 2 % len(videos)], w, (40, 20)[i % 2], rng)) for i, w in enumerate(words)]


def slides_of(video):
    held = video[FRAMES // 8 :: FRAMES // 4].repeat(FRAMES // 4, axis=0)
    return (held + np.random.default_rng(0).normal(0, 2, held.shape)).round().clip(0, 255).astype(np.uint8)


def opened(loaded, frames):
    return loaded.open(frames, frames=FRAMES, times=range(FRAMES))


def read_signs(loaded, signs, time_first=True):
    """How many were read, and the latency of the first."""
    read, latencies = 0, []
    for index, (word, frames) in enumerate(signs):
        with MEMORY.set_aside() if time_first and index == 0 else nullcontext():
            began = time.process_time()
            read += word in opened(loaded, frames).ask(SIGN_QUESTION, max_new_tokens=SIGN_TOKENS).text.lower()
            latencies.append(time.process_time() - began)
    return read, latencies[0]


@torch.inference_mode()
def stock_wait(name, processor, frames):
    """transformers' own class, on the tokens that the unconverted frames need."""
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    content = [{"type": "video", "video": frames, "times": range(FRAMES)}, {"type": "text", "text": SIGN_QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True
    )
    began, pixels = time.process_time(), inputs["pixel_values"][None] / 127.5 - 1
    model.generate(input_ids=inputs["input_ids"], pixel_values=pixels, max_new_tokens=SIGN_TOKENS, do_sample=False)
    return time.process_time() - began


@torch.inference_mode()
def log_probabilities(loaded, video, question, answer):
    asked = loaded.processor.builder.question(question).ids
    tokens, voters = torch.tensor([asked + answer[:-1]]), torch.arange(len(asked) + len(answer) - 1)[None] < len(asked)
    output = loaded.model(tokens, voter_mask=voters, cache=video._encoded.lend(), logits_to_keep=len(answer))
    return output.logits[0].log_softmax(-1)


def divergence(loaded, videos, references):
    """The mean KL of a token. The first model that comes here is the reference."""
    values = []
    for index, video in enumerate(opened(loaded, frames) for frames in videos):
        for question in PLAIN_QUESTIONS:
            if (index, question) not in references:
                answer = loaded.processor.builder.answer(video.ask(question, max_new_tokens=DESCRIPTION_TOKENS).text)
                references[index, question] = answer, log_probabilities(loaded, video, question, answer)
            answer, true = references[index, question]
            values.append(
                (true.exp() * (true - log_probabilities(loaded, video, question, answer))).sum(1).mean().item()
            )
    return fmean(values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SmolVLM2 that takes 512 px")
    parser.add_argument("--signs", type=int, default=12, choices=range(1, 13))
    parser.add_argument("--out", type=Path, help="where to write the rows as JSON")
    options = parser.parse_args()
    videos = [read_frames(path, FRAMES, size=(SIDE, SIDE)).frames for path in options.videos]
    signs, rows, references = signs_on(videos, options.signs), [], {}
    for name, settings in ROWS.items():
        loaded, is_source = divid.load(options.model, device="cpu", **settings), "framework" in settings
        MEMORY.serve(loaded.model.tower)
        read, wait_s = read_signs(loaded, signs, time_first=not is_source)
        wait_s = stock_wait(options.model, loaded.processor, signs[0][1]) if is_source else wait_s
        row = {"model": name, "wait (s)": wait_s, "signs": options.signs, "read": read}
        row["KL"] = divergence(loaded, videos, references)
        if name in SLIDE_ROWS:
            on_slides = read_signs(loaded, signs_on([slides_of(videos[0])], min(4, options.signs)))
            row |= dict(zip(("read on slides", "wait on slides (s)"), on_slides, strict=True))
        rows.append(row)
        print(json.dumps(row), flush=True)
    if options.out:
        options.out.write_text(json.dumps({"model": options.model, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
