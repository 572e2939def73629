"""What hearing adds to the whole `divid ask` command on a 30-second clip, with the default models."""

import numpy as np
import pytest

from benchmarks.commands import whole_command
from tests.speech.films import RATE, film, track

ROUNDS = 2


def test_added_latency(report, small, tmp_path):
    if small:
        pytest.skip("has no small size")
    talk = [(("help", "password")[turn % 2], 0.5 + 3.7 * turn) for turn in range(8)]
    sounds = {"speech": track(30, talk, noise=0.01), "steady noise": track(30, noise=0.05)}
    sounds["knocking"] = track(30, noise=0.2) * (np.arange(30 * RATE) % RATE < RATE / 5)
    clips = {name: film(tmp_path / f"{name}.mp4", 30, sound) for name, sound in sounds.items()}

    def ask(clip, *words):
        command = "-m", "divid", "ask", clip, "What is said?", "--max-new-tokens", 1, "--no-cache", *words
        return min(whole_command(*command)[:2] for _ in range(ROUNDS))

    deaf_s, deaf_gb = ask(clips["speech"], "--no-speech")
    for name, clip in clips.items():
        seconds, peak_gb = ask(clip)
        row = {"sound track": name, "added latency (s)": seconds - deaf_s, "added memory (GB)": peak_gb - deaf_gb}
        report("Hearing a 30-second clip", row, dtype="int8")
