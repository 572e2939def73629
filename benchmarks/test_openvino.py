"""The whole `divid ask` command beside OpenVINO in int8, which sees all 32 frames in full. `make bench-openvino`."""

import json
import time
from pathlib import Path

import pytest

import divid
from benchmarks.commands import SMALL_MODEL, whole_command
from divid.model.loading import DEFAULT_MODEL

QUESTION, TOKENS, ROUNDS = "Describe the video in detail.", 40, 2


def rates_of(video):
    """Ours, in tokens a second of CPU time. Prefill is that of the rival's own prompt, with every frame in full."""
    full, ours = divid.load(SMALL_MODEL, device="cpu", framework="full"), divid.load(SMALL_MODEL, device="cpu")
    full.open(video, frames=1)
    times = []
    full.model.model.register_forward_pre_hook(lambda *_: times.append(time.process_time()))
    full.model.model.register_forward_hook(lambda *_: times.append(time.process_time()))
    prefill = len(full.open(video)._encoded.tokens) / (times[1] - times[0])

    def note_time(tokens, scores):
        times.append(time.process_time())
        return scores

    ours.open(video).ask(QUESTION, min_new_tokens=TOKENS, max_new_tokens=TOKENS, logits_processor=[note_time])
    return {"prefill": prefill, "decode": (TOKENS - 1) / (times[-1] - times[-TOKENS])}


def test_whole_command(pytestconfig, report, tmp_path, monkeypatch):
    if (video := pytestconfig.getoption("video")) is None:
        pytest.skip("needs --video, and OpenVINO")
    if not ((folder := pytestconfig.cache.mkdir("openvino")) / "facts.json").exists():
        whole_command("-m", "benchmarks.openvino.export", SMALL_MODEL, video, folder)
    monkeypatch.setenv("DIVID_CACHE", str(tmp_path))
    runs = {}

    def divid_ask(model, path):
        return whole_command("-m", "divid", "ask", path, QUESTION, "--model", model, "--max-new-tokens", TOKENS)

    for model in (SMALL_MODEL, DEFAULT_MODEL):  # The first run prepares the model, as `export` does for the rival.
        whole_command("-m", "divid", "ask", video, "Who?", "--model", model, "--frames", 1, "--max-new-tokens", 1)
    for _ in range(ROUNDS):
        rival = whole_command(Path(__file__).with_name("openvino") / "rival.py", folder, video, QUESTION, TOKENS)
        runs.setdefault("OpenVINO, 256M", []).append(rival)
        for size, model in {"256M": SMALL_MODEL, "500M": DEFAULT_MODEL}.items():
            for entry in tmp_path.glob("videos/*/*"):
                entry.unlink()
            for name in (f"Divid, {size}", f"Divid, {size}, from its cache"):
                runs.setdefault(name, []).append(divid_ask(model, video))
    rival_s, _, output = min(runs["OpenVINO, 256M"])
    for name, (seconds, peak_gb, _) in ((name, min(own)) for name, own in runs.items()):
        row = {"command": name, "latency (s)": seconds, "speed-up": rival_s / seconds, "peak memory (GB)": peak_gb}
        report("The whole command", row, dtype="int8")
    for name, rates in {"OpenVINO": json.loads(output), "Divid": rates_of(video)}.items():
        row = {"runtime": name} | {f"{key} (tokens/s)": rates[key] for key in ("prefill", "decode")}
        report("The 256M's rates", row, dtype="int8")
