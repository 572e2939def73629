"""The prompts of one round of sampling. Each video is decoded once, and a frozen tower sees it once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divid.model.processing import DividProcessor
from divid.model.running import evaluating
from divid.training.trl.dataset import Chat, Row, chat_of
from divid.video.types import Clip

_SOURCES = ("path", "url", "video", "image")


class Prompt(NamedTuple):
    """A row's chat, with its videos decoded."""

    chat: Chat
    clips: tuple[Clip, ...]


class Round:
    """Makes the model's inputs for any of its rows, as TRL cuts them into passes.

    Args:
        rows: The data set's, one for each completion.
        processor: The model's.
        tower: A frozen one, whose features then serve sampling, the reference and the loss. Or None.
    """

    def __init__(self, rows: Sequence[Row], processor: DividProcessor, tower: Any) -> None:
        self._processor, self._tower = processor, tower
        self._clips: dict[str, Clip] = {}
        self._features: dict[tuple[Clip, ...], Tensor] = {}
        self._prompts = [self._decode(chat_of(row, "prompt")) for row in rows]

    def inputs(self, rows: Sequence[int]) -> dict[str, Any]:
        """All that the processor returns for these rows, padded on the left."""
        prompts = [self._prompts[row] for row in rows]
        chats = [prompt.chat for prompt in prompts]
        inputs = dict(self._processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=True))
        if self._tower is None or "pixel_values" not in inputs:
            return inputs
        pixels, frames = inputs.pop("pixel_values"), inputs["video_layout"][:, 2:].tolist()
        videos = {prompt.clips: slice(*own) for prompt, own in zip(prompts, frames, strict=True) if prompt.clips}
        for clips, own in videos.items():
            if clips not in self._features:
                grid = inputs["frame_layout"][own.start, :2] if "frame_layout" in inputs else None
                with evaluating(self._tower, torch.no_grad):
                    self._features[clips] = self._tower(pixels[own], grid=grid)
        return inputs | {"tower_features": torch.cat([self._features[clips] for clips in videos])}

    def _decode(self, chat: Chat) -> Prompt:
        clips = []
        for parts in (message["content"] for message in chat):
            for index, part in enumerate(parts):
                key = next((key for key in _SOURCES if key in part), None)
                options = {name: part[name] for name in ("start", "end", "times") if name in part}
                if key is None or part.keys() != {"type", key, *options}:  # Text, or what the processor will refuse.
                    continue
                source = part[key]
                name = repr((source if isinstance(source, str | bytes | list) else id(source), options))
                if name not in self._clips:
                    self._clips[name] = self._processor.reader.read(source, **options)
                clips.append(self._clips[name])
                parts[index] = {"type": part["type"], "video": clips[-1]}
        return Prompt(chat, tuple(clips))
