import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.serving.servers import Server, clip, inline, served


def test_an_answer_does_not_depend_on_who_else_is_asking_even_when_the_kv_cache_grows(model, tmp_path, monkeypatch):
    monkeypatch.setattr("divid.inference.encoded_video.SPARE_SLOTS", 0)
    urls = [inline(clip(tmp_path / f"{seed}.mp4", seed)) for seed in range(3)]
    jobs = [
        (url, "Why? " * n, {"max_tokens": 40 + 9 * n, "seed": n, "temperature": n % 2})
        for n in range(1, 6)
        for url in urls
    ]
    with served(model, max_batch=8) as server, ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: server.text(*job[:2], **job[2]), jobs))
        assert server.metric('videos_total{found="opened"}') == 3
        assert together == [server.text(*job[:2], **job[2]) for job in jobs]
    assert len(set(together)) > 5


def test_answers_go_on_while_a_new_video_is_encoded(server, model, video, tmp_path):
    known, encoding, go_on = server.text(inline(video)), threading.Event(), threading.Event()
    model.model.tower.register_forward_hook(lambda *_: encoding.set() or (go_on.wait(30) and None))
    with ThreadPoolExecutor(1) as pool:
        new = pool.submit(server.text, inline(clip(tmp_path / "b.mp4", 1)))
        assert encoding.wait(30) and server.text(inline(video)) == known and not new.done()
        go_on.set()
        assert new.result()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_goes_away_frees_its_place(model, video, stream):
    with served(model, max_batch=1, max_requests=1, max_tokens=8000) as server:
        model.model.model.embed_tokens.register_forward_hook(lambda *_: time.sleep(0.02))
        if stream:
            with server.ask(inline(video), max_tokens=7000, stream=True):
                server.wait_for("batch_size", 1)
                with pytest.raises(openai.RateLimitError) as refusal:
                    server.ask(inline(video))
                assert refusal.value.response.headers["retry-after"]
        else:
            with pytest.raises(openai.APITimeoutError):
                server.ask(inline(video), max_tokens=7000, timeout=1)
        server.wait_for("requests_in_hand", 0)
        assert server.text(inline(video))


def test_videos_stay_within_the_budget_and_come_back_from_the_disk(model, video, tmp_path):
    with served(model, memory_gb=2e-3) as server:
        first = server.text(inline(video))
        server.text(inline(clip(tmp_path / "b.mp4", 1)))
        assert 1e6 < server.metric("video_bytes") <= 2e6
        model.model.tower.register_forward_hook(lambda *_: pytest.fail("the tower ran again"))
        assert server.text(inline(video)) == first and server.metric('videos_total{found="opened"}') == 3


def test_a_model_that_fails_costs_one_500(server, model, video):
    first = server.text(inline(video))
    model.bias[7] = float("nan")
    with pytest.raises(openai.InternalServerError):
        server.ask(inline(video))
    model.bias[7] = -1e4
    assert server.text(inline(video)) == first


def test_sigterm_lets_a_running_answer_finish_and_a_cut_file_is_named_to_its_client(folder, tmp_path):
    from tests.searching import colours

    whole = colours.film(tmp_path / "a.mkv", 200).read_bytes()
    words = [sys.executable, "-m", "divid", "serve", "--port", "0", "--model", str(folder)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(next(line for line in process.stderr if line.startswith("Open ")).split()[1])
            endless = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"type": "array", "minItems": 999, "items": {"const": 1}}},
            }
            options = {"model": str(folder), "max_tokens": 1500, "stream": True, "response_format": endless}
            chunks = iter(server.ask(inline(whole[: len(whole) // 2]), **options))
            assert next(chunks).warnings[0].startswith("the data URL: is cut off")
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
            assert process.wait(30) == 0
            with pytest.raises(httpx.ConnectError):
                server.http.get("/health")
        finally:
            process.kill()
