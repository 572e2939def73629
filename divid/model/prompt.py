"""From text and frame times to padded tokens, by the tokenizer's chat template. A user's text stays text."""

import copy
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from itertools import islice
from typing import Self

import numpy as np
import torch
from jinja2 import TemplateError
from tokenizers import AddedToken
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from divid.data.prompts import Prompts
from divid.model.batch import IGNORED
from divid.model.geometry import SQUARE, FrameReader, FrameTimes, FrameTokens, Framing
from divid.model.messages import Dialogue, Message, read_messages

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

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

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
    before_text: str  # the end of both openings, if the template puts it after a video and not before
    asked: Markup  # ends the question and prompts the answer
    question_end: Markup  # ends the question only
    answer_start: Markup
    answer_end: Markup  # up to the token that stops generation
    next_turn: Markup

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, template: str, safe: SafeTokenizer, video_mark: str) -> Self:
        """`video_mark` is what the template writes for a video, if the backbone needs that to be asked."""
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
        before_video = opening
        if video_mark and as_parts:
            content = [{"type": "video"}, {"type": "text", "text": _QUESTION}]
            shown = tokenizer.apply_chat_template(
                [{"role": "user", "content": content}], chat_template=template, tokenize=False
            )
            before_video = shown.partition(video_mark)[0] if video_mark in shown else opening
        return cls(
            opening=Markup(opening),
            before_text=opening[len(before_video) :] if opening.startswith(before_video) else "",
            system_opening=(Markup(before), Markup(after)) if found else None,
            asked=Markup(asked),
            question_end=Markup(render(turn[:1]).partition(_QUESTION)[2]),
            answer_start=Markup(before_answer[len(asked) :] if before_answer.startswith(asked) else ""),
            answer_end=Markup(between[: stop.end()] if stop else tokenizer.eos_token),
            next_turn=Markup(between[stop.end() :] if stop else between),
        )


@dataclass
class Tokens:
    """One sequence: lead, video, then turns."""

    ids: list[int] = field(default_factory=list)
    voters: list[bool] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    lead_tokens: int = 0
    video_tokens: int = 0
    frames: int = 0
    framing: Framing = SQUARE

    def add(self, ids: list[int], *, voting: bool = False, labelled: bool = False) -> None:
        self.ids += ids
        self.voters += [voting] * len(ids)
        self.labels += ids if labelled else [IGNORED] * len(ids)


@dataclass(frozen=True, kw_only=True)
class PromptBuilder:
    """Spells each part of a sequence as a backbone expects it. `DividProcessor` describes the fields, and makes one."""

    safe: SafeTokenizer
    chat: ChatFormat
    reader: FrameReader
    prompts: Prompts
    frame_template: str
    video_prefix: str
    video_intro: str
    video_suffix: Sequence[str]
    frame_token_id: int
    frame_tokens: FrameTokens
    pad_token_id: int | None

    @property
    def special(self) -> dict[str, int]:
        """The special tokens, by their text."""
        return self.safe.special

    @property
    def answer_end(self) -> list[int]:
        """What ends an answer, up to the token that stops generation."""
        return self.safe(self.chat.answer_end)

    def invites_thinking(self, question: str) -> bool:
        """Whether the answer will reason first: the question asks for that, or the template opens a thought."""
        return "<think>" in question or self.chat.asked.rstrip().endswith("<think>")

    @property
    def stop_id(self) -> int:
        return self.answer_end[-1]

    @property
    def pad_id(self) -> int:
        pad_id = self.pad_token_id
        return self.stop_id if pad_id is None else pad_id

    def conversation(
        self, messages: Sequence[Message], times: Sequence[float] | None, prompt: bool = False, speech: str = ""
    ) -> Tokens:
        """Messages of text, on a video whose frames stand at `times`. `prompt` asks for the next answer."""
        return self.dialogue(read_messages(messages), times, prompt, speech)

    def dialogue(self, dialogue: Dialogue, times: Sequence[float] | None, prompt: bool, speech: str = "") -> Tokens:
        """The same for messages that have been read."""
        if prompt and len(dialogue.texts) % 2 == 0:
            raise ValueError("add_generation_prompt needs a conversation that ends with a user message")
        has_video = times is not None and len(times) > 0
        tokens = self.video(times, dialogue.system, speech) if times is not None and has_video else Tokens()
        for index, text in enumerate(dialogue.texts):
            if index % 2:
                tokens.add(self.answer(text, ended=True), labelled=True)
                continue
            before = [self.chat.next_turn] if index else [] if has_video else self._opening(dialogue.system)
            answered = prompt or index + 1 < len(dialogue.texts)
            end = self.chat.asked if answered else self.chat.question_end
            tokens.add(self.safe(*before, text, end), voting=True)
        return tokens

    def continued(self, dialogue: Dialogue, times: Sequence[float] | None, prompt: bool) -> Tokens:
        """As `dialogue`, without the tokens that end the last answer."""
        if prompt or len(dialogue.texts) % 2:
            raise ValueError(
                "continue_final_message needs a conversation that ends with the assistant, and no add_generation_prompt"
            )
        tokens = self.dialogue(replace(dialogue, texts=dialogue.texts[:-1]), times, True)
        tokens.add(self.answer(dialogue.texts[-1]), labelled=True)
        return tokens

    def video(self, times: Sequence[float], system: str | None = None, speech: str = "") -> Tokens:
        """The lead and the video. Unless they are `FrameTimes`, the times are those of one video's pictures.

        `speech` is plain text that follows the frames. It counts as part of the video, so it is encoded only once.
        """
        times = times if isinstance(times, FrameTimes) else self.reader.times(times)
        tokens = Tokens(frames=len(times), framing=times.framing)
        *opening, last = self._opening(system)
        lead = [*opening, Markup(last.removesuffix(self.chat.before_text) + self.video_prefix)]
        frame = [self.frame_token_id] * times.framing.tokens(self.frame_tokens.per_frame)
        suffix, rest = [token for piece in self.video_suffix for token in self.safe.markup(piece)], iter(times)
        for index, (frames, duration) in enumerate(times.videos):
            intro = Markup(self._intro(frames, duration))
            tokens.add(suffix + self.safe(intro) if index and intro else [] if index else self.safe(*lead, intro))
            tokens.lead_tokens = tokens.lead_tokens if index else len(tokens.ids)
            for time in islice(rest, frames):
                written = self.frame_template.replace("{timestamp}", self.prompts.write_timestamp(time))
                before, after = map(self.safe.markup, written.split("{frame}"))
                tokens.add(before + frame + after)
        tokens.add(
            [self.frame_token_id] * self.frame_tokens.trailing(len(times), times.framing) + suffix + self.safe(speech)
        )
        tokens.video_tokens = len(tokens.ids) - tokens.lead_tokens
        return tokens

    def question(self, text: str, later_turn: bool = False) -> Tokens:
        """The voters of a turn that follows the video or, in a later turn, an answer."""
        tokens = Tokens()
        tokens.add(self.safe(*[self.chat.next_turn] * later_turn, text, self.chat.asked), voting=True)
        return tokens

    def own_words(self, later_turn: bool) -> slice:
        """The user's own words among a question's tokens. A space before them may join their first token."""
        before = self.safe.markup(self.chat.next_turn.rstrip(" ")) if later_turn else []
        return slice(len(before), -len(self.safe.markup(self.chat.asked)) or None)

    def answer(self, text: str, *, ended: bool = False) -> list[int]:
        """An answer that starts with `text` or, if it has `ended`, is `text`."""
        return self.safe(self.chat.answer_start, text, *[self.chat.answer_end] * ended)

    def counts(self, most: int) -> list[list[int]] | None:
        """The introduction's tokens around the number of frames: before it, after it, and then it from 1 to `most`."""
        before, found, after = self.video_intro.partition("{frames}")
        if not found:
            return None
        # From the second word on, since the first may join what comes before the introduction.
        before, space = before[before.index(" ") :].rstrip(" "), " " * before.endswith(" ")
        parts = before, after.partition("{")[0].rstrip(" "), *(space + _in_words(n) for n in range(1, most + 1))
        return [self.safe.markup(part) for part in parts]

    def _intro(self, frames: int, duration: float) -> str:
        count = _in_words(frames) if "{frames}" in self.video_intro else ""
        return self.video_intro.format(frames=count, duration=timedelta(seconds=int(duration)))

    def _opening(self, system: str | None) -> list[str]:
        if system is None:
            return [self.chat.opening]
        if self.chat.system_opening is None:
            raise ValueError("this model's chat template has no system message")
        return [self.chat.system_opening[0], system, self.chat.system_opening[1]]


def _in_words(number: int) -> str:
    from num2words import num2words  # Only SmolVLM2's prompt needs it.

    return num2words(number)


def pad(sequences: Sequence[Tokens], first_frames: Sequence[int], pad_id: int, side: str = "left") -> dict[str, Tensor]:
    """All of `forward`'s arguments but the frames. `first_frames` says where each sequence's frames start in those."""
    if side not in ("left", "right"):
        raise ValueError(f"padding_side is {side!r}; choose left or right")
    length = max(len(sequence.ids) for sequence in sequences)

    def padded(lists: Sequence[Sequence[int]], filler: int) -> Tensor:
        table = np.full((len(lists), length), filler, np.int64)
        for line, ids in zip(table, lists, strict=True):
            start = length - len(ids) if side == "left" else 0
            line[start : start + len(ids)] = ids
        return torch.from_numpy(table)

    layouts = [
        (s.lead_tokens, s.video_tokens, first, first + s.frames) if s.frames else (0, 0, 0, 0)
        for s, first in zip(sequences, first_frames, strict=True)
    ]
    framings = {first: s.framing for s, first in zip(sequences, first_frames, strict=True) if s.frames}
    frames = [frame for first in sorted(framings) for frame in framings[first].frame_layout()]
    return {
        "input_ids": padded([s.ids for s in sequences], pad_id),
        "attention_mask": padded([[1] * len(s.ids) for s in sequences], 0),
        "voter_mask": padded([s.voters for s in sequences], 0),
        "video_layout": torch.tensor(layouts),
        **({"frame_layout": torch.tensor(frames)} if frames else {}),
        "labels": padded([s.labels for s in sequences], IGNORED),
    }
