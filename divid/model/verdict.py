"""Reading a yes or a no from the model's logits."""

import torch
from torch import Tensor

from divid.model.kv_cache import DividCache
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.running import check_finite


def yes_against_no(
    model: DividForConditionalGeneration, processor: DividProcessor, cache: DividCache, question: str
) -> Tensor:
    """The logit of yes against no as the answer's first token, for each of the cache's sequences."""
    tokens = torch.tensor(processor.builder.question(question).ids).expand(len(cache.sequences), -1)
    logits = model(tokens, voter_mask=torch.ones_like(tokens), cache=cache.fork(), logits_to_keep=1).logits[:, 0]
    words = processor.prompts.frame_yes, processor.prompts.frame_no
    yes, no = (logits[:, _first_tokens(processor, word)].float().logsumexp(1) for word in words)
    check_finite(verdicts := yes - no)
    return verdicts


def _first_tokens(processor: DividProcessor, word: str) -> list[int]:
    """The token that starts `word` as an answer, and that of its lower case. A lone space is no evidence."""
    spellings = [processor.builder.answer(text) for text in (word, word.lower())]
    return sorted({next((t for t in ids if processor.tokenizer.decode([t]).strip()), ids[0]) for ids in spellings})
