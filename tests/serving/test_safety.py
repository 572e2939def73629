import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from tests.data.command import run
from tests.serving.servers import Server, clip, inline, served
from tests.speech.films import subrip


@contextmanager
def site(body=b"", redirect=None):
    """A server of our own on the loopback address: its host, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if redirect else 200)
            self.send_header("Location", redirect or "")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def status(server, url):
    try:
        server.ask(url)
    except openai.APIStatusError as error:
        return error.status_code
    return 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "example.com", ""])
def test_another_address_needs_a_key(host, capsys):
    result = run(capsys, "serve", "--host", host, "--model", "./none")
    assert result.status == 2 and "needs --api-key" in result.err


def test_a_key_guards_all_but_the_page_and_the_health(model, video):
    with served(model, api_key="secret") as server:
        stranger = Server(server.url, "wrong")
        assert (status(server, inline(video)), status(stranger, inline(video))) == (200, 401)
        codes = [
            stranger.http.get(path).status_code for path in ("/", "/health", "/metrics", "/v1/files", "/v1/models")
        ]
        assert codes == [200, 200, 401, 401, 401]


def test_another_sites_page_cannot_call_it(server):
    def code(**headers):
        return server.http.get("/v1/models", headers={k.replace("_", "-"): v for k, v in headers.items()}).status_code

    assert code() == code(origin=server.url, sec_fetch_site="same-origin") == 200
    others = (
        {"origin": "http://example.com"},
        {"origin": "null"},
        {"host": "example.com"},
        {"sec_fetch_site": "cross-site"},
    )
    assert {code(**headers) for headers in others} == {403}


def test_no_file_is_read_outside_the_media_folder(server, model, video, tmp_path):
    assert {status(server, url) for url in (str(video), video.as_uri())} == {403}
    (media := tmp_path / "media").mkdir()
    for name in ("a b.mp4", "told.mp4"):
        shutil.copy(video, media / name)
    (tmp_path / "secret.srt").write_text(subrip([(0, 1, "Secret")]))
    for name, target in {"link.mp4": video, "up": tmp_path, "told.srt": tmp_path / "secret.srt"}.items():
        (media / name).symlink_to(target)
    with served(model, media_dir=media) as own:
        assert {status(own, url) for url in ("a b.mp4", (media / "a b.mp4").as_uri())} == {200}
        outside = (
            "../a.mp4",
            str(video),
            "link.mp4",
            "up/a.mp4",
            f"{media.as_uri()}/%2e%2e/a.mp4",
            "told.mp4",
            ".",
            "a\0",
        )
        assert {status(own, url) for url in outside} == {403}


def test_only_an_allowed_host_is_fetched_also_after_a_redirect(server, model, video, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with site(video.read_bytes()) as (good, _), site() as (other, asked), site(redirect=f"http://{other}/") as (sly, _):
        assert status(server, f"http://{other}/a.mp4") == 403
        with served(model, allowed_hosts=(good, sly)) as own:
            assert own.text(f"http://{good}/a.mp4") == own.text(inline(video))
            assert {status(own, f"http://{host}/") for host in (other, sly, f"{good}@{other}")} == {403}
        with served(model, allowed_hosts=(good,), max_request_mb=1e-3) as own:
            assert status(own, f"http://{good}/a.mp4") == 413
        assert not asked


def test_sizes_have_limits_also_when_they_are_not_announced(model, video, tmp_path):
    size = video.stat().st_size
    with served(model, max_request_mb=1e-3, max_upload_mb=0.02, uploads_gb=1.5 * size / 1e9) as server:
        assert status(server, inline(video)) == 413
        assert server.http.post("/v1/chat/completions", content=iter([b" " * 600] * 2)).status_code == 413
        files = [b"0" * 30_000, video.read_bytes(), video.read_bytes(), clip(tmp_path / "b.mp4", 1).read_bytes()]
        assert [server.http.post("/v1/files", files={"file": file}).status_code for file in files] == [
            413,
            200,
            200,
            413,
        ]
