"""The HTTP endpoints."""

import asyncio
import json
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

from divid.inference.answer import Answer
from divid.progress import reporting
from divid.serving.completions import Completion, Json
from divid.serving.errors import ApiError, ClientGoneError
from divid.serving.guard import Guard
from divid.serving.protocol import ChatRequest, GroundRequest, VideoRequest, parse
from divid.serving.service import Service
from divid.serving.settings import ServerSettings

T = TypeVar("T")

_PAGE = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; media-src blob:; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
_ANSWERS_KEPT = 256


def make_app(service: Service, settings: ServerSettings) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, settings=settings, metrics=service.metrics)
    for kind in (ApiError, ValueError, OSError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    threads, answers = ThreadPoolExecutor(settings.max_requests, "divid-request"), OrderedDict[str, Answer]()
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "divid"}

    async def on_a_thread(work: Callable[..., T], *arguments: object, report: Callable[..., None] = _unheard) -> T:
        def reported() -> T:
            with reporting(report):
                return work(*arguments)

        return await asyncio.get_running_loop().run_in_executor(threads, reported)

    def keep(name: str, answer: Answer) -> None:
        answers[name] = answer
        if len(answers) > _ANSWERS_KEPT:
            answers.popitem(last=False)

    @app.post("/v1/chat/completions")
    async def complete(http: Request) -> Response:
        request = parse(ChatRequest, await http.body())
        completion, (emit, events) = Completion(request, service.metrics, keep), _channel()

        async def respond() -> Response:
            prompted = await on_a_thread(service.answer, request, emit, http.scope["gone"])
            if request.stream:
                return _streamed(completion.chunks(prompted, events))
            return JSONResponse(await completion.whole(prompted, events))

        return await _while_wanted(http, respond())

    @app.get("/v1/chat/completions/{name}/evidence")
    async def evidence(name: str) -> Response:
        if name not in answers:
            raise ApiError(404, f"evidence is kept for this server's last {_ANSWERS_KEPT} answers about one video")
        return JSONResponse({"object": "evidence", **answers[name].to_dict()})

    @app.post("/v1/ground")
    async def ground(http: Request) -> Response:
        work = on_a_thread(service.ground, parse(GroundRequest, await http.body()), http.scope["gone"])
        return JSONResponse(await _while_wanted(http, work))

    @app.post("/v1/encode")
    async def encode(http: Request) -> Response:
        how, (emit, events) = parse(VideoRequest, await http.body()).video_url, _channel()

        def report(step: str, share: float | None) -> None:
            emit({"object": "progress", "step": step, "share": share})

        async def progress() -> AsyncIterator[Json]:
            work = asyncio.ensure_future(on_a_thread(service.prepare, how, http.scope["gone"], report=report))
            work.add_done_callback(lambda done: emit(done.exception() or done.result()))
            while not isinstance(event := await anext(events), BaseException):
                yield event
                if event["object"] == "video":
                    return
            raise event

        return _streamed(progress())

    @app.post("/v1/files")
    async def upload(http: Request) -> Json:
        async with http.form(max_files=1, max_fields=8) as form:
            if unknown := sorted(set(form) - {"file", "purpose"}):
                raise ApiError(400, f"{unknown[0][:80]}: this parameter is not supported", param=unknown[0][:80])
            if not isinstance(file := form.get("file"), UploadFile):
                raise ApiError(400, 'send the video as the field "file" of a multipart form', param="file")
            name, purpose = file.filename or "video", str(form.get("purpose", "vision"))
            return await on_a_thread(service.uploads.add, file.file, name, purpose)

    @app.get("/v1/files")
    def files() -> Json:
        return {"object": "list", "data": service.uploads.all(), "has_more": False}

    @app.get("/v1/files/{name}")
    def file(name: str) -> Json:
        return service.uploads.about(name)

    @app.delete("/v1/files/{name}")
    def delete(name: str) -> Json:
        service.uploads.delete(name)
        return {"id": name, "object": "file", "deleted": True}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != service.name:
            raise ApiError(404, f"this server has only the model {service.name!r}", code="model_not_found")
        return model

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, name in {"/": "page.html", "/page.js": "page.js", "/page.css": "page.css"}.items():
        app.add_route(path, partial(_page, name))
    return app


async def _page(name: str, http: Request) -> Response:
    return FileResponse(_PAGE / name, headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})


def _unheard(step: str, share: float | None) -> None:
    """A request's progress does not belong in the server's log."""


def _channel() -> tuple[Callable[[Any], None], AsyncIterator[Any]]:
    """From any thread to the event loop."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def emit(event: object) -> None:
        with suppress(RuntimeError):  # The server has ended.
            loop.call_soon_threadsafe(queue.put_nowait, event)

    async def events() -> AsyncIterator[Any]:
        while True:
            yield await queue.get()

    return emit, events()


async def _while_wanted(http: Request, work: Coroutine[Any, Any, T]) -> T:
    """Once a request's body is read, all that its client can still do is to go away."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientGoneError
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _streamed(items: AsyncIterator[Json]) -> Response:
    async def lines() -> AsyncIterator[str]:
        try:
            async for item in items:
                yield f"data: {json.dumps(item)}\n\n"
        except Exception as error:  # noqa: BLE001 (the status has been sent, so the error goes into the stream)
            yield f"data: {json.dumps(_logged(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


async def _refusal(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    refusal = ClientGoneError() if isinstance(error, ClientDisconnect) else _logged(error)
    return Response(json.dumps(refusal.body()), refusal.status, media_type="application/json")


def _logged(error: BaseException) -> ApiError:
    if (refusal := ApiError.of(error)).status == 500:
        logging.getLogger("uvicorn.error").error("a request has failed", exc_info=error)
    return refusal
