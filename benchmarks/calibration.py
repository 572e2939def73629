"""Fit the weights of a search's score: `python -m benchmarks.calibration FOLDER`.

calibration.json is model-labelled. For each picture it has a true query, and a near miss that no picture shows. FOLDER
holds the pictures under those names, from Debian's opencv-doc, mate-backgrounds and tuxpaint-data, at 480 x 360.
A wrong pair counts only if the index would shortlist it. Each picture is judged by weights fitted without it.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import divid
from divid.inference.encoded_video import encode
from divid.model.verdict import yes_against_no
from divid.searching.encoder import Matcher
from divid.video import Clip, read_frames

LABELS = json.loads(Path(__file__).with_suffix(".json").read_text())
SHORTLISTED, RIDGE = -8.5, 0.25


@torch.inference_mode()
def pairs(paths):
    """(picture, is true, the index's logit, the model's verdict)"""
    loaded, matcher = divid.load(device="cpu"), Matcher(None, torch.device("cpu"))
    model, processor, misses = loaded.model, loaded.processor, [miss for _, miss in LABELS.values()]
    embedded = matcher.embed_texts(misses)
    for number, path in enumerate(paths):
        queries = [LABELS[path.stem][0], *misses]
        texts = np.concatenate([matcher.embed_texts(queries[:1]), embedded])
        logits = matcher.logits(texts, matcher.embed_frames(read_frames(path, 1, size=matcher.size).frames))[:, 0]
        frames = read_frames(path, 1, size=(processor.frame_size,) * 2).frames.repeat(3, 0)
        cache = encode(model, processor, Clip(frames, np.arange(3.0), 3.0)).lend()
        for index in {0, *np.flatnonzero(logits > SHORTLISTED)}:
            verdict = yes_against_no(model, processor, cache, processor.prompts.ask_presence(queries[index]))
            yield number, float(index == 0), float(logits[index]), verdict.item()


def fit(x, y):
    """Logistic regression, by Newton's method. The last column is ones."""
    weights, ridge = x.new_zeros(x.shape[1]), x.new_tensor([RIDGE] * (x.shape[1] - 1) + [1e-4]).diag()
    for _ in range(50):
        p = (x @ weights).sigmoid()
        weights -= torch.linalg.solve(x.T * p * (1 - p) @ x + ridge, x.T @ (p - y) + ridge @ weights)
    return weights


def report(rows):
    pictures, y = rows[:, 0], rows[:, 1]
    for name, columns in {"the index": [2], "the model": [3], "both": [2, 3]}.items():
        x = F.pad(rows[:, columns], (0, 1), value=1)
        odds = torch.stack(
            [row @ fit(x[pictures != own], y[pictures != own]) for row, own in zip(x, pictures, strict=True)]
        )
        wrong, loss = (odds > 0) != y.bool(), F.binary_cross_entropy_with_logits(odds, y)
        counts = f"missed {(wrong * y).sum():.0f} of {y.sum():.0f}, "
        counts += f"accepted {(wrong * (1 - y)).sum():.0f} of {(1 - y).sum():.0f}"
        print(f"{name}: weights {fit(x, y).numpy().round(1)}, {counts}, log loss {loss:.2f}")


if __name__ == "__main__":
    report(torch.tensor(list(pairs(sorted(Path(sys.argv[1]).iterdir()))), dtype=torch.float64))
