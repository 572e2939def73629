"""The image-text encoder that says how well a frame matches a text."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from divid.hub.checkpoints import file_of, load_weights, model_type, quiet_transformers
from divid.hub.encoders import PixelFormat
from divid.hub.errors import ModelError
from divid.hub.identity import checkpoint_id, source_ids
from divid.hub.revisions import revision_of
from divid.model.int8_tower import Int8Tower
from divid.model.tower import frames_per_chunk, in_chunks
from divid.ops.int8 import misfit
from divid.searching.likeness import Floats
from divid.storage.files import StrPath

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
_SHARE_OF_THE_SIDE = 0.7  # Half the patches. Below that, the default encoder no longer tells things apart.
_UNCHANGED = 12.0  # As a converted VLM's `change_threshold`.
_BRIGHT, _MOST_GAIN = 128, 16  # A frame is dark if no value in it reaches the first.
_ALIKE = 0.4  # The squared distance of two embeddings within which their frames get alike verdicts.


def brightened(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """[frames, height, width, 3], with each dark frame scaled up. Both models doubt what they see in the dark."""
    gains = (_BRIGHT / frames.max((1, 2, 3), keepdims=True).clip(_BRIGHT // _MOST_GAIN)).clip(1)
    return frames if (gains == 1).all() else (frames * gains.astype(np.float32)).round().astype(np.uint8)


def as_looks(embeddings: NDArray[np.float16]) -> Floats:
    """Frames' embeddings on the scale of `Footage.looks`."""
    return embeddings.astype(np.float32) * _ALIKE**-0.5


class _Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    end: list[int]
    pad: int


class Matcher:
    """A SigLIP model. It is trained on each pair by itself, so its logit means the same for every text and video.

    Its weights load when they are first needed.

    Attributes:
        size: The (height, width) at which it takes frames.
        identity: All that decides its embeddings.
    """

    def __init__(self, name: StrPath | None, device: torch.device) -> None:
        self.name, self.device = os.fspath(DEFAULT_ENCODER if name is None else name), device
        try:
            kind = model_type(self.name)
        except FileNotFoundError as error:
            raise FileNotFoundError(str(error).replace("model (--model", "encoder (--encoder")) from None
        if kind != "siglip":
            raise ValueError(
                f"{self.name}: a {kind!r} model cannot index videos; give a SigLIP or a fixed-size SigLIP2, whose"
                " scores tell when nothing matches"
            )
        with quiet_transformers():
            self._config = AutoConfig.from_pretrained(self.name, revision=revision_of(self.name))
        vision = self._config.vision_config
        side = round(_SHARE_OF_THE_SIDE * vision.image_size / vision.patch_size)
        self.size = (side * vision.patch_size,) * 2
        self._pixels, self._chunk = PixelFormat(self.name), frames_per_chunk(device, side**2)
        self._int8 = Int8Tower() if device.type == "cpu" and not misfit(vision.hidden_act) else None
        self.identity = [checkpoint_id(self.name), self.size, device.type, self._int8 is not None]

    @torch.inference_mode()
    def embed_frames(self, frames: NDArray[np.uint8]) -> NDArray[np.float16]:
        """uint8 [frames, *size, 3] to unit rows. A frame that has not changed repeats the row before it."""
        tower = self._network.vision_model if self._int8 is None else self._int8.of(self._network.vision_model)

        def encode(chunk: Tensor) -> Tensor:
            pixels = self._pixels.normalise(chunk.permute(0, 2, 3, 1).numpy(), self._network)
            return tower(pixel_values=pixels, interpolate_pos_encoding=True).pooler_output

        pictures = torch.from_numpy(brightened(frames)).permute(0, 3, 1, 2)
        return self._unit(in_chunks(encode, pictures, self._chunk, torch.tensor(_UNCHANGED))).astype(np.float16)

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Unit rows. A text that is longer than the encoder's context is the mean of its pieces."""
        tokenizer, length, rows = self._tokenizer, self._config.text_config.max_position_embeddings, []
        ending, room = tokenizer.end + [tokenizer.pad] * length, length - len(tokenizer.end)
        for text in texts:  # It was trained on lower case, padded to its whole context.
            ids = tokenizer.encode(text.strip().lower())
            cut = [(ids[first : first + room] + ending)[:length] for first in range(0, max(len(ids), 1), room)]
            pieces = torch.tensor(cut, device=self.device)
            rows.append(F.normalize(self._network.text_model(pieces).pooler_output, dim=-1).mean(0))
        return self._unit(torch.stack(rows))

    def logits(self, texts: Floats, frames: NDArray[np.float16]) -> Floats:
        """[texts, frames], from their embeddings."""
        scale, bias = self._network.logit_scale.exp().item(), self._network.logit_bias.item()
        return (torch.from_numpy(texts) @ torch.from_numpy(frames).float().T * scale + bias).numpy()

    @cached_property
    def ids(self) -> list[str]:
        """Its `source_ids`, which a copy in a folder has too."""
        return source_ids(self._network.state_dict())

    @cached_property
    def _network(self) -> Any:
        dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        try:
            with torch.inference_mode(False):
                network = load_weights(AutoModel, self.name, config=self._config, dtype=dtype)[0]
        except (ValueError, OSError) as error:
            raise ModelError(str(error)) from None
        return network.to(self.device).eval()

    @cached_property
    def _tokenizer(self) -> _Tokenizer:
        if self.name == DEFAULT_ENCODER:  # transformers is many times slower to load its large vocabulary.
            from sentencepiece import SentencePieceProcessor

            pieces = SentencePieceProcessor(str(file_of(self.name, "tokenizer.model")))
            return _Tokenizer(pieces.encode, [pieces.eos_id()], pieces.pad_id())
        try:
            with quiet_transformers():
                own = AutoTokenizer.from_pretrained(
                    self.name, revision=revision_of(self.name), split_special_tokens=True
                )
        except ImportError:
            raise ModelError(f"{self.name}: its tokenizer needs: pip install protobuf") from None
        encode = partial(own.encode, add_special_tokens=False, verbose=False)
        return _Tokenizer(encode, own.encode(""), own.pad_token_id)

    def _unit(self, rows: Tensor) -> Floats:
        if not rows.isfinite().all():
            raise ModelError(f"{self.name}: gave NaN or infinity")
        return F.normalize(rows.float(), dim=-1).cpu().numpy()
