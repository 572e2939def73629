"""Grounding with a trained model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from divid.data.values import Span
from divid.hub.checkpoints import choose_device, load_weights, model_type, read_settings, summarise
from divid.lgmr.config import LGMRConfig
from divid.lgmr.extraction import TextExtractor, VideoExtractor
from divid.lgmr.features import Example, Text, checked, collate, join_streams
from divid.lgmr.modeling import LGMR
from divid.lgmr.synopses import check_paragraph_count
from divid.storage.files import StrPath
from divid.storage.versions import located
from divid.video.fingerprint import fingerprint
from divid.video.read import probe
from divid.video.types import Source

Array = np.ndarray | Tensor


@dataclass(frozen=True, eq=False)
class Grounding:
    """Where each paragraph happens, and what the model looked at. Every list has one entry a paragraph.

    Attributes:
        spans: `(start, end)` in seconds, with start before end, inside `window`.
        window: The stretch of the video that was searched.
        video_attention: The last decoder layer's, [paragraphs, steps]. The steps cover `window` evenly.
        words: Each paragraph's words, or its tokens' numbers where only features were given.
        word_attention: The subparagraph extractor's, [subparagraphs, words] a paragraph.
    """

    spans: list[Span]
    window: Span
    video_attention: np.ndarray = field(repr=False)
    words: list[list[str]] = field(repr=False)
    word_attention: list[np.ndarray] = field(repr=False)


class Grounder:
    """An `LGMR` with the encoders that it was trained with. `load` makes one; so can you, from a model in eval mode."""

    def __init__(self, model: LGMR) -> None:
        self.model = model

    def ground(self, video: Source, paragraphs: Sequence[str]) -> Grounding:
        """Find each paragraph, given in the order of the story, in anything that `read_frames` takes."""
        config, encoder = self.model.config, self._video_encoder
        duration, texts = probe(video).duration, self._texts(paragraphs)
        steps = encoder.encode(video, fingerprint(video), 0.0, duration, config.steps_per_second, *config.video_widths)
        return self._run([Example(steps, 0.0, duration, texts)])[0]

    def ground_features(
        self, streams: Array | Sequence[Array], paragraphs: Sequence[Array | str], duration: float
    ) -> Grounding:
        """The same from features.

        Args:
            streams: One [steps, width] for each of the model's `video_widths`. Each covers the whole video.
            paragraphs: One [tokens, text_width] each, or text if the model has a text encoder.
            duration: The video's length. The spans come in its unit.
        """
        widths = self.model.config.video_widths
        given = [streams] if isinstance(streams, np.ndarray | Tensor) else list(streams)
        if len(given) != len(widths):
            raise ValueError(f"streams: got {len(given)}, but the model takes {len(widths)}, of widths {widths}")
        if not isinstance(duration, Real) or not 0 < float(duration) < math.inf:
            raise ValueError(f"duration is {duration!r}; it must be a number above 0")
        video = join_streams([checked(given[i], width, "step", f"streams[{i}]") for i, width in enumerate(widths)])
        return self._run([Example(video, 0.0, float(duration), self._texts(paragraphs))])[0]

    @cached_property
    def _video_encoder(self) -> VideoExtractor:
        return VideoExtractor(self._encoder_name("video"), self.model.device)

    @cached_property
    def _text_encoder(self) -> TextExtractor:
        return TextExtractor(self._encoder_name("text"), self.model.device)

    def _encoder_name(self, kind: str) -> str:
        if (name := getattr(self.model.config, f"{kind}_encoder")) is None:
            raise ValueError(
                f"this model was trained on files of {kind} features, so it cannot read raw {kind}; "
                f"give it features of the same kind (divid lgmr eval --{kind}-features, or ground_features)"
            )
        return name

    def _texts(self, paragraphs: Sequence[Array | str]) -> tuple[Text, ...]:
        if isinstance(paragraphs, str):
            raise TypeError("paragraphs is one string; give a list with one entry a paragraph")
        check_paragraph_count(len(paragraphs), "paragraphs")
        width = self.model.config.text_width
        return tuple(
            self._text_encoder.encode(paragraph, width, f"paragraph {number}")
            if isinstance(paragraph, str)
            else Text(checked(paragraph, width, "token", f"paragraph {number}"))
            for number, paragraph in enumerate(paragraphs, 1)
        )

    @torch.no_grad()
    def _run(self, examples: Sequence[Example]) -> list[Grounding]:
        batch = {name: value.to(self.model.device) for name, value in collate(examples).items() if name != "labels"}
        output = self.model(**batch)
        parts = (part.cpu().numpy() for part in (output.spans, output.video_attention, output.token_attention))
        return [_grounding(*result) for result in zip(examples, *parts, strict=True)]


def _grounding(example: Example, shares: np.ndarray, to_steps: np.ndarray, to_tokens: np.ndarray) -> Grounding:
    count, window = len(example.texts), (example.start, example.end)
    if not np.isfinite(shares[:count]).all():
        raise ValueError("the model's spans are not finite; its weights are damaged, or the features are far too large")
    words, word_attention = [], []
    for text, weights in zip(example.texts, to_tokens, strict=False):
        names, sizes = zip(*(text.words or [(str(i), 1) for i in range(len(text.features))]), strict=True)
        words.append(list(names))
        word_attention.append(np.add.reduceat(weights[:, : sum(sizes)], np.cumsum(sizes) - sizes, axis=1))
    spans = [(start, end) for start, end in np.interp(shares[:count], (0, 1), window).tolist()]
    return Grounding(spans, window, to_steps[:count, : len(example.video)], words, word_attention)


def load(model: StrPath, *, device: torch.device | str | None = None) -> Grounder:
    """Load what `divid lgmr train` wrote, from a folder or a hub id. By default it runs on a GPU if there is one."""
    place = choose_device(device)
    if (kind := model_type(model)) != LGMRConfig.model_type:
        raise ValueError(f"{model}: a {kind!r} model is not LGMR; make one with divid lgmr train")
    settings = read_settings(model, "config.json") or {}
    with located(str(model)):
        config = LGMRConfig(**settings)
    network, _, spare = load_weights(LGMR, model, config=config, dtype=torch.float32)
    if spare:
        raise ValueError(f"{model}: these weights do not fit its config.json: {summarise(spare)}")
    return Grounder(network.to(place).eval())
