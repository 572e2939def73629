"""LGMR: local-global multimodal reasoning, which finds a span of a video for each paragraph of its synopsis."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from divid.lgmr.blocks import Sequences, ZeroLinear, hide, middles, story_positions
from divid.lgmr.config import LGMRConfig
from divid.lgmr.decoder import DecoderLayer, SpanPredictor, SubparagraphExtractor
from divid.lgmr.encoder import Encoder

_SHORTEST_SHARE = 1e-6  # Well over float32's step near 1, so that a span's end stays after its start.


@dataclass
class LGMROutput(ModelOutput):
    """What `LGMR` returns. Entries for padded paragraphs mean nothing.

    Attributes:
        loss: The weighted sum of the next two, if `labels` were given.
        localization_loss: Summed over decoder layers, and averaged over each video's paragraphs, then over videos.
        attention_loss: Likewise.
        spans: The last layer's, [batch, paragraphs, 2], as shares of the video: 0 <= start < end <= 1.
        video_attention: The last layer's, [batch, paragraphs, steps].
        token_attention: The subparagraph extractor's, [batch, paragraphs, subparagraphs, tokens].
    """

    loss: Tensor | None = None
    localization_loss: Tensor | None = None
    attention_loss: Tensor | None = None
    spans: Tensor | None = None
    video_attention: Tensor | None = None
    token_attention: Tensor | None = None


class LGMR(PreTrainedModel):
    """The multi-paragraph grounding model of SynopGround."""

    config_class = LGMRConfig
    main_input_name = "video"
    supports_gradient_checkpointing = True

    def __init__(self, config: LGMRConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.extractor = SubparagraphExtractor(config)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.predictor = SpanPredictor(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ZeroLinear):
            init.zeros_(module.weight)
        elif isinstance(module, nn.Linear):
            init.xavier_uniform_(module.weight)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)

    def forward(
        self,
        video: Tensor,
        video_mask: Tensor,
        text: Tensor,
        text_mask: Tensor,
        labels: Tensor | None = None,
    ) -> LGMROutput:
        """Ground a batch. Padding comes last, and may hold anything.

        Args:
            video: [batch, steps, the streams' widths added up].
            video_mask: bool [batch, steps], False on padding.
            text: [batch, paragraphs, tokens, text_width].
            text_mask: bool [batch, paragraphs, tokens], False on padding.
            labels: The true spans as shares of the video, [batch, paragraphs, spans, 2]. Pad by repeating a span.
        """
        paragraph_mask, step_middles = text_mask.any(-1), middles(video_mask)
        steps = self.encoder(video.to(self.dtype), video_mask)
        memory = Sequences(steps, story_positions(step_middles, steps), video_mask)
        rows, to_tokens = self.extractor(text.flatten(0, 1).to(self.dtype), text_mask.flatten(0, 1))
        rows, positions = rows.unflatten(0, text.shape[:2]), story_positions(middles(paragraph_mask), steps)

        guesses = []
        for layer in self.layers:
            rows, to_steps = layer(rows, positions, paragraph_mask, memory)
            spans = self.predictor(rows[:, :, 0], to_steps, step_middles)
            guesses.append((spans, to_steps))

        losses = {} if labels is None else self._losses(guesses, labels, paragraph_mask, video_mask.sum(1))
        return LGMROutput(
            **losses,
            spans=_inside_video(spans),
            video_attention=to_steps.exp(),
            token_attention=to_tokens.exp().unflatten(0, text.shape[:2]),
        )

    def _losses(
        self, guesses: list[tuple[Tensor, Tensor]], labels: Tensor, mask: Tensor, steps: Tensor
    ) -> dict[str, Tensor]:
        whole_video = torch.arange(2.0, device=labels.device)
        true = torch.where(mask[..., None, None], labels.float(), whole_video)
        # Every video counts the same, so a batch's gradient is the same however it is split over passes or processes.
        shares = mask / mask.sum(1, keepdim=True) / len(mask)
        localization = (torch.stack([localization_loss(spans, true) for spans, _ in guesses]) * shares).sum()
        attention = (torch.stack([attention_loss(weights, true, steps) for _, weights in guesses]) * shares).sum()
        return {
            "loss": self.config.localization_weight * localization + self.config.attention_weight * attention,
            "localization_loss": localization,
            "attention_loss": attention,
        }


def _inside_video(spans: Tensor) -> Tensor:
    """Clipped only for output: in the loss, a span that has left the video still needs a gradient to bring it back."""
    start = spans[..., 0].clamp(0, 1 - _SHORTEST_SHARE)
    return torch.stack([start, torch.maximum(spans[..., 1], start + _SHORTEST_SHARE).clamp(max=1)], dim=-1)


def localization_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """L1 plus one minus the generalised IoU, against the true span that suits the prediction best.

    Spans are [..., 2], as shares of the video; a paragraph's true ones are [..., spans, 2].
    """
    start, end = predicted[..., None, :].unbind(-1)
    true_start, true_end = true.unbind(-1)
    shared = (torch.minimum(end, true_end) - torch.maximum(start, true_start)).clamp(min=0)
    union = (end - start) + (true_end - true_start) - shared
    hull = torch.maximum(end, true_end) - torch.minimum(start, true_start)
    giou = shared / union - (hull - union) / hull
    return ((start - true_start).abs() + (end - true_end).abs() + 1 - giou).amin(-1)


def attention_loss(log_weights: Tensor, true: Tensor, steps: Tensor) -> Tensor:
    """Minus the log of the attention mass inside the true spans.

    `log_weights` is [batch, paragraphs, padded steps], and `steps` counts each video's. A step on a span's edge counts
    by the part of it that is inside, and a step that holds a whole span counts in full.
    """
    start, end = (true * steps[:, None, None, None])[..., None, :].unbind(-1)
    left = torch.arange(log_weights.shape[-1], device=true.device)
    inside = ((torch.minimum(end, left + 1) - torch.maximum(start, left)) / (end - start).clamp(1e-9, 1)).amax(-2)
    return -hide(log_weights + inside.clamp(min=1e-9).log(), inside > 0).logsumexp(-1)
