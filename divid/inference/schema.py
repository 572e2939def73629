"""Answers that are JSON and obey a schema. llguidance says which tokens may come next."""

import json
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divid.model.loading import Loaded

# No free white space, which a small model would write without end.
_LAYOUT = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}
_vocabularies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # Each takes a second to build.


class Schema:
    """A logits processor for one batch of answers. It is refused at once if it cannot be enforced."""

    def __init__(self, schema: Mapping[str, Any] | type, owner: Loaded) -> None:
        from llguidance import LLMatcher
        from llguidance.hf import from_tokenizer

        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        if not isinstance(schema, Mapping):
            raise TypeError(f"a schema must be a JSON Schema as a dict, or a pydantic model; got {schema!r:.60}")
        processor, size = owner.processor, owner.model.config.text_config.vocab_size
        if processor not in _vocabularies:
            _vocabularies[processor] = from_tokenizer(
                processor.tokenizer, max(size, len(processor.tokenizer)), processor.builder.stop_id
            )
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)  # type: ignore[arg-type]
        self._start = LLMatcher(_vocabularies[processor], grammar, log_level=0)
        if self._start.is_error():
            raise ValueError(f"this JSON schema cannot be enforced: {self._start.get_error().splitlines()[0]}")
        self._matchers: dict[tuple[int, ...], Any] = {}  # by the tokens so far, since beams change places
        self._prompt: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._prompt = input_ids.shape[1] if self._prompt is None else self._prompt
        answers = list(map(tuple, input_ids[:, self._prompt :].tolist()))
        self._matchers = {answer: self._after(answer) for answer in dict.fromkeys(answers)}
        masks = np.stack([np.frombuffer(self._matchers[answer].compute_logit_bias(), np.uint8) for answer in answers])
        return scores.masked_fill(torch.from_numpy(masks[:, : scores.shape[1]] == 0).to(scores.device), -torch.inf)

    def _after(self, answer: tuple[int, ...]) -> Any:
        matcher = self._matchers[answer[:-1]].deep_copy() if answer else self._start
        if answer and not matcher.is_stopped():  # One that has stopped allows only the end.
            matcher.consume_token(answer[-1])
        if matcher.is_error() and len(self._matchers) == 1:
            raise ValueError(f"this JSON schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher
