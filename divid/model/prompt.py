"""From text and frame times to tokens, and padding those into the model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from divid.data.prompts import Prompts
from divid.model.batch import IGNORED
from divid.model.chat_template import ChatFormat, Markup, SafeTokenizer
from divid.model.frame_reader import FrameReader
from divid.model.geometry import SQUARE, FrameTimes, FrameTokens, Framing
from divid.model.messages import Dialogue, Message, read_messages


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
    video_suffix: str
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

    def conversation(self, messages: Sequence[Message], times: Sequence[float] | None, prompt: bool = False) -> Tokens:
        """Messages of text, on a video whose frames stand at `times`. `prompt` asks for the next answer."""
        return self.dialogue(read_messages(messages), times, prompt)

    def dialogue(self, dialogue: Dialogue, times: Sequence[float] | None, prompt: bool) -> Tokens:
        """The same for messages that have been read."""
        if prompt and len(dialogue.texts) % 2 == 0:
            raise ValueError("add_generation_prompt needs a conversation that ends with a user message")
        has_video = times is not None and len(times) > 0
        tokens = self.video(times, dialogue.system) if times is not None and has_video else Tokens()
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

    def video(self, times: Sequence[float], system: str | None = None) -> Tokens:
        """The lead and the video. Unless they are `FrameTimes`, the times are those of one video's pictures."""
        times = times if isinstance(times, FrameTimes) else self.reader.times(times)
        tokens = Tokens(frames=len(times), framing=times.framing)
        tokens.add(self.safe(*self._opening(system), Markup(self.video_prefix)))
        tokens.lead_tokens = len(tokens.ids)
        frame = [self.frame_token_id] * times.framing.tokens(self.frame_tokens.per_frame)
        for time in times:
            written = self.frame_template.replace("{timestamp}", self.prompts.write_timestamp(time))
            before, after = map(self.safe.markup, written.split("{frame}"))
            tokens.add(before + frame + after)
        trailing = self.frame_tokens.trailing(len(times), times.framing)
        tokens.add([self.frame_token_id] * trailing + self.safe.markup(self.video_suffix))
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

    def _opening(self, system: str | None) -> list[str]:
        if system is None:
            return [self.chat.opening]
        if self.chat.system_opening is None:
            raise ValueError("this model's chat template has no system message")
        return [self.chat.system_opening[0], system, self.chat.system_opening[1]]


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
