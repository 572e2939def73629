"""`divid serve` under load, on the loopback address, with SmolVLM2-256M and the clips in ../shared/data/falls."""

import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import openai
import pytest
import torch
import transformers

import divid
from benchmarks.commands import SMALL_MODEL
from tests.serving.servers import Server, inline

VIDEOS = sorted((Path(__file__).parents[2] / "shared/data/falls").glob("*.mp4"))
QUESTIONS = [f"Describe {what} in great detail." for what in ("the video", "the room", "the person", "what happens")]
TOKENS, CLIENTS_A_VIDEO, REQUESTS = 48, 8, 1000


@pytest.fixture(autouse=True)
def needs(small, tmp_path, monkeypatch):
    if small or not VIDEOS:
        pytest.skip("needs ../shared/data/falls, and has no small size")
    monkeypatch.setenv("DIVID_CACHE", str(tmp_path))


@contextmanager
def served(*options):
    words = [sys.executable, "-m", "divid", "serve", "--port", "0", "--model", SMALL_MODEL, *options]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as log:
        try:
            url = next(line for line in process.stderr if line.startswith("Open ")).split()[1]
            log.submit(sys.stderr.writelines, process.stderr)
            (server := Server(url)).ask({"url": inline(VIDEOS[-1]), "frames": 1}, model=SMALL_MODEL)  # It warms up.
            yield server
        finally:
            process.terminate()


def streamed(server, url, question):
    """The seconds to the first text, and the number of tokens."""
    began, first = time.perf_counter(), None
    options = {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}, "timeout": 900}
    for chunk in server.ask(url, question, model=SMALL_MODEL, **options):
        if first is None and chunk.choices and chunk.choices[0].delta.content:
            first = time.perf_counter() - began
    return first, chunk.usage.completion_tokens


@torch.inference_mode()
def stock_generate(video):
    """The same for transformers' own model, which has nothing to keep for a known video. Divid writes its prompt."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    processor, times = divid.load(SMALL_MODEL, device="cpu", framework="full").processor, []
    began = time.perf_counter()
    inputs = processor(QUESTIONS[0], video)
    model.generate(
        input_ids=inputs["input_ids"],
        pixel_values=inputs["pixel_values"][None] / 127.5 - 1,
        max_new_tokens=TOKENS,
        do_sample=False,
        logits_processor=[lambda tokens, scores: (times.append(time.perf_counter() - began), scores)[1]],
    )
    return times[0], len(times) / times[-1]


def test_load(report):
    def note(name, clients, videos, first_s, rate):
        row = {"server": name, "clients": clients, "videos": videos, "first token, median (s)": first_s}
        report("Serving", row | {"tokens/s": rate}, dtype="Divid in int8")

    unseen = iter(VIDEOS)
    with served() as server:
        for clients in (1, 8, 32):
            urls = [inline(next(unseen)) for _ in range(-(-clients // CLIENTS_A_VIDEO))]
            jobs = [(urls[n // CLIENTS_A_VIDEO], QUESTIONS[n % len(QUESTIONS)]) for n in range(clients)]
            for kind in ("new", "known"):
                began = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    firsts, tokens = zip(*pool.map(lambda job: streamed(server, *job), jobs), strict=True)
                note(
                    "Divid", clients, f"{len(urls)} {kind}", median(firsts), sum(tokens) / (time.perf_counter() - began)
                )
    note("stock generate", 1, "1 new or known", *stock_generate(VIDEOS[0]))


def test_endurance(report):
    """One request in ten has a bad video, and one in ten is dropped. The budget holds only half of the videos."""
    urls, rng = [{"url": inline(video), "frames": 1} for video in VIDEOS], random.Random(0)
    options = {"model": SMALL_MODEL, "max_tokens": 2, "timeout": 300}
    with served("--memory-gb", "0.45") as server, ThreadPoolExecutor(8) as pool:
        true = [server.text(url, "Who?", **options) for url in urls]

        def is_right(number, video):
            if number % 10 == 0:
                with pytest.raises(openai.BadRequestError):
                    server.ask(inline(VIDEOS[video].read_bytes()[: 40 + number]), **options)
            elif number % 20 == 5:
                server.ask(urls[video], QUESTIONS[0], **options | {"max_tokens": 500, "stream": True}).close()
            elif number % 20 == 15:
                with suppress(openai.APITimeoutError):
                    server.ask(urls[video], QUESTIONS[0], **options | {"max_tokens": 500, "timeout": 0.2})
            else:
                return server.text(urls[video], "Who?", **options) == true[video]
            return True

        peaks = []
        for first in range(0, REQUESTS, step := REQUESTS // 4):
            videos = [rng.choices(range(len(urls)), [8, 8, 8, 8, 1, 1, 1, 1])[0] for _ in range(step)]
            wrong = step - sum(pool.map(is_right, range(first, first + step), videos))
            server.wait_for("requests_in_hand", 0)
            peaks.append(
                float(re.search(r"^process_resident_memory_bytes (\S+)", server.http.get("/metrics").text, re.M)[1])
            )
            row = {"requests": first + step, "failed or changed": wrong, "memory (GB)": peaks[-1] / 1e9}
            report("Endurance", row, dtype="int8")
            assert not wrong
    assert peaks[-1] < 1.1 * peaks[0]
