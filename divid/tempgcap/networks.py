"""The networks that write captions and judge them.

A captioner reads frames at its `size`, or None for their own, and decodes greedily.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from divid.hub.checkpoints import load_weights, model_type, quiet_transformers, read_settings
from divid.hub.encoders import PixelFormat
from divid.inference.model import load
from divid.model.config import DividConfig
from divid.model.registry import VLMS
from divid.video.types import Clip, Size

Caption = tuple[str, bool]  # The text, and whether the model ended it before it ran out of tokens.
_SCORES = range(6)


class DividCaptioner:
    """Whatever `divid.load` loads: a Divid model, SmolVLM2 or LLaVA-OneVision."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        # A VLM keeps every token of every frame, and so stays exactly the model that it was. Here speed comes second.
        settings = {"framework": "full"} if model_type(name) in VLMS else {}
        self.model = load(name, device=device, dtype=dtype, **settings)
        self.size = self.model.processor.reader.geometry.size_for  # Some towers keep a video's aspect.

    def __call__(self, clips: Sequence[Clip], prompt: str, max_new_tokens: int) -> list[Caption]:
        videos = (self.model.open(clip, frames=len(clip.times)) for clip in clips)
        answers = (video.ask(prompt, max_new_tokens=max_new_tokens) for video in videos)
        return [(answer.text, not answer.truncated) for answer in answers]


class TarsierCaptioner:
    """Tarsier is LLaVA with a token after each row of patches and another after each frame."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.pixels = PixelFormat(name)
        self.size: Size | None = self.pixels.size
        self.network = _load(AutoModelForImageTextToText, name, device, dtype)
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
        self.network = _load(AutoModelForImageTextToText, name, device, dtype)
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


def _generate(
    network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, inputs: Mapping[str, Any], max_new_tokens: int
) -> list[Caption]:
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


class Judge:
    """An LLM's score, from 0 to 5, for how much of a caption is static description.

    The score is the digit that it finds likeliest. So it costs one forward pass, and no reply is unreadable.
    """

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.network = _load(AutoModelForCausalLM, name, device, dtype)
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


def _load(model_class: type, name: str, device: str, dtype: str) -> PreTrainedModel:
    """A transformers model, ready to run. The error for one of another kind would list every kind that there is."""
    try:
        return load_weights(model_class, name, dtype=dtype)[0].to(device).eval()
    except ValueError as error:
        cause = str(error).splitlines()[0].removeprefix(f"{name}: ")
        raise ValueError(f"{name}: cannot be loaded for this step: {cause}") from None
