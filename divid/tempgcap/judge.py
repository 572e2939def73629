"""An LLM's score, from 0 to 5, for how much of a caption is static description."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from divid.tempgcap.models import load_network

_SCORES = range(6)


class Judge:
    """The score is the digit that the LLM finds likeliest. So it costs one forward pass, and no reply is unreadable."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.network = load_network(AutoModelForCausalLM, name, device, dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{name}: has no chat template; the judge must be an instruction-tuned LLM")
        replies = [self._tokens("Score it.", score) for score in _SCORES]
        self.digits = [reply[-1] for reply in replies]
        if len(set(self.digits)) < len(_SCORES) or any(reply[:-1] != replies[0][:-1] for reply in replies):
            raise ValueError(f"{name}: its tokenizer has no token for each digit from 0 to 5; choose another judge")

    def __call__(self, questions: Sequence[str]) -> list[int]:
        """The score that answers each question."""
        rows = [self._tokens(question, 0)[:-1] for question in questions]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=self.network.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=ids.device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = self.network(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, use_cache=False)
        logits = output.logits[:, -1, self.digits]
        if logits.isnan().any():
            raise ValueError("the judge gave NaN; set dtype to float32 or bfloat16")
        return logits.argmax(1).tolist()

    def _tokens(self, question: str, score: int) -> list[int]:
        messages = [{"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self.tokenizer.encode(f"{prompt}Score: {score}", add_special_tokens=False)
