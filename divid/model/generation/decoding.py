"""Single-token steps. They reuse one plan whose tensors advance in place, so a step can be compiled or captured."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from divid.model.backbones.language import check_length
from divid.model.config import DividConfig
from divid.model.rows.batch import Piece
from divid.model.rows.cache import DividCache
from divid.model.rows.frames import Frames
from divid.model.rows.glue import norm
from divid.model.rows.plan import Plan
from divid.model.rows.planner import pack
from divid.model.variants.choice import rules_of

_NO_FRAMES = Frames(torch.empty(0, device="cpu"))  # A step chooses no keyframes.


class Decoding:
    """The plan of a cache's next steps, good until a block is full or the store moves."""

    def __init__(self, config: DividConfig, cache: DividCache) -> None:
        assert cache.store is not None
        one_token = Piece.of([0])
        packed = pack(
            rules_of(config), [one_token] * len(cache.conversations), cache.store.frames, cache, decoding=True
        )
        self.plan, self.conversations = packed.plan, packed.conversations
        self._config = config
        self.stage: Any = None  # where its steps are replayed; False once they have been found not to be

    def can_advance(self) -> bool:
        assert self.plan.store is not None
        unmoved = self.plan.frame_of_row is self.plan.store.frame_of_row
        return unmoved and all(c.text_rows < len(c.block.rows) for c in self.conversations)

    def advance(self) -> None:
        """Move the plan on by one token."""
        assert self.plan.layout is not None
        check_length(self._config.text_config, 1 + max(c.length for c in self.conversations))
        self.plan.layout.advance()
        self.plan.positions += 1
        self.plan.slots += 1
        self.conversations = [replace(c, text_rows=c.text_rows + 1) for c in self.conversations]


@torch.compiler.disable
def begin_step(config: DividConfig, cache: DividCache) -> Decoding:
    """The plan for the cache's next token."""
    decoding, cache.decoding = cache.decoding, None  # A step that fails must not leave an advanced plan behind.
    if decoding is None or not decoding.can_advance():
        return Decoding(config, cache)
    decoding.advance()
    return decoding


@torch.compiler.disable
def end_step(cache: DividCache, decoding: Decoding) -> None:
    """Record a step that has succeeded."""
    cache.conversations, cache.decoding = decoding.conversations, decoding
    cache.columns += 1


def step(model: Any, tokens: Tensor, plan: Plan) -> Tensor:
    """One token a sequence. This reads tensors only, so one compiled or captured step serves every length."""
    hidden = model.model(model.model.embed_tokens(tokens), _NO_FRAMES, plan)
    return model.lm_head(norm(model.model.norm, hidden)[0])


def decode(model: Any, input_ids: Tensor, cache: DividCache, cuda_graph: bool) -> Tensor:
    """The logits that follow one more token of each sequence, which the cache then holds."""
    decoding = begin_step(model.config, cache)
    tokens = input_ids[:, 0].to(decoding.plan.positions.device)
    if cuda_graph and (replayed := model._graphs.replay(model, partial(step, model), decoding, cache, tokens)):
        logits, rows = replayed
        cache.unwritten.append(rows)
    else:
        cache._settle()
        logits = step(model, tokens, decoding.plan)
    end_step(cache, decoding)
    return logits[:, None]
