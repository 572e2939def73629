"""A tokenizer's chat template as a few pieces of text, and tokenizing in which a user's text stays text."""

import copy
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Self

from jinja2 import TemplateError
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For a tokenizer that has no template."""

# Stand-ins for each message, from Unicode's private area. Real text never goes through the template.
_SYSTEM, _QUESTION, _ANSWER, _NEXT = "\ue000", "\ue001", "\ue002", "\ue003"

# A template that prints the date would change the lead, and so every encoded video, each day. This is Llama's default.
_TODAY = date(2024, 7, 26)

_tokenizing = threading.Lock()  # transformers keeps `split_special_tokens` in the tokenizer, which threads share.


class Markup(str):
    """Text from a template, in which special tokens count as such."""

    __slots__ = ()


class SafeTokenizer:
    """Tokenizes a mix of markup and plain text as the whole would be, but finds special tokens only in the markup."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        added = tokenizer.added_tokens_decoder
        # Some control tokens, such as Qwen's <think>, are not marked as special.
        unmarked = [t.content for t in added.values() if not t.special and re.fullmatch(r"<.+>", t.content)]
        self._tokenizer = copy.deepcopy(tokenizer) if unmarked else tokenizer
        if unmarked:
            self._tokenizer.add_tokens([AddedToken(text, special=True) for text in unmarked], special_tokens=True)
        self.special = {t.content: index for index, t in added.items() if t.special or t.content in unmarked}
        longest_first = sorted(self.special, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._markup: dict[str, list[int]] = {}

    def __call__(self, *parts: str) -> list[int]:
        tokens, run = [], ""
        for part in parts:
            for index, piece in enumerate(self.pattern.split(part) if isinstance(part, Markup) else [part]):
                if index % 2:
                    tokens += [*self._plain(run), self.special[piece]]
                    run = ""
                else:
                    run += piece
        return tokens + self._plain(run)

    def markup(self, text: str) -> list[int]:
        """The same for markup alone, remembered: timestamps recur in every sample."""
        if (tokens := self._markup.get(text)) is None:
            if len(self._markup) > 100_000:
                self._markup.clear()
            tokens = self._markup[text] = self(Markup(text))
        return tokens

    def _plain(self, text: str) -> list[int]:
        if not text:
            return []
        with _tokenizing:
            return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """opening question [asked answer_start answer answer_end] next_turn question [asked ...

    Every turn is written as the template writes the last one, so that a cached chat equals one tokenized whole.
    """

    opening: Markup
    system_opening: tuple[Markup, Markup] | None  # around a system message, in place of `opening`
    asked: Markup  # ends the question and prompts the answer
    question_end: Markup  # ends the question only
    answer_start: Markup
    answer_end: Markup  # up to the token that stops generation
    next_turn: Markup

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, template: str, safe: SafeTokenizer) -> Self:
        template = re.sub(
            r"strftime_now\(\s*(['\"])(.*?)\1\s*\)", lambda call: repr(_TODAY.strftime(call[2])), template
        )

        def render(messages: Iterable[tuple[str, str]], prompt: bool = False) -> str:
            chat = [{"role": r, "content": [{"type": "text", "text": c}] if as_parts else c} for r, c in messages]
            options = {"tokenize": False, "add_generation_prompt": prompt, "enable_thinking": False}
            return tokenizer.apply_chat_template(chat, chat_template=template, **options)

        turn = [("user", _QUESTION), ("assistant", _ANSWER)]
        as_parts = False
        as_parts = _QUESTION not in render(turn[:1])  # Many VLMs' templates read only lists of parts.
        opening, found, asked = render(turn[:1], prompt=True).partition(_QUESTION)
        if not found:
            raise ValueError(f"{tokenizer.name_or_path}: its chat template drops the user's text; replace the template")
        before_answer = render(turn).partition(_QUESTION)[2].partition(_ANSWER)[0]
        between = render([*turn, ("user", _NEXT)]).partition(_ANSWER)[2].partition(_NEXT)[0]
        stop = safe.pattern.search(between)
        if stop is None and tokenizer.eos_token is None:
            raise ValueError("neither the chat template nor the tokenizer has a token that ends an answer")
        try:
            before, found, after = render([("system", _SYSTEM), turn[0]]).partition(_QUESTION)[0].partition(_SYSTEM)
        except TemplateError:  # This template has no system role.
            before, found, after = "", "", ""
        return cls(
            opening=Markup(opening),
            system_opening=(Markup(before), Markup(after)) if found else None,
            asked=Markup(asked),
            question_end=Markup(render(turn[:1]).partition(_QUESTION)[2]),
            answer_start=Markup(before_answer[len(asked) :] if before_answer.startswith(asked) else ""),
            answer_end=Markup(between[: stop.end()] if stop else tokenizer.eos_token),
            next_turn=Markup(between[stop.end() :] if stop else between),
        )
