"""Features from raw video and text, made by frozen encoders and kept on disk. Weights load on the first miss."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from divid.hub.encoders import ImageEncoder, TextEncoder
from divid.hub.identity import checkpoint_id
from divid.lgmr.features import MAX_STEPS, MAX_TOKENS, Text, checked
from divid.progress import track
from divid.storage.disk_cache import DiskCache, cache_home, digest
from divid.storage.files import StrPath
from divid.video.read import read_at
from divid.video.types import Source

DEFAULT_VIDEO_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_TEXT_ENCODER = "FacebookAI/roberta-base"

_VERSION = 1  # Part of every cache key.
_FRAMES_A_READ = 256


class Extractor:
    """An encoder behind a cache."""

    def __init__(self, encoder: ImageEncoder | TextEncoder, cache: StrPath | None) -> None:
        self.encoder: Any = encoder
        self._identity = digest(*checkpoint_id(encoder.name))
        self._cache = DiskCache(cache_home() / "lgmr" if cache is None else cache)

    def _cached(self, key: tuple[object, ...], compute: Callable[[], Tensor]) -> Tensor:
        name = digest(_VERSION, self._identity, *key)
        if stored := self._cache.get(name, load_file):
            return stored["features"]
        with torch.no_grad(), torch.autocast(self.encoder.device.type, enabled=False):
            features = compute().cpu().contiguous()
        self._cache.put(name, partial(save_file, {"features": features}))
        return features


class VideoExtractor(Extractor):
    """One step a frame."""

    def __init__(self, name: str, device: torch.device, cache: StrPath | None = None) -> None:
        super().__init__(ImageEncoder(name, device, tower_only=True), cache)

    def encode(
        self, source: Source, content: str, start: float, end: float, steps_per_second: float, width: int | None
    ) -> Tensor:
        """[steps, width]: the frame in the middle of each even step. `content` is the source's fingerprint."""
        steps = max(1, round((end - start) * steps_per_second))
        if steps > MAX_STEPS:
            raise ValueError(
                f"{end - start:,.0f} s make {steps:,} steps; the limit is {MAX_STEPS:,}, so split the video"
            )
        moments = start + (np.arange(steps) + 0.5) * (end - start) / steps
        features = self._cached((content, start, end, steps), lambda: self._encode_frames(source, moments))
        return checked(features, width, "step", self.encoder.name)

    def _encode_frames(self, source: Source, moments: np.ndarray) -> Tensor:
        parts = track(np.array_split(moments, math.ceil(len(moments) / _FRAMES_A_READ)), "Encoding frames")
        clips = (read_at(source, part, size=self.encoder.size) for part in parts)
        return torch.cat([self.encoder.features(clip.frames) for clip in clips])


class TextExtractor(Extractor):
    """One row a token."""

    def __init__(self, name: str, device: torch.device, cache: StrPath | None = None) -> None:
        super().__init__(TextEncoder(name, device), cache)

    def encode(self, text: str, width: int | None, name: str) -> Text:
        """The features of a paragraph's own tokens, without the encoder's special ones. `name` begins each message."""
        text = " ".join(text.split())  # How a paragraph was wrapped must not change its features.
        tokens = self.encoder.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        ids = tokens["input_ids"]
        if not ids:
            raise ValueError(f"{name}: the paragraph is empty; write it or remove it")
        if len(ids) > MAX_TOKENS:
            raise ValueError(f"{name}: has {len(ids):,} tokens; the limit is {MAX_TOKENS:,}, so split it")
        words = []
        for _, word in groupby(zip(tokens.word_ids(), tokens["offset_mapping"], strict=True), key=lambda pair: pair[0]):
            offsets = [offset for _, offset in word]
            words.append((text[offsets[0][0] : offsets[-1][1]].strip(), len(offsets)))
        features = self._cached((ids,), lambda: self.encoder.features(ids))
        return Text(checked(features, width, "token", name), tuple(words))
