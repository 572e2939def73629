"""Videos, samples and models for evaluation runs."""

import numpy as np

from divid.video.write import write_video

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who is there?"},
    {"role": "assistant", "content": "A man."},
    {"role": "user", "content": "And then?"},
    {"role": "assistant", "content": "He leaves."},
]
MIXED = [
    {"id": "door", "video": "a.mp4", "query": "a man opens the door", "spans": [[2, 6]]},
    {"id": "free", "video": "b.mp4", "question": "What is it?", "answer": "a cat"},
    {"id": "why", "video": "a.mp4", "question": "Why?", "options": ["rain", "sun"], "answer": "B", "spans": [[0, 4]]},
    {"id": "window", "video": "a.mp4", "start": 3.3, "end": 9, "query": "he sits", "spans": [[4, 5]]},
    {"id": "caption", "video": "b.mp4", "caption": "A cat sleeps.", "spans": [[1, 2]]},
    {"id": "chat", "video": "b.mp4", "messages": TURNS},
    {"id": "parts", "video": ["c.mp4", {"path": "a.mp4", "end": 2}], "query": "it rains", "spans": [[12, 14]]},
    {"id": "text", "question": "Two and two?", "answer": "four"},
]


def stand_in(path, seed=0):
    """Twelve seconds of noise."""
    write_video(path, np.random.default_rng(seed).integers(0, 256, (24, 16, 16, 3), dtype=np.uint8), fps=2)
    return path


def parrot(text, **settings):
    """A real tiny model whose logits are biased so that it answers everything with `text`."""
    from divid.inference import VideoModel
    from tests import tiny

    model, processor = tiny.build(**settings)
    said = processor.tokenizer.encode(f"assistant\n{text}<|im_end|>")
    model.generation_config.sequence_bias = [[said[:end], 1e3] for end in range(len("assistant\n") + 1, len(said) + 1)]
    return VideoModel(model, processor)
