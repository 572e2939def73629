"""One chat completion as OpenAI's API writes it: whole, or as a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from divid.inference.answer import Answer
from divid.serving.generation import Ended, Event
from divid.serving.metrics import Metrics
from divid.serving.protocol import ChatRequest
from divid.serving.service import Prompted

Json = dict[str, Any]


class Completion:
    """`keep` gets the finished answer, with its evidence, under the completion's id."""

    def __init__(self, request: ChatRequest, metrics: Metrics, keep: Callable[[str, Answer], None]) -> None:
        self._request, self._metrics, self._keep, self._began = request, metrics, keep, time.monotonic()
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}

    async def whole(self, prompted: Prompted, events: AsyncIterator[Event]) -> Json:
        *pieces, ended = [event async for event in self._noted(prompted, events)]
        assert isinstance(ended, Ended)
        message = {"role": "assistant", "content": "".join(map(str, pieces))}
        choice = {"index": 0, "message": message, "finish_reason": ended.reason, "logprobs": None}
        usage = {"usage": _usage(prompted, ended)}
        return self._head | {"object": "chat.completion", "choices": [choice]} | usage | _warnings(prompted)

    async def chunks(self, prompted: Prompted, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        head = self._head | {"object": "chat.completion.chunk"}

        def chunk(delta: Json, reason: str | None = None) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason, "logprobs": None}]}

        yield chunk({"role": "assistant", "content": ""}) | _warnings(prompted)
        async for event in self._noted(prompted, events):
            yield chunk({"content": event}) if isinstance(event, str) else chunk({}, event.reason)
            if isinstance(event, Ended) and self._request.stream_options.include_usage:
                yield head | {"choices": [], "usage": _usage(prompted, event)}

    async def _noted(self, prompted: Prompted, events: AsyncIterator[Event]) -> AsyncIterator[str | Ended]:
        self._metrics.first_token.observe(time.monotonic() - self._began)  # Its logits are there already.
        async for event in events:
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Ended):
                counts = prompted.prompt_tokens, prompted.cached_tokens, len(event.tokens)
                for kind, count in zip(("prompt", "cached", "completion"), counts, strict=True):
                    self._metrics.tokens.labels(kind).inc(count)
                if prompted.finish is not None:
                    self._keep(str(self._head["id"]), prompted.finish(event.tokens, event.reason == "length"))
            yield event
            if isinstance(event, Ended):
                return


def _usage(prompted: Prompted, ended: Ended) -> Json:
    counts = {"prompt_tokens": prompted.prompt_tokens, "completion_tokens": len(ended.tokens)}
    details = {"prompt_tokens_details": {"cached_tokens": prompted.cached_tokens}}
    return counts | {"total_tokens": sum(counts.values())} | details


def _warnings(prompted: Prompted) -> Json:
    return {"warnings": prompted.warnings} if prompted.warnings else {}
