"""The encoded videos that a server holds: by their content, within a memory budget, with the disk cache behind them."""

import ctypes
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from divid.hub.errors import ModelError
from divid.inference.model import VideoModel
from divid.inference.video import Video
from divid.serving.errors import ApiError, ClientGoneError
from divid.serving.media import Media
from divid.serving.metrics import Metrics
from divid.serving.protocol import VideoUrl
from divid.serving.settings import ServerSettings

_RELEASE_EVERY_S = 5.0

_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


class Held(NamedTuple):
    video: Video
    warnings: list[str]  # what was said of it when it was opened
    source_bytes: int  # A long video keeps its source.


class VideoPool:
    """One video is encoded at a time, on its request's own thread, so that answers in progress go on."""

    def __init__(self, model: VideoModel, settings: ServerSettings, metrics: Metrics) -> None:
        self._model, self._settings, self._metrics = model, settings, metrics
        self._held: dict[object, Held] = {}  # the least recently used first
        self._lock, self._encoding = threading.Lock(), threading.Semaphore()
        self._opening: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()
        self._released = time.monotonic()

    def get(self, media: Media, how: VideoUrl, system: str | None, gone: threading.Event) -> tuple[Held, bool]:
        """The video, and whether it was in memory. Of two requests for a new one, the second waits for the first."""
        settings, frames = self._settings, how.frames or self._model.processor.num_frames
        if how.frames is not None and how.frames > settings.max_frames:
            raise ApiError(400, f"frames is {how.frames}; the limit is {settings.max_frames}", param="frames")
        if how.speech and not settings.speech:
            raise ApiError(400, "this server was started with --no-speech", param="speech")
        options: dict[str, Any] = {"frames": frames, "start": how.start or None, "end": how.end, "system": system}
        options["speech"] = settings.speech and how.speech is not False
        key = media.content, *options.values()
        with self._lock:
            opening = self._opening.setdefault(key, threading.Semaphore())
        with waiting_for(opening, gone):
            known = (held := self._held.get(key)) is not None
            if held is None:
                with waiting_for(self._encoding, gone):
                    held = self._open(media, options)
            with self._lock:
                self._held.pop(key, None)
                self._held[key] = held
        self._metrics.videos.labels("in_memory" if known else "opened").inc()
        return held, known

    def trim(self) -> None:
        """Call it after a video has been used, which makes it grow. One that is dropped lives while it is in use."""
        with self._lock:
            sizes = {key: held.video.nbytes + held.source_bytes for key, held in self._held.items()}
            while sum(sizes.values()) > self._settings.memory_gb * 1e9:
                del sizes[oldest := next(iter(sizes))], self._held[oldest]
            self._metrics.video_bytes.set(sum(sizes.values()))
        if (now := time.monotonic()) > self._released + _RELEASE_EVERY_S:
            self._released = now
            ctypes.CDLL(None).malloc_trim(0)  # glibc would keep what each thread has freed, far past the budget.

    def _open(self, media: Media, options: dict[str, Any]) -> Held:
        settings, source = self._settings, media.source
        models = {
            "encoder": settings.encoder,
            "calibration": settings.calibration,
            "speech_model": settings.speech_model,
        }
        token = _warnings.set(said := list[str]())
        try:
            with named(media):
                video = self._model.open(source, cache=True, **options, **models)  # type: ignore[arg-type]
        finally:
            _warnings.reset(token)
        notes = [text.replace(own, media.name) for text in said if text.startswith(own := _own_name(media))]
        kept = len(source) if isinstance(source, bytes) and type(video) is not Video else 0
        return Held(video, list(dict.fromkeys(notes)), kept)


@contextmanager
def named(media: Media) -> Iterator[None]:
    """Errors about a video name it as the client did, and not by its place on the server."""
    try:
        yield
    except (ValueError, OSError) as error:
        if isinstance(error, ModelError) or _own_name(media) not in str(error):
            raise
        raise ApiError(400, str(error).replace(_own_name(media), media.name)) from None


def _own_name(media: Media) -> str:
    return f"<{len(media.source)} bytes>" if isinstance(media.source, bytes) else str(media.source)


@contextmanager
def waiting_for(turn: threading.Semaphore, gone: threading.Event) -> Iterator[None]:
    acquire(turn, gone)
    try:
        yield
    finally:
        turn.release()


def acquire(turn: threading.Semaphore, gone: threading.Event) -> None:
    """Wait, but only for as long as the client does."""
    while not gone.is_set():
        if turn.acquire(timeout=0.1):
            return
    raise ClientGoneError


def hand_on_warnings() -> None:
    """From now on, a warning about a video also reaches the clients that ask about it."""
    show = warnings.showwarning

    def note(message: Warning | str, *where: Any, **more: Any) -> None:
        if (said := _warnings.get()) is not None:
            said.append(str(message))
        show(message, *where, **more)

    warnings.showwarning = note
    warnings.filterwarnings("always", category=UserWarning, module="divid")
