"""What every request passes first: who may call, how large it may be, and how many may wait."""

import hmac
import threading
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from divid.serving.errors import ApiError
from divid.serving.metrics import Metrics
from divid.serving.settings import ServerSettings, is_loopback

_OPEN = ("/", "/page.js", "/page.css", "/health")


class Guard:
    """It gives each request an event, `scope["gone"]`, that is set once nobody waits for its answer."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics, self._working = app, settings, metrics, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        settings, headers, works = self._settings, Headers(scope=scope), scope["method"] == "POST"
        is_upload, received = scope["path"] == "/v1/files", 0
        limit_mb = settings.max_upload_mb if is_upload else settings.max_request_mb
        too_large = f"the request is over {limit_mb:g} MB" + "; upload the video to /v1/files" * (not is_upload)

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit_mb * 1e6:
                raise ApiError(413, too_large, code="request_too_large")
            return message

        async def noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        refusal = self._stranger(scope["path"], headers)
        if refusal is None and int(headers.get("content-length", 0)) > limit_mb * 1e6:
            refusal = ApiError(413, too_large, code="request_too_large")
        if refusal is None and works and self._working >= settings.max_requests:
            refusal = ApiError(429, f"{self._working} requests are in hand already; try again soon", code="queue_full")
        if refusal is not None:
            retry = {"Retry-After": "1"} if refusal.status == 429 else None
            return await JSONResponse(refusal.body(), refusal.status, retry)(scope, receive, noted)
        scope["gone"] = gone = threading.Event()
        self._count(works)
        try:
            await self._app(scope, counted, noted)
        finally:
            gone.set()
            self._count(-works)

    def _count(self, change: int) -> None:
        self._working += change
        self._metrics.in_hand.set(self._working)

    def _stranger(self, path: str, headers: Headers) -> ApiError | None:
        """A key settles it. With none, a browser must not carry another site's call here, also not under its name."""
        if (key := self._settings.api_key) is not None:
            given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            known = path in _OPEN or hmac.compare_digest(given, key.encode())
            return None if known else ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        host = headers.get("host", "")
        try:
            is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            is_local = False
        is_own = headers.get("origin", f"http://{host}") == f"http://{host}"
        is_own &= path in _OPEN or headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        return (
            None if is_local and is_own else ApiError(403, "with no --api-key, only this machine's own pages may call")
        )
