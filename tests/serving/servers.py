"""Real servers on the loopback address, and OpenAI's client for them."""

import base64
import re
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from divid.serving.app import make_app
from divid.serving.service import Service
from divid.serving.settings import ServerSettings
from divid.video.write import write_video
from tests import tiny


class Server:
    def __init__(self, url, key=None):
        self.url, headers = url, {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def ask(self, video, question="Who?", **options):
        video = video if isinstance(video, dict) else {"url": video}
        content = [{"type": "video_url", "video_url": video}, {"type": "text", "text": question}]
        options = {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 8} | options
        return self.client.chat.completions.create(**options)

    def text(self, *arguments, **options):
        return self.ask(*arguments, **options).choices[0].message.content

    def metric(self, name):
        found = re.search(rf"^divid_{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}, not {value}"
            time.sleep(0.01)


@contextmanager
def served(model, **options):
    settings = ServerSettings(**options)
    app = make_app(Service(model, "tiny", settings), settings)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="warning", timeout_graceful_shutdown=5))
    (thread := threading.Thread(target=server.run)).start()
    try:
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        yield Server(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}", settings.api_key)
    finally:
        server.should_exit = True
        thread.join()


def clip(path, seed=0):
    write_video(path, tiny.clip(seed, 8).frames, 1)
    return path


def inline(data):
    return f"data:video/mp4;base64,{base64.b64encode(data if isinstance(data, bytes) else data.read_bytes()).decode()}"
