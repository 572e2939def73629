"""How a processor spells each part of a sequence, for those who put sequences together themselves."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divid.model.processing.chat import ChatFormat, Markup, SafeTokenizer
from divid.model.processing.cutting import Cutting, FrameTimes, laid_flat
from divid.model.processing.messages import Dialogue, Media, Message, read_messages
from divid.model.processing.tokens import Tokens
from divid.model.rows.frames import VideoRows
from divid.model.rows.grids import rows_used
from divid.video.read import stream_frames
from divid.video.stream import FrameStream
from divid.video.types import Clip, Size


class Script:
    """A view of a `DividProcessor`. It costs nothing to make, and follows the processor's settings."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._safe: SafeTokenizer = processor._safe
        self._format: ChatFormat = processor._format
        self._cutting: Cutting | None = processor.cutting

    @property
    def special(self) -> dict[str, int]:
        """The special tokens, by their text."""
        return self._safe.special

    @property
    def answer_end(self) -> list[int]:
        """What ends an answer, up to the token that stops generation."""
        return self._safe(self._format.answer_end)

    def invites_thinking(self, question: str) -> bool:
        """Whether the answer will reason first: the question asks for that, or the template opens a thought."""
        return "<think>" in question or self._format.asked.rstrip().endswith("<think>")

    @property
    def stop_id(self) -> int:
        return self.answer_end[-1]

    @property
    def pad_id(self) -> int:
        pad_id = self._processor.tokenizer.pad_token_id
        return self.stop_id if pad_id is None else pad_id

    def read(self, source: Any, num_frames: int | None = None, **options: Any) -> Clip:
        """A video's pictures, at the tower's size."""
        return self.stream(source, num_frames, ahead=0, **options).clip()

    def stream(self, source: Any, num_frames: int | None = None, **options: Any) -> FrameStream:
        """The same, of which nothing has been decoded yet."""
        count = self._processor.num_frames if num_frames is None else num_frames
        return stream_frames(source, count, **{"size": self.size_for, **options})

    def read_all(self, media: Sequence[Media], num_frames: int | None) -> list[Clip]:
        """The videos and images of one message. They share a grid, which is that of the first."""
        clips = list[Clip]()
        for one in media:
            size = partial(self._size_like, clips[0]) if clips else self.size_for
            clips.append(self.read(one.source, num_frames, size=size, **one.options))
        return clips

    def size_for(self, shown: Size) -> Size:
        """The size at which the tower takes a video that a player shows at this one."""
        side = self._processor.frame_size
        return (side, side) if self._cutting is None else self._cutting.size_for(shown, side)

    def _size_like(self, first: Clip, shown: Size) -> Size:
        size, own = (first.frames.shape[1], first.frames.shape[2]), self.size_for(shown)
        if not 0.8 < own[0] * size[1] / (own[1] * size[0]) < 1.25:
            warnings.warn(
                f"a video or image of {shown[1]} x {shown[0]} is stretched to {size[1]} x {size[0]}, the shape of the "
                "first in its message; pad them to one aspect to avoid that",
                stacklevel=1,
            )
        return size

    @property
    def tells_seconds(self) -> bool:
        """Whether the model can know when a frame appears, and not only in which order."""
        return self._writes_time or (self._cutting is not None and self._cutting.ticks_a_second is not None)

    @property
    def _writes_time(self) -> bool:
        return "{timestamp}" in self._processor.frame_template

    def times(self, *videos: Sequence[float], size: Size | None = None) -> FrameTimes:
        """The model's frames, from the times of each video's pictures. With no `size`, they have the most rows."""
        if self._cutting is None:
            return FrameTimes(float(time) for video in videos for time in video)
        return self._cutting.times(videos, size or (self._processor.frame_size,) * 2, self._writes_time)

    def times_of(self, *clips: Clip) -> FrameTimes:
        """The same for pictures that have been read."""
        size = (clips[0].frames.shape[1], clips[0].frames.shape[2]) if clips else None
        return self.times(*(clip.times.tolist() for clip in clips), size=size)

    def frames(self, pictures: Iterable[Tensor]) -> Iterator[Tensor]:
        """One video's pictures [3, height, width] as the tower's frames, as they arrive."""
        return iter(pictures) if self._cutting is None else map(torch.cat, self._cutting.groups(pictures))

    def pixel_values(self, frames: Tensor) -> Tensor:
        """What `frames` gave, stacked, as `forward` takes it."""
        return frames if self._cutting is None else laid_flat(frames, self._processor.frame_size)

    def pixels_of(self, *clips: Clip) -> Tensor:
        """The clips' `pixel_values`. They stay uint8 until the tower, at a quarter of the memory."""
        if self._cutting is None:
            return torch.from_numpy(np.concatenate([clip.frames for clip in clips])).permute(0, 3, 1, 2)
        videos = (torch.tensor(clip.frames).permute(0, 3, 1, 2) for clip in clips)
        return torch.cat([self.pixel_values(torch.stack(list(self.frames(video)))) for video in videos])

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
            before = [self._format.next_turn] if index else [] if has_video else self._opening(dialogue.system)
            answered = prompt or index + 1 < len(dialogue.texts)
            end = self._format.asked if answered else self._format.question_end
            tokens.add(self._safe(*before, text, end), voting=True)
        return tokens

    def video(self, times: Sequence[float], system: str | None = None, rows: VideoRows | None = None) -> Tokens:
        """The lead and the video range. Unless they are `FrameTimes`, the times are those of one video's pictures."""
        times = times if isinstance(times, FrameTimes) else self.times(times)
        processor, rows = self._processor, rows or self._processor.video_rows
        tokens = Tokens(frames=len(times), framing=times.framing)
        tokens.add(self._safe(*self._opening(system), Markup(processor.video_prefix)))
        tokens.lead_rows = len(tokens.ids)
        frame = [processor.frame_token_id] * rows_used(times.framing, rows.per_frame)
        for time in times:
            written = processor.frame_template.replace("{timestamp}", processor.prompts.write_timestamp(time))
            before, after = map(self._safe.markup, written.split("{frame}"))
            tokens.add(before + frame + after)
        trailing = rows.trailing(len(times), times.framing)
        tokens.add([processor.frame_token_id] * trailing + self._safe.markup(processor.video_suffix))
        tokens.video_rows = len(tokens.ids) - tokens.lead_rows
        return tokens

    def question(self, text: str, later_turn: bool = False) -> Tokens:
        """The voters of a turn that follows the video or, in a later turn, an answer."""
        tokens = Tokens()
        tokens.add(self._safe(*[self._format.next_turn] * later_turn, text, self._format.asked), voting=True)
        return tokens

    def own_words(self, later_turn: bool) -> slice:
        """The user's own words among a question's tokens. A space before them may join their first token."""
        before = self._safe.markup(self._format.next_turn.rstrip(" ")) if later_turn else []
        return slice(len(before), -len(self._safe.markup(self._format.asked)) or None)

    def answer(self, text: str, *, ended: bool = False) -> list[int]:
        """An answer that starts with `text` or, if it has `ended`, is `text`."""
        return self._safe(self._format.answer_start, text, *[self._format.answer_end] * ended)

    def _opening(self, system: str | None) -> list[str]:
        if system is None:
            return [self._format.opening]
        if self._format.system_opening is None:
            raise ValueError("this model's chat template has no system message")
        return [self._format.system_opening[0], system, self._format.system_opening[1]]
