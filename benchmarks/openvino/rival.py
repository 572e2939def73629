"""A SmolVLM2 in OpenVINO, in int8, as a command: `python rival.py FOLDER VIDEO QUESTION TOKENS`.

It imports nothing of Divid or PyTorch, so that it starts as quickly as it can. `export.py` fills the folder.
"""

import json
import os
import sys
import time
from pathlib import Path

import av
import numpy as np
from tokenizers import Tokenizer

import openvino

FRAMES = 32


def pictures(video, side):
    """The seconds and the normalised pixels of evenly spaced frames."""
    with av.open(str(video)) as file:
        stream = file.streams.video[0]
        stream.thread_count = threads()
        places = set((2 * np.arange(FRAMES) + 1) * stream.frames // (2 * FRAMES))
        for frame in (frame for place, frame in enumerate(file.decode(stream)) if place in places):
            rgb = frame.to_ndarray(width=side, height=side, format="rgb24", interpolation="BICUBIC")
            yield frame.time, np.ascontiguousarray(rgb.transpose(2, 0, 1)[None], np.float32) / 127.5 - 1


def threads():
    return int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())


def answer(folder, video, question, count):
    """The text, and the rates of prefill and decode in tokens a second of CPU time."""
    facts, words = json.loads((folder / "facts.json").read_text()), Tokenizer.from_file(str(folder / "tokenizer.json"))
    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads(), "ENABLE_CPU_PINNING": False}
    tower, llm = (core.compile_model(folder / f"{name}.xml", "CPU", settings) for name in ("tower", "llm"))
    prompt, seen, mark = "<|im_start|>User: ", [], "<fake_token_around_image>"
    for second, pixels in pictures(video, facts["side"]):
        seen.append(tower(pixels)[0][0])
        clock = time.strftime("%M:%S", time.gmtime(second))
        prompt += f"\nFrame from {clock}:{mark}<global-img>{'<image>' * len(seen[-1])}{mark}"
    tokens = np.array(words.encode(f"{prompt}\n\n{question}<end_of_utterance>\nAssistant:").ids)
    embeddings, request = np.load(folder / "embeddings.npy", mmap_mode="r"), llm.create_infer_request()
    hidden = embeddings[tokens].astype(np.float32)
    hidden[tokens == words.token_to_id("<image>")] = np.concatenate(seen)

    frequencies, written, times, past = np.array(facts["frequencies"] * 2, np.float32), [], [time.process_time()], 0
    while len(written) < count:
        new = np.arange(past, past := past + len(hidden), dtype=np.float32)[:, None]
        angles, mask = (new * frequencies)[None, None], (np.arange(past) > new)[None, None] * np.float32(-1e30)
        logits = request.infer([hidden[None], np.cos(angles), np.sin(angles), mask, np.zeros(1, np.int32)])[0]
        written.append(int(logits.argmax()))
        hidden = embeddings[written[-1:]].astype(np.float32)
        times.append(time.process_time())
    rates = {"prefill": len(tokens) / (times[1] - times[0]), "decode": (count - 1) / (times[-1] - times[1])}
    return {"text": words.decode(written), **rates}


if __name__ == "__main__":
    print(json.dumps(answer(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))))
