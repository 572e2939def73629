"""LGMR at the supplement's sizes: a whole episode in under two seconds, and local attention that grows linearly."""

import numpy as np
import pytest
import torch

from divid.lgmr import LGMR, Grounder, LGMRConfig

STEPS, PARAGRAPHS, TOKENS = 2500, 30, 150


@pytest.fixture(scope="module")
def model(device):
    torch.manual_seed(0)
    return LGMR(LGMRConfig()).to(device).eval()


def test_an_episode_takes_under_two_seconds(model, race, report):
    """From arrays to spans and attention: the checks, the pooling and the padding are timed too."""
    random = np.random.default_rng(0)
    lengths = STEPS, 2 * STEPS, STEPS // 2
    streams = [random.random(shape, np.float32) for shape in zip(lengths, model.config.video_widths, strict=True)]
    paragraphs = list(random.random((PARAGRAPHS, TOKENS, model.config.text_width), np.float32))
    seconds = race({"lgmr": lambda: Grounder(model).ground_features(streams, paragraphs, 2700.0)})["lgmr"]
    report("LGMR: one synopsis", {"steps": STEPS, "paragraphs": PARAGRAPHS, "tokens each": TOKENS, "time (s)": seconds})
    assert seconds < 2


@torch.no_grad()
def test_local_attention_grows_linearly(model, device, race, report):
    """The rival is the same block with the whole video as one window."""
    attention, lengths = model.encoder.layers[0].within, (1250, 2500, 5000, 10_000)

    def job(steps, window):
        states = torch.randn(1, steps // window, window, model.config.hidden_size, device=device)
        mask = torch.ones(states.shape[:3], dtype=torch.bool, device=device)
        return lambda: attention(states, mask)

    jobs = {f"local {steps}": job(steps, model.config.window) for steps in lengths}
    seconds = race(jobs | {f"full {steps}": job(steps, steps) for steps in lengths[:3]})
    for steps in lengths:
        local, full = seconds[f"local {steps}"], seconds.get(f"full {steps}")
        row = {"steps": steps, "local (ms)": 1e3 * local, "local, a step (µs)": 1e6 * local / steps}
        report("LGMR: one attention block", row | {"full (ms)": full and 1e3 * full})
    assert seconds["local 10000"] / seconds["local 1250"] < 1.5 * 8  # Quadratic growth would be 64 times.
