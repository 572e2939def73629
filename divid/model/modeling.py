"""The whole model, as transformers expects one: frames to features, the decoder, and the loss of Eq. 8 and 9."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from divid.model.backbones import keeps_aspect
from divid.model.config import DividConfig
from divid.model.decoder import Decoder
from divid.model.generation.compat import CACHE_NAME, pop_cache
from divid.model.generation.decoding import decode
from divid.model.generation.encoding import encode
from divid.model.generation.graphs import Graphs
from divid.model.generation.hooks import DividGenerationMixin
from divid.model.keyframes.planning import plan_call
from divid.model.keyframes.watching import count_frames, watch
from divid.model.layer import KeyframeProjector, SoftRouter
from divid.model.rows.batch import Piece, check_call, read_batch
from divid.model.rows.cache import DividCache
from divid.model.rows.frames import Frames
from divid.model.rows.glue import norm
from divid.model.rows.outputs import Wanted, wanted_rows
from divid.model.rows.plan import Evidence
from divid.model.rows.planner import Packed
from divid.model.saving.mixin import DividSavingMixin
from divid.model.variants.choice import LAYERS, make_tower
from divid.model.variants.fusion import LowRankUp, ScalarRouter

_FIXED_SETTINGS = (
    *("num_keyframes", "keyframe_grid", "pixel_shuffle", "pooling", "connector", "video_end_row", "tower_final_norm"),
    *("framework", "selection", "router", "fusion", "fusion_every", "branch_lora", "contextual_keyframes", "shortlist"),
    *("budget", "prune_layers"),
)


class DividForConditionalGeneration(DividSavingMixin, DividGenerationMixin):
    """A video LLM with a temporal and a spatial branch in each layer. `DividProcessor` makes its inputs."""

    config: DividConfig
    config_class = DividConfig
    input_modalities = ("image", "video", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True  # These two concern the tower.
    _supports_flash_attn = True
    _no_split_modules: ClassVar[list[str]] = [layer.__name__ for layer in LAYERS]
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DividConfig) -> None:
        config._check()
        super().__init__(config)
        self.tower, self.connector = make_tower(config)
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self._built_with = {name: getattr(config, name) for name in _FIXED_SETTINGS}
        self._graphs = Graphs()
        self.post_init()
        self.model.join_weights()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As in transformers."""
        loaded = super().from_pretrained(*args, **kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded).model.join_weights()
        return loaded

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._graphs.clear()  # Their memory must not stay on a GPU that the weights leave.
        return super()._apply(*args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, KeyframeProjector):
            init.eye_(module.weight)
        if isinstance(module, SoftRouter | LowRankUp):
            init.zeros_(module.weight)
        if isinstance(module, SoftRouter | ScalarRouter):
            odds = self.config.spatial_gate / (1 - self.config.spatial_gate)
            init.copy_(module.bias, torch.tensor([0.0, math.log(odds)]).repeat(len(module.bias) // 2))

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.embed_tokens = value

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        voter_mask: Tensor | None = None,
        video_layout: Tensor | None = None,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        labels: Tensor | None = None,
        cache: DividCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        evidence: Evidence | None = None,
        cuda_graph: bool = False,
        return_dict: bool | None = None,
        frame_layout: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run a padded batch. Inside, rows are packed, and sequences on the same video share its rows.

        Args:
            input_ids: [batch, length].
            attention_mask: 0 on padding, on either side. Like `voter_mask`, it may also cover the cached tokens.
            voter_mask: 1 on prompt tokens, which choose the keyframes. Each run of ones starts a turn.
            video_layout: [batch, 4]: lead rows, video rows, first frame and past-the-last frame of each sequence.
            pixel_values: [frames, 3, size, size]: the frames of all videos, uint8 or normalised already.
            tower_features: `model.tower(pixel_values)`, in their place.
            labels: [batch, length], -100 where there is no loss. A label on a voter is an error.
            cache: From an earlier call, also accepted as `past_key_values`. It is updated in place.
            use_cache: Whether to return a new cache.
            logits_to_keep: How many last columns get logits; 0 for all. By default all; with `labels`, none,
                except in eval mode under `no_grad`, where `Trainer` gathers them.
            num_items_in_batch: What the summed loss is divided by; by default the number of labels. Given as an
                int, it also says that only the loss is wanted.
            evidence: Filled with each layer's frame scores, keyframes and gates.
            cuda_graph: Whether a single-token step is replayed from a CUDA graph, as `generate`'s are by default.
            return_dict: False for a tuple.
            frame_layout: Where frames keep their aspect, [frames, 3]: height and width in rows, and position in time.
        """
        cache = pop_cache({"cache": cache, "past_key_values": kwargs.pop("past_key_values", None)})
        check_call(input_ids, cache, logits_to_keep, kwargs)
        if not (self.training or torch.is_grad_enabled() or labels is None or isinstance(num_items_in_batch, int)):
            logits_to_keep = logits_to_keep or 0
        if cache is None and use_cache:
            cache = DividCache()
        store = None if cache is None else cache.store
        masks = (attention_mask, voter_mask, labels)

        loss, logits = None, None
        if cache is not None and store is not None and input_ids.shape[1] == 1 and all(mask is None for mask in masks):
            logits = decode(self, input_ids, cache, cuda_graph)
        else:
            if store is not None and (pixel_values is not None or tower_features is not None):
                raise ValueError("frames were given with a cache that has begun; all videos belong in the first turn")
            pieces = self._read(input_ids, *masks, video_layout, frame_layout, pixel_values, tower_features, cache)
            pieces, frames = (
                (pieces, store.frames) if store else watch(self, pieces, pixel_values, tower_features)
            )  # Eq. 1
            packed, wanted = self._plan(pieces, frames, cache, input_ids.shape[1], logits_to_keep, evidence)
            hidden = self.model(self.model.embed(packed, frames), frames, packed.plan)  # Eq. 2 to 7
            hidden, _ = norm(self.model.norm, hidden.index_select(0, wanted.rows.to(hidden.device)))
            predicted, logits = wanted.split(self.lm_head(hidden))
            if labels is not None:
                loss = _mean_loss(predicted, wanted.labels, num_items_in_batch)  # Eq. 8, 9
            if cache is not None:
                packed.commit(cache, input_ids.shape[1])
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE_NAME: cache})
        return output.to_tuple() if return_dict is False else output

    @torch.no_grad()
    def encode_video(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        voter_mask: Tensor | None = None,
        video_layout: Tensor | None = None,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        *,
        frame_layout: Tensor | None = None,
        spare_rows: int = 4096,
    ) -> DividCache:
        """Run the tower and the video's rows once, for any number of questions.

        It takes what the processor returns, and leaves out the text after the video. Give `generate` a prompt on the
        same video with `cache=copy.deepcopy(cache)`: copies share the video's rows.

        Args:
            spare_rows: Room for the text of all copies together. Past it, the video's rows move to a larger store.
        """
        check_call(input_ids, None, None, {})
        pieces = self._read(
            input_ids, attention_mask, voter_mask, None, video_layout, frame_layout, pixel_values, tower_features, None
        )
        return encode(self, *watch(self, pieces, pixel_values, tower_features), spare_rows)

    @torch.compiler.disable
    def _read(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        voter_mask: Tensor | None,
        labels: Tensor | None,
        video_layout: Tensor | None,
        frame_layout: Tensor | None,
        pixel_values: Tensor | None,
        tower_features: Tensor | None,
        cache: DividCache | None,
    ) -> list[Piece]:
        """Each sequence's new tokens, checked on the host."""
        for name, value in self._built_with.items():
            if getattr(self.config, name) != value:
                raise ValueError(f"config.{name} has changed since the model was built; pass it to from_pretrained")
        past, frames = 0 if cache is None else cache.columns, count_frames(self, pixel_values, tower_features)
        limits = {"past_columns": past, "frames": frames, "vocabulary": self.config.text_config.vocab_size}
        given = input_ids, attention_mask, voter_mask, None if past else video_layout, frame_layout, labels
        return read_batch(*given, **limits, keeps_aspect=keeps_aspect(self.config.vision_config))

    @torch.compiler.disable
    def _plan(
        self,
        pieces: list[Piece],
        frames: Frames,
        cache: DividCache | None,
        length: int,
        logits_to_keep: int | None,
        evidence: Evidence | None,
    ) -> tuple[Packed, Wanted]:
        """The packed rows with their plan, and which of them need logits."""
        text_only = logits_to_keep == 1 and all(p.labels is None and len(p.tokens) > p.prefix_rows for p in pieces)
        left, packed = plan_call(self, pieces, frames, cache, evidence, text_only)
        return packed, wanted_rows(left, packed, length, logits_to_keep)


def _mean_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    """Eq. 8 and 9, averaged over tokens. With no label it is 0, and still reaches every weight."""
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(precise, labels.to(logits.device), reduction="sum")
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp(min=1)
    return total / max(labels.shape[0] if count is None else count, 1)
