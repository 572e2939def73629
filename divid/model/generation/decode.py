"""The decode step: one more token for each sequence of any number of caches.

Each cache has a plan whose tensors advance in place, so a step can be compiled or captured. Nothing else is kept
between steps, so sequences on different videos join or leave by being passed or not.
"""

from collections import abc
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from divid.model.backbones.language import check_length
from divid.model.batch import Sequence
from divid.model.context import ForwardContext, Keyframes
from divid.model.decoder import Embeddings
from divid.model.kv_cache import DividCache
from divid.model.packing import PackingRules, pack
from divid.ops.int8_llm import Keys

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model


class DecodePlan:
    """The plan of a cache's next steps. It is good until a block is full or the KV cache moves."""

    def __init__(self, rules: PackingRules, cache: DividCache, keyframes: Keyframes) -> None:
        assert cache.kv is not None
        plan = pack(rules, [Sequence.of([0])] * len(cache.sequences), cache.kv.frames, cache, decoding=True)
        self.context = ForwardContext(plan=plan, keyframes=keyframes, cached_keys=cache.keyframes, decoding=True)
        self.sequences = list(plan.sequences)  # as they are after the step
        self.graph_key: object = None  # of the graph that replays its steps; False once there has proved to be none
        self.native_keys: Keys | None = None  # what a native step on a CPU reads
        self._text_config = rules.config.text_config

    def can_advance(self) -> bool:
        plan = self.context.plan
        unmoved = plan.kv is not None and plan.frame_of_row is plan.kv.frame_of_row
        return unmoved and all(sequence.text_tokens < len(sequence.block.slots) for sequence in self.sequences)

    def advance(self) -> None:
        """Move on by one token."""
        check_length(self._text_config, 1 + max(sequence.length for sequence in self.sequences))
        self.context.layout.advance()
        self.context.plan.positions.add_(1)
        self.context.plan.slots.add_(1)
        self.sequences = [replace(sequence, text_tokens=sequence.text_tokens + 1) for sequence in self.sequences]


def decode(model: "Model", caches: abc.Sequence[DividCache], tokens: Tensor, cuda_graph: bool = False) -> Tensor:
    """[sequences, vocabulary]: the logits that follow `tokens`, one for each sequence of each cache in turn."""
    plans = [begin_step(model, cache) for cache in caches]
    tokens = tokens.to(plans[0].context.plan.positions.device)
    logits = model.graphs.replay(model, partial(step, model), caches, plans, tokens) if cuda_graph else None
    if logits is None:
        for cache in caches:
            cache.flush()
        logits = model.cpu_step.run(model, tokens, plans)
    if logits is None:
        logits = step(model, tokens, *(plan.context for plan in plans))
    for cache, plan, own in zip(caches, plans, tokens.clone().split([len(c.sequences) for c in caches]), strict=True):
        end_step(cache, plan, own)
    return logits


def step(model: "Model", tokens: Tensor, *contexts: ForwardContext) -> Tensor:
    """This reads tensors only, so one compiled or captured step serves every length."""
    return model.logits(model.model(Embeddings(model.model.embed_tokens(tokens)), *contexts))


@torch.compiler.disable
def begin_step(model: "Model", cache: DividCache) -> DecodePlan:
    """The plan for the cache's next token."""
    plan, cache.decode_plan = cache.decode_plan, None  # A step that fails must not leave an advanced plan behind.
    if plan is None or not plan.can_advance():
        return DecodePlan(model.method.packing_rules(), cache, Keyframes(tables=model.model.no_keyframes()))
    plan.advance()
    return plan


@torch.compiler.disable
def end_step(cache: DividCache, plan: DecodePlan, tokens: Tensor) -> None:
    """Record a step that has succeeded."""
    cache.sequences, cache.decode_plan = plan.sequences, plan
    cache.decoded += (tokens,)
    cache.columns += 1
