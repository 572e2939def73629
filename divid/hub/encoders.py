"""Frozen image and text encoders. Making one reads its settings; its weights load when they are first needed."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_MAPPING, AutoConfig, AutoModel, AutoTokenizer

from divid.hub.checkpoints import load_weights, model_type, quiet_transformers, read_settings
from divid.hub.errors import ModelError
from divid.storage.files import StrPath

_FRAMES_A_PASS_ON_A_CPU, _FRAMES_A_PASS = 8, 128
_LONGEST_PIECE = 512


def picture_settings(name: StrPath) -> dict[str, Any]:
    """How a checkpoint wants its pictures prepared; empty if it does not say."""
    settings = read_settings(name, "preprocessor_config.json")
    return settings or (read_settings(name, "processor_config.json") or {}).get("image_processor", {})


class PixelFormat:
    """The size, (height, width), and the scale at which a checkpoint takes pictures."""

    def __init__(self, name: str) -> None:
        settings = picture_settings(name)
        size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings.get("size")
        sides: Any = size if isinstance(size, dict) else {"shortest_edge": size}
        side = sides.get("shortest_edge") or sides.get("longest_edge")
        self.size: tuple[int, int] = sides.get("height", side), sides.get("width", side)
        if not all([*self.size, settings.get("image_mean"), settings.get("image_std")]):
            raise ValueError(f"{name}: not an image encoder: no preprocessor_config.json gives its size, mean and std")
        self._mean, self._std = (
            torch.tensor(settings[key], dtype=torch.float32) for key in ("image_mean", "image_std")
        )

    def normalise(self, frames: np.ndarray, network: Any) -> Tensor:
        """uint8 [frames, height, width, 3] as `network` takes them."""
        pixels, mean, std = (x.to(network.device) for x in (torch.from_numpy(frames), self._mean, self._std))
        return ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2).to(network.dtype)


class _Encoder:
    def __init__(self, name: str, device: Any, dtype: str = "float32") -> None:
        model_type(name)
        with quiet_transformers():
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.name, self.device, self.dtype = name, torch.device(device), dtype

    @cached_property
    def network(self) -> Any:
        """The model itself. Many checkpoints leave out the pooler, and a random one would scramble the features."""
        options = {"config": self.config, "dtype": self.dtype, "may_lack": lambda key: key.startswith("pooler.")}
        try:
            with torch.random.fork_rng([]):  # When it loads must not change a run's random numbers.
                network, lacking, _ = load_weights(AutoModel, self.name, **options)
        except ValueError as error:
            raise ModelError(str(error)) from None
        if lacking:
            network.pooler = None
        return network.to(self.device).eval()

    def release(self) -> None:
        """Free the weights. Any later use runs on the CPU, which a forked loader worker can do."""
        vars(self).pop("network", None)
        self.device = torch.device("cpu")


class ImageEncoder(_Encoder):
    """ViT, DINOv2, CLIP, SigLIP and their like. It takes uint8 frames of its `size`, stretched and not cropped.

    With `tower_only`, the text tower of a model that has one is never loaded.
    """

    def __init__(self, name: str, device: Any, dtype: str = "float32", *, tower_only: bool = False) -> None:
        super().__init__(name, device, dtype)
        self._pixels = PixelFormat(name)
        self.size = self._pixels.size
        if tower_only:
            self.config = getattr(self.config, "vision_config", self.config)
        kind = MODEL_MAPPING.get(type(self.config), None)
        self._two_towers = hasattr(kind, "get_text_features")
        takes_images = self._two_towers or getattr(kind, "main_input_name", None) == "pixel_values"
        if not takes_images or hasattr(self.config, "num_frames"):
            raise ValueError(f"{name}: a {self.config.model_type!r} model is not an image encoder; give one like ViT")

    def features(self, frames: np.ndarray) -> Tensor:
        """[frames, width]: the tower's pooled output or, with no trained pooler, its class token."""
        return self._pooled(frames, by_class_token=False)

    def embed(self, frames: np.ndarray) -> np.ndarray:
        """[frames, width], of length 1, for cosines. A classifier's pooler is not trained, so it is passed over."""
        return _unit(self._pooled(frames, hasattr(getattr(self.network, "embeddings", None), "cls_token")))

    def _pooled(self, frames: np.ndarray, by_class_token: bool) -> Tensor:
        run = self.network.get_image_features if self._two_towers else self.network
        count, rows = _FRAMES_A_PASS_ON_A_CPU if self.device.type == "cpu" else _FRAMES_A_PASS, []
        for first in range(0, len(frames), count):
            output = run(pixel_values=self._pixels.normalise(frames[first : first + count], self.network))
            pooled = None if by_class_token else output.get("pooler_output")
            rows.append(output.last_hidden_state[:, 0].clone() if pooled is None else pooled.flatten(1))
        return torch.cat(rows)


class TextEncoder(_Encoder):
    """BERT, RoBERTa and their like."""

    def __init__(self, name: str, device: Any, dtype: str = "float32") -> None:
        super().__init__(name, device, dtype)
        if self.config.sub_configs or self.config.is_encoder_decoder or not hasattr(self.config, "vocab_size"):
            raise ValueError(f"{name}: not a plain text encoder; choose one such as BERT or RoBERTa")
        with quiet_transformers():
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, padding_side="right")
        self._positions = getattr(self.config, "max_position_embeddings", math.inf)
        self._by_class_token = (read_settings(name, "1_Pooling/config.json") or {}).get("pooling_mode_cls_token")

    def features(self, ids: Sequence[int]) -> Tensor:
        """[tokens, width]: the last layer, without the special tokens' rows. A long text goes in piece by piece."""
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        special = marked["special_tokens_mask"]
        before = marked["input_ids"][: special.index(0)]
        after = marked["input_ids"][len(special) - special[::-1].index(0) :]
        longest = min(self.tokenizer.model_max_length, self._positions - 2, _LONGEST_PIECE)  # RoBERTa's begin at 2.
        rows = []
        for piece in np.array_split(ids, math.ceil(len(ids) / (longest - len(before) - len(after)))):
            output = self.network(input_ids=torch.tensor([[*before, *piece.tolist(), *after]], device=self.device))
            rows.append(output.last_hidden_state[0, len(before) : len(before) + len(piece)])
        return torch.cat(rows)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width], of length 1: pooled as its sentence-transformers settings say, or else by the mean.

        A text that is longer than the model's context is judged by its beginning.
        """
        longest = min(self.tokenizer.model_max_length, self._positions)
        inputs = self.tokenizer(list(texts), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        rows = self.network(**inputs.to(self.device)).last_hidden_state.float()
        return _unit(rows[:, 0] if self._by_class_token else (rows * inputs["attention_mask"][..., None]).sum(1))


def _unit(rows: Tensor) -> np.ndarray:
    if not rows.isfinite().all():
        raise ModelError("an encoder gave NaN or infinity; set dtype to float32 or bfloat16")
    return F.normalize(rows.float(), dim=-1).cpu().numpy()
