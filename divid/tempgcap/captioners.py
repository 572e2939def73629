"""The video captioners. Each reads frames at its `size`, or None for their own, and decodes greedily."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from divid.hub.checkpoints import model_type, quiet_transformers, read_settings
from divid.hub.encoders import PixelFormat
from divid.inference.model import load
from divid.model.config import DividConfig
from divid.model.registry import VLMS
from divid.tempgcap.models import load_network
from divid.video.types import Clip, Size

Caption = tuple[str, bool]  # The text, and whether the model ended it before it ran out of tokens.


class DividCaptioner:
    """Whatever `divid.load` loads: a Divid model, SmolVLM2 or LLaVA-OneVision."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        # A VLM keeps every row of every frame, and so stays exactly the model that it was. Here speed comes second.
        settings = {"framework": "full"} if model_type(name) in VLMS else {}
        self.model = load(name, device=device, dtype=dtype, **settings)
        side = self.model.model.config.vision_config.image_size
        self.size: Size | None = side, side

    def __call__(self, clips: Sequence[Clip], prompt: str, max_new_tokens: int) -> list[Caption]:
        videos = (self.model.open(clip, frames=len(clip.times)) for clip in clips)
        answers = (video.ask(prompt, max_new_tokens=max_new_tokens) for video in videos)
        return [(answer.text, not answer.truncated) for answer in answers]


class TarsierCaptioner:
    """Tarsier is LLaVA with a token after each row of patches and another after each frame."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.pixels = PixelFormat(name)
        self.size: Size | None = self.pixels.size
        self.network = load_network(AutoModelForImageTextToText, name, device, dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, clips: Sequence[Clip], prompt: str, max_new_tokens: int) -> list[Caption]:
        config = self.network.config
        side = config.vision_config.image_size // config.vision_config.patch_size
        frame = ([config.image_token_id] * side + [config.image_newline_idx]) * side + [config.image_new_idx]
        marks = self.tokenizer.convert_ids_to_tokens(config.image_token_id) * len(clips[0].times)
        tokens = self.tokenizer.encode(f"USER: {marks}\n{prompt} ASSISTANT: ")
        row = [each for token in tokens for each in (frame if token == config.image_token_id else [token])]
        ids = torch.tensor([row] * len(clips), device=self.network.device)
        pixels = self.pixels.normalise(np.concatenate([clip.frames for clip in clips]), self.network)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
        return _generate(self.network, self.tokenizer, inputs, max_new_tokens)


class ChatCaptioner:
    """Any other VLM of transformers that takes several images in a chat."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.size: Size | None = None
        self.network = load_network(AutoModelForImageTextToText, name, device, dtype)
        try:
            self.processor = AutoProcessor.from_pretrained(name, padding_side="left")
        except ImportError as error:
            raise ModuleNotFoundError(f"{name}: {' '.join(str(error).split())}") from None

    def __call__(self, clips: Sequence[Clip], prompt: str, max_new_tokens: int) -> list[Caption]:
        content = [*[{"type": "image"}] * len(clips[0].times), {"type": "text", "text": prompt}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        start = self.processor.tokenizer.bos_token
        inputs = self.processor(
            text=[text] * len(clips),
            images=[list(clip.frames) for clip in clips],
            add_special_tokens=not (start and text.startswith(start)),
            padding=True,
            return_tensors="pt",
        )
        inputs = inputs.to(self.network.device, dtype=self.network.dtype)
        return _generate(self.network, self.processor.tokenizer, inputs, max_new_tokens)


def _generate(network: Any, tokenizer: Any, inputs: Any, max_new_tokens: int) -> list[Caption]:
    stop = network.generation_config.eos_token_id
    stops = list({tokenizer.eos_token_id, *(stop if isinstance(stop, list) else [stop])} - {None})
    with quiet_transformers():
        output = network.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops)
    captions = []
    for reply in output[:, inputs["input_ids"].shape[1] :].tolist():
        length = next((index for index, token in enumerate(reply) if token in stops), len(reply))
        captions.append((tokenizer.decode(reply[:length], skip_special_tokens=True).strip(), length < len(reply)))
    return captions


Captioner = DividCaptioner | TarsierCaptioner | ChatCaptioner


def load_captioner(name: str, device: str, dtype: str) -> Captioner:
    """The captioner that suits the checkpoint."""
    if model_type(name) in (DividConfig.model_type, *VLMS):
        return DividCaptioner(name, device, dtype)
    if model_type(name) == "llava" and "image_new_idx" in (read_settings(name, "config.json") or {}):
        return TarsierCaptioner(name, device, dtype)
    return ChatCaptioner(name, device, dtype)
