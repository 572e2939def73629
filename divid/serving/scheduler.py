"""Continuous batching: one thread decodes all answers together, and they join and leave between its steps."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

import torch

from divid.model.generation.decode import decode
from divid.model.modeling import DividForConditionalGeneration
from divid.model.running import evaluating, unwrapped
from divid.serving.errors import ClientGoneError
from divid.serving.generation import Generation
from divid.serving.metrics import Metrics
from divid.serving.videos import acquire

# A step for eight answers costs little more than for one, so it pays to let those join whose prompts are being read.
_YIELD = 2.0  # The longest wait for them after a step, in that step's own time.


class Scheduler:
    """Videos are encoded and prompts are read on their requests' own threads, so the answers in progress go on."""

    def __init__(self, model: DividForConditionalGeneration, max_batch: int, metrics: Metrics) -> None:
        self._model, self._metrics, self._places = unwrapped(model), metrics, threading.Semaphore(max_batch)
        self._arriving: SimpleQueue[Generation] = SimpleQueue()
        self._reading = set[object]()
        threading.Thread(target=self._serve, name="divid-decode", daemon=True).start()

    def add(self, begin: Callable[[], Generation], gone: threading.Event) -> None:
        """Wait for a place in the batch, and then read the prompt with `begin`."""
        acquire(self._places, gone)
        self._reading.add(begin)
        try:
            self._arriving.put(begin())
        except BaseException:
            self._places.release()
            raise
        finally:
            self._reading.remove(begin)

    def _serve(self) -> None:
        while True:
            running = [self._arriving.get()]
            with evaluating(self._model):
                while running:
                    began, running = time.perf_counter(), self._step(running)
                    if running and self._reading:
                        with suppress(Empty):
                            running.append(self._arriving.get(timeout=_YIELD * (time.perf_counter() - began)))

    def _step(self, running: list[Generation]) -> list[Generation]:
        """One more token of each answer. Returns those that go on."""
        running += [self._arriving.get() for _ in range(self._arriving.qsize())]
        going = {one: token for one in running if (token := self._next_token(one)) is not None}
        try:
            if going:
                with ExitStack() as unmoved:  # A prefill on the same video must not move its K and V meanwhile.
                    for kv in {one.cache.kv for one in going if one.cache.kv is not None}:
                        unmoved.enter_context(kv.lock)
                    logits = decode(self._model, [one.cache for one in going], torch.tensor([*going.values()]))
                for one, own in zip(going, logits, strict=True):
                    one.logits = own
        except Exception as error:  # noqa: BLE001 (each of its requests is told, and the server goes on)
            for one in going:
                one.emit(error)
            going = {}
        for _ in range(len(running) - len(going)):
            self._places.release()
        self._metrics.batch.set(len(going))
        return list(going)

    def _next_token(self, one: Generation) -> int | None:
        try:
            if one.gone.is_set():
                raise ClientGoneError
            return one.next_token()
        except Exception as error:  # noqa: BLE001 (it fails only its own request)
            one.emit(error.with_traceback(None) if isinstance(error, ClientGoneError) else error)
            return None
