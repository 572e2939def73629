"""LGMR learns: train it on synthetic features with planted events, then ground synopses of videos it has not seen.

Each video shows one kind of event twice, and both paragraphs have the very same features, so only their order can
place them. No model that reads one paragraph at a time can pass mIoU 50 on those. The script fails unless LGMR
reaches mIoU 70 on all paragraphs, and on those beats both that bound and itself given one paragraph at a time.

    python examples/lgmr.py [KEY=VALUE ...]
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import divid.lgmr
from divid.evaluation import grounding_metrics
from divid.plots import plot_synopsis

FOLDER = Path("runs/lgmr-example")
KINDS, FILLER_WORDS, SECONDS_A_STEP = 16, 12, 2
FAST_WIDTH, SLOW_WIDTH, TEXT_WIDTH = 24, 8, 32

RECIPE = f"""
output: {FOLDER}/model
data:
  format: synopground
  train: {FOLDER}/train.jsonl
  video_features: [{FOLDER}/fast, {FOLDER}/slow]
  text_features: {FOLDER}/text
model: {{hidden_size: 64, heads: 4, ffn_size: 128, dropout: 0}}
train: {{steps: 600, global_batch: 8, device_batch: 8, learning_rate: 2e-3, workers: 0, log_every: 100, save_every: 0}}
"""

# How each kind of event looks and how it is worded are unrelated: the model has to learn which goes with which.
random = np.random.default_rng(0)
LOOKS = random.normal(size=(KINDS, FAST_WIDTH + SLOW_WIDTH))
WORDS = random.normal(size=(KINDS + FILLER_WORDS, TEXT_WIDTH))


def plant_events():
    """A video's two streams, and its paragraphs' features and spans, and whether each is one of the twins."""
    kinds = random.choice(KINDS, random.integers(4, 7), replace=False)
    first, second, undescribed = random.choice(len(kinds), 3, replace=False)
    kinds[second] = kinds[first]
    wording = {kind: random.permutation([kind, *(KINDS + random.choice(FILLER_WORDS, 5))]) for kind in kinds}
    nothing = np.zeros(LOOKS.shape[1])
    steps, paragraphs = [], []
    for index, kind in enumerate(kinds):
        steps += [nothing] * random.integers(1, 7)
        start = len(steps)
        steps += [LOOKS[kind]] * random.integers(5, 17)
        if index != undescribed:
            span = [start * SECONDS_A_STEP, len(steps) * SECONDS_A_STEP]
            paragraphs.append((WORDS[wording[kind]], span, kind == kinds[first]))
    steps += [nothing] * random.integers(0, 7)
    video = random.normal(steps, 0.5).astype(np.float32)
    return [video[:, :FAST_WIDTH], video[::2, FAST_WIDTH:]], *zip(*paragraphs, strict=True)


def write_training_set(videos):
    """In SynopGround's layout."""
    for name in ("fast", "slow", "text"):
        (FOLDER / name).mkdir(parents=True)
    with (FOLDER / "train.jsonl").open("w") as file:
        for video in range(videos):
            (fast, slow), texts, spans, _ = plant_events()
            np.save(FOLDER / f"fast/0_{video}.npy", fast)
            np.save(FOLDER / f"slow/0_{video}.npy", slow)
            np.savez(FOLDER / f"text/0_{video}.npz", **{f"0-{video}_{i}": text for i, text in enumerate(texts)})
            for i, span in enumerate(spans):
                row = {"qid": f"0-{video}", "paragraph_number": i, "relevant_windows": [span]}
                print(json.dumps(row | {"duration": len(fast) * SECONDS_A_STEP}), file=file)


def score(name, predicted, true, chosen):
    figures = grounding_metrics(np.array(predicted)[chosen, None], np.array(true)[chosen, None], (0.1, 0.3, 0.5, 0.7))
    print(f"{name:<38}" + "  ".join(f"{metric} {value:5.1f}" for metric, value in figures.items()))
    return figures["mIoU"]


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_training_set(videos=1000)
    (FOLDER / "recipe.yaml").write_text(RECIPE)
    subprocess.run([sys.executable, "-m", "divid", "lgmr", "train", FOLDER / "recipe.yaml", *sys.argv[1:]], check=True)

    model = divid.lgmr.load(FOLDER / "model")
    true, together, alone, twins = [], [], [], []
    for _ in range(100):
        streams, texts, spans, twin = plant_events()
        duration = len(streams[0]) * SECONDS_A_STEP
        grounding = model.ground_features(streams, texts, duration)
        true += spans
        twins += twin
        together += grounding.spans
        alone += [model.ground_features(streams, [text], duration).spans[0] for text in texts]
    plot_synopsis(grounding, FOLDER / "unseen.png", true_spans=[[span] for span in spans])

    print(f"\n{len(true)} paragraphs of 100 unseen videos; the last is drawn in {FOLDER}/unseen.png")
    overall = score("all", together, true, slice(None))
    score("all, one at a time", alone, true, slice(None))
    by_order = score("placed only by order", together, true, twins)
    without_order = score("placed only by order, one at a time", alone, true, twins)
    if overall < 70:
        sys.exit(f"LGMR did not learn: mIoU {overall:.1f} is below 70")
    if by_order <= max(without_order, 50):
        sys.exit(f"LGMR did not use the order: mIoU {by_order:.1f} on the twins, and {without_order:.1f} without it")


if __name__ == "__main__":
    main()
