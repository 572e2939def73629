"""A tokenizer's chat template as a few pieces of text, and tokenizing in which a user's text stays text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For a tokenizer that has no template."""

# Stand-ins for each message, from Unicode's private area. Real text never goes through the template.
_SYSTEM, _QUESTION, _ANSWER, _NEXT = "\ue000", "\ue001", "\ue002", "\ue003"


class Markup(str):
    """Text from a template, in which special tokens count as such."""

    __slots__ = ()


class SafeTokenizer:
    """Tokenizes a mix of markup and plain text as the whole would be, but finds special tokens only in the markup."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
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
        if text not in self._markup:
            if len(self._markup) > 100_000:
                self._markup.clear()
            self._markup[text] = self(Markup(text))
        return self._markup[text]

    def _plain(self, text: str) -> list[int]:
        if not text:
            return []
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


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
    def of(cls, tokenizer: Any, template: str, safe: SafeTokenizer) -> Self:
        def render(messages: Iterable[tuple[str, str]], prompt: bool = False) -> str:
            chat = [{"role": role, "content": content} for role, content in messages]
            return tokenizer.apply_chat_template(
                chat, chat_template=template, tokenize=False, add_generation_prompt=prompt, enable_thinking=False
            )

        turn = [("user", _QUESTION), ("assistant", _ANSWER)]
        opening, found, asked = render(turn[:1], prompt=True).partition(_QUESTION)
        if not found:
            raise ValueError("the chat template drops a message whose content is a string; give it one that keeps it")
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
