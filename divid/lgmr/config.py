"""Everything that defines an LGMR model."""

import math
from typing import Any

from transformers import PreTrainedConfig

from divid.storage.versions import check_version

_FORMAT_VERSION = 1


class LGMRConfig(PreTrainedConfig):
    """The configuration of `LGMR`. The defaults are the supplement's, where it gives them.

    Args:
        video_widths: The width of each stream of video features. The first stream sets the number of steps.
        text_width: The width of a token's features.
        hidden_size: The width of every layer.
        heads: Attention heads.
        ffn_size: The inner width of every feed-forward block.
        subparagraphs: The learned queries that summarise a paragraph (E).
        window: The steps that attend to each other in the encoder.
        encoder_layers: Local-global encoder layers.
        decoder_layers: Local-global decoder layers.
        dropout: The rate on every residual branch.
        anchored: Whether the predictor corrects the span that the attention covers, or writes a span outright.
        localization_weight: The weight of L1 plus GIoU.
        attention_weight: The weight of the attention loss.
        video_encoder: The hub id or folder of the image model that made the video features, if Divid made them.
        text_encoder: That of the model that made the text features.
        steps_per_second: How many frames a second the video encoder was given.
    """

    model_type = "lgmr"

    video_widths: tuple[int, ...] | list[int] = (2304, 768, 768)
    text_width: int = 768
    hidden_size: int = 512
    heads: int = 8
    ffn_size: int = 2048
    subparagraphs: int = 10
    window: int = 25
    encoder_layers: int = 2
    decoder_layers: int = 3
    dropout: float = 0.1
    anchored: bool = True
    localization_weight: float = 1.0
    attention_weight: float = 0.2
    video_encoder: str | None = None
    text_encoder: str | None = None
    steps_per_second: float = 1.0
    format_version: int = _FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_version(self.format_version, _FORMAT_VERSION, "model")
        if not isinstance(self.video_widths, list | tuple) or not self.video_widths:
            raise ValueError(f"video_widths is {self.video_widths!r}; give a list with one width a stream")
        self.video_widths = list(self.video_widths)
        super().__post_init__(**kwargs)
        counts = [(name, getattr(self, name)) for name, kind in LGMRConfig.__annotations__.items() if kind is int]
        for name, value in [*counts, *(("one of video_widths", width) for width in self.video_widths)]:
            if not isinstance(value, int) or isinstance(value, bool) or value < 1:
                raise ValueError(f"{name} is {value!r}; it must be an integer of at least 1")
        for name, limit in [("dropout", 1), ("localization_weight", math.inf), ("attention_weight", math.inf)]:
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < limit:
                raise ValueError(f"{name} is {value!r}; it must be at least 0 and below {limit}")
        if not isinstance(self.steps_per_second, int | float) or not 0 < self.steps_per_second < math.inf:
            raise ValueError(f"steps_per_second is {self.steps_per_second!r}; it must be a number above 0")
        if self.hidden_size % self.heads or self.hidden_size % 2:
            raise ValueError(
                f"hidden_size is {self.hidden_size}; it must be even and a multiple of heads ({self.heads})"
            )
