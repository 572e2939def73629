"""Asking the model whether one frame shows a query."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from divid.hub.identity import source_ids
from divid.model.conversion import OWN_WEIGHTS
from divid.model.frames import Frames
from divid.model.geometry import FrameTimes, FrameTokens, Framing
from divid.model.kv_cache import DividCache
from divid.model.loading import Loaded
from divid.model.prefill import encode_still
from divid.model.running import check_finite, evaluating, unwrapped
from divid.storage.disk_cache import digest

_STILLS_KEPT = 32


class FrameChecker:
    """Each frame is shown in full and by itself. The latest stay encoded, for other queries."""

    def __init__(self, owner: Loaded) -> None:
        self._model, self._processor = owner.model, owner.processor
        self._stills: dict[Hashable, DividCache] = {}

    @cached_property
    def ids(self) -> list[str]:
        """Names all that decides a verdict, as `source_ids` does."""
        prompts, weights = self._processor.prompts, unwrapped(self._model).state_dict()
        own = {name: weight for name, weight in weights.items() if not OWN_WEIGHTS.match(name)}
        wording = [prompts.frame_question, prompts.frame_yes, prompts.frame_no, self._processor.frame_template]
        return [digest(one, wording, self._model.config.keyframe_grid) for one in source_ids(own)]

    @property
    def nbytes(self) -> int:
        caches = [still.kv for still in list(self._stills.values()) if still.kv is not None]
        return sum(tensor.nbytes for kv in caches for pair in kv.layers.values() for tensor in pair)

    def verdict(self, query: str, key: Hashable, see: Callable[[], tuple[Tensor, Framing]]) -> float:
        """The logit of yes against no as the answer's first token.

        `key` names the frame. If it is new, `see` gives its tokens, [1, patches, hidden], and its video's framing.
        """
        processor, words = self._processor, (self._processor.prompts.frame_yes, self._processor.prompts.frame_no)
        tokens = torch.tensor([processor.builder.question(processor.prompts.ask_presence(query)).ids])
        with evaluating(self._model):
            self._stills[key] = still = self._stills.pop(key) if key in self._stills else self._encode(*see())
            if len(self._stills) > _STILLS_KEPT:
                del self._stills[next(iter(self._stills))]
            logits = self._model(tokens, None, torch.ones_like(tokens), cache=still.fork(), logits_to_keep=1).logits
        yes, no = (logits[0, 0, self._first_tokens(word)].float().logsumexp(0) for word in words)
        check_finite(verdict := yes - no)
        return verdict.item()

    def _encode(self, features: Tensor, framing: Framing) -> DividCache:
        whole = FrameTokens(per_frame=features.shape[1], end_rows=int(self._model.config.video_end_row))
        tokens = replace(self._processor.builder, frame_tokens=whole).video(FrameTimes([0.0], framing.still())).ids
        return encode_still(unwrapped(self._model), tokens, Frames(features), whole, framing.still())

    def _first_tokens(self, word: str) -> list[int]:
        """The token that starts `word` as an answer, and that of its lower case. A lone space is no evidence."""
        spellings = [self._processor.builder.answer(text) for text in (word, word.lower())]
        decode = self._processor.tokenizer.decode
        return sorted({next((token for token in ids if decode([token]).strip()), ids[0]) for ids in spellings})
