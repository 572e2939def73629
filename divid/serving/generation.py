"""One request's answer: how each token is chosen, and when text may be sent."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from divid.inference.schema import Schema
from divid.inference.video import Begun
from divid.model.loading import Loaded
from divid.model.running import check_finite
from divid.serving.protocol import ChatRequest


class Ended(NamedTuple):
    reason: str  # "stop" or "length"
    tokens: list[int]


Event = str | Ended | BaseException


class Sampler:
    """It has a generator of its own, so a seed gives the same answer whoever else is asking."""

    def __init__(self, request: ChatRequest, owner: Loaded) -> None:
        self._request, self._generator = request, torch.Generator()
        self._generator.seed() if request.seed is None else self._generator.manual_seed(request.seed)
        schema, penalty = request.response_format.to_obey(), owner.model.generation_config.repetition_penalty
        self._steps: list[Callable[[Tensor, Tensor], Tensor]] = [] if schema is None else [Schema(schema, owner)]
        if penalty not in (None, 1):  # The model's own, as in `Video.ask`.
            self._steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        self._warpers = [transformers.TopKLogitsWarper(request.top_k)] if request.top_k else []
        self._warpers += [transformers.TopPLogitsWarper(request.top_p)] if request.top_p < 1 else []

    def __call__(self, logits: Tensor, prompt: list[int], answer: list[int]) -> int:
        request, scores = self._request, logits[None].float().cpu()
        check_finite(scores.amax())
        ids = torch.tensor([prompt + answer] if self._steps else [[]])
        for step in self._steps:
            scores = step(ids, scores)
        if answer and (request.frequency_penalty or request.presence_penalty):
            counts = torch.bincount(torch.tensor(answer), minlength=scores.shape[1])
            scores = scores - request.frequency_penalty * counts - request.presence_penalty * (counts > 0)
        if request.temperature < 1e-5:
            return int(scores.numpy().argmax())
        scores = scores / request.temperature
        for warper in self._warpers:
            scores = warper(ids, scores)
        return int(torch.multinomial(scores.softmax(1), 1, generator=self._generator))


class Generation:
    """The scheduler gives it each step's logits. `emit` gets pieces of text, and then `Ended` or an error."""

    def __init__(
        self,
        begun: Begun,
        sampler: Sampler,
        owner: Loaded,
        max_tokens: int,
        stop: list[str],
        emit: Callable[[Event], None],
        gone: threading.Event,
    ) -> None:
        self.cache, self.logits, self.emit, self.gone = begun.cache, begun.logits, emit, gone
        self._prompt, self._sampler, self._most, self._stops = begun.prompt, sampler, max_tokens, stop
        self._builder, ends = owner.processor.builder, owner.model.generation_config.eos_token_id
        self._end_ids = {self._builder.stop_id, *(ends if isinstance(ends, list) else [ends])}
        self._tokens, self._sent = list[int](), 0

    def next_token(self) -> int | None:
        """Choose a token from `logits`, and send what text is now certain. None means that the answer has ended."""
        self._tokens.append(token := self._sampler(self.logits, self._prompt, self._tokens))
        text = self._builder.safe.decode(self._tokens).lstrip()
        cut = min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)
        stopped = token in self._end_ids or cut is not None
        ended = stopped or len(self._tokens) == self._most
        # Half a letter, white space and the beginning of a stop string all wait for what follows them.
        certain = (text[:cut] if ended else self._without_a_beginning(text.rstrip("\ufffd"))).rstrip()
        if len(certain) > self._sent:
            self.emit(certain[self._sent :])
            self._sent = len(certain)
        if ended:
            self.emit(Ended("stop" if stopped else "length", self._tokens))
        return None if ended else token

    def _without_a_beginning(self, text: str) -> str:
        held = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(held, default=0)]
