"""From a URL in a request to the video that it stands for, if the server's options allow it."""

import base64
import binascii
import http.client
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from divid.serving.errors import ApiError
from divid.serving.settings import ServerSettings
from divid.serving.uploads import ID, Uploads
from divid.speech.subtitles import subtitles_beside
from divid.video.fingerprint import cached_fingerprint, fingerprint

_FETCH_S = 60


class Media(NamedTuple):
    source: bytes | Path
    content: str  # a hash of all that is read for it
    name: str  # as the client knows it


def resolve(url: str, settings: ServerSettings, uploads: Uploads) -> Media:
    if ID.fullmatch(url):
        return Media(path := uploads.path(url), cached_fingerprint(path), url)
    if url[:5].lower() == "data:":
        return Media(data := _decoded(url), fingerprint(data), "the data URL")
    if (scheme := urlsplit(url).scheme) in ("http", "https"):
        return Media(data := _fetched(url, settings), fingerprint(data), url)
    if scheme not in ("file", ""):
        raise ApiError(400, f"{url[:80]}: give a data URL, an upload's id, a file URL or an HTTP one")
    files = _inside(unquote(urlsplit(url).path) if scheme else url, settings.media_dir)
    return Media(files[0], " ".join(map(cached_fingerprint, files)), url)


def _decoded(url: str) -> bytes:
    kind, _, data = url.partition(",")
    with suppress(binascii.Error, ValueError):
        if kind.endswith(";base64"):
            return base64.b64decode(data)
    raise ApiError(400, "a data URL must be in base64, as data:video/mp4;base64,AAAA")


def _inside(name: str, folder: Path | None) -> list[Path]:
    """The file, and its subtitles if it has any. The refusal does not tell which files exist elsewhere."""
    if folder is None:
        raise ApiError(403, "this server reads none of its own files; upload the video, or start it with --media-dir")
    with suppress(OSError, ValueError, RuntimeError):
        if (path := (folder / name).resolve()).is_relative_to(folder.resolve()) and path.is_file():
            subtitles = [one.resolve() for one in subtitles_beside(path)[:1]]
            if all(one.is_relative_to(folder.resolve()) for one in subtitles):
                return [path, *subtitles]
    raise ApiError(403, f"{name[:200]}: is no file within --media-dir, or its subtitles are not")


class _Redirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings

    def redirect_request(self, *arguments: Any) -> Any:
        _check_host(arguments[-1], self._settings)
        return super().redirect_request(*arguments)


def _check_host(url: str, settings: ServerSettings) -> None:
    """A host that is allowed with no port has only its scheme's own."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or parts.netloc.lower() not in map(str.lower, settings.allowed_hosts):
        raise ApiError(
            403, f"this server fetches nothing from {parts.netloc[:80]!r}; upload the video, or use --allow-host"
        )


def _fetched(url: str, settings: ServerSettings) -> bytes:
    _check_host(url, settings)
    data, deadline = bytearray(), time.monotonic() + _FETCH_S
    try:
        with urllib.request.build_opener(_Redirects(settings)).open(url, timeout=_FETCH_S) as response:
            while piece := response.read1(2**20):
                data += piece
                if len(data) > settings.max_request_mb * 1e6:
                    raise ApiError(413, f"{url}: is over {settings.max_request_mb:g} MB; upload it to /v1/files")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {_FETCH_S} s")
            if response.length:
                raise ConnectionError("it was cut off")
    except (OSError, http.client.HTTPException) as error:
        raise ApiError(400, f"{url}: cannot be fetched ({error})") from None
    return bytes(data)
