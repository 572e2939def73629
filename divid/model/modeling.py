"""The whole model as transformers expects one, with the loss of Eq. 8 and 9. `prefill.py` has its passes."""

import math
from contextlib import suppress
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from divid.model.baselines.fusion import LowRankUp, ScalarRouter
from divid.model.batch import Batch, Sequence
from divid.model.config import DividConfig
from divid.model.context import Evidence
from divid.model.decoder import CoarseCorrection, Decoder
from divid.model.frames import FrameEncoder
from divid.model.fused_modules import norm, product
from divid.model.generation.cpu_step import CpuStep
from divid.model.generation.graphs import Graphs
from divid.model.generation.hooks import CACHE_NAME, DividGenerationMixin, pop_cache
from divid.model.int8_llm import Int8Llm
from divid.model.kv_cache import DividCache
from divid.model.layer import KeyframeProjector, SoftRouter
from divid.model.prefill import encode_video, run_passes
from divid.model.registry import method_of
from divid.model.saving import DividSavingMixin
from divid.model.shortlist import LearnedVote

# Wrappers such as PEFT pass these along as None or False.
_UNSUPPORTED = ("inputs_embeds", "position_ids", "output_attentions", "output_hidden_states")


class DividForConditionalGeneration(DividSavingMixin, DividGenerationMixin):
    """A video LLM with a temporal and a spatial branch in each layer. `DividProcessor` makes its inputs."""

    config: DividConfig
    config_class = DividConfig
    input_modalities = ("image", "video", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True  # These two concern the tower.
    _supports_flash_attn = True
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DividConfig) -> None:
        method, text = method_of(config), config.text_config
        super().__init__(config)
        self.method = method
        self.tower, self.connector = method.make_vision()
        self.model = Decoder(config, self.tower.geometry, map(method.make_layer, range(text.num_hidden_layers)))
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.vote = LearnedVote(text.num_hidden_layers, text.num_attention_heads) if config.distilled else None
        self.graphs, self.cpu_step = Graphs(), CpuStep()
        self._no_split_modules = sorted({type(layer).__name__ for layer in self.model.layers})
        self._built_with = config.settings()
        del self._built_with["writes_timestamps"]  # It records what training has taught, and no pass reads it.
        self.post_init()
        self.model.join_weights()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, except that kernels from the Hub are not fetched unless `use_kernels` asks for them."""
        loaded = super().from_pretrained(*args, **{"use_kernels": False} | kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded).model.join_weights()
        return loaded

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()  # Their memory must not stay on a GPU that the weights leave.
        if self.model.int8 is not None:
            self.model.int8.release(self.model.layers)
        return super()._apply(*args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, KeyframeProjector):
            init.eye_(module.weight)
        if isinstance(module, SoftRouter | LowRankUp | LearnedVote):
            init.zeros_(module.weight)
        if isinstance(module, CoarseCorrection):
            for weight in (module.up.weight, module.by_place, module.by_layer):
                init.zeros_(weight)
        if isinstance(module, SoftRouter | ScalarRouter):
            odds = self.config.spatial_gate / (1 - self.config.spatial_gate)
            init.copy_(module.bias, torch.tensor([0.0, math.log(odds)]).repeat(len(module.bias) // 2))

    def enable_input_require_grads(self) -> None:
        """As in transformers, but with no hook in the decoder, where any hook rules out a CUDA graph."""
        self.model.embeddings_require_grad = True
        with suppress(NotImplementedError):  # Not every vision encoder names its embeddings.
            self.tower.vision.get_input_embeddings()
            self.tower.vision.enable_input_require_grads()

    def disable_input_require_grads(self) -> None:
        self.model.embeddings_require_grad = False
        self.tower.vision.disable_input_require_grads()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.embed_tokens = value

    @property
    def in_int8(self) -> bool:
        """Whether the LLM multiplies in int8 under `torch.inference_mode`, as after a default `divid.load` on a CPU."""
        weight: Any = self.model.norm.weight
        return self.model.int8 is not None and weight.is_cpu and weight.dtype is torch.float32

    def use_int8(self) -> Self:
        """Turn that on. It lasts while the model is on the CPU and in float32."""
        self.model.int8 = self.model.int8 or Int8Llm(self.lm_head)
        return self

    @property
    def frame_encoder(self) -> FrameEncoder:
        return FrameEncoder(self.tower, self.connector, self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        """The final norm and the head."""
        return product(self.lm_head, norm(self.model.norm, hidden)[0])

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
        """Run a padded batch. Inside, tokens are packed, and sequences on the same video share its tokens.

        Args:
            input_ids: [batch, length].
            attention_mask: 0 on padding, on either side. Like `voter_mask`, it may also cover the cached tokens.
            voter_mask: 1 on prompt tokens, which choose the keyframes. Each run of ones starts a turn.
            video_layout: [batch, 4]: lead tokens, video tokens, first frame and past-the-last frame of each sequence.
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
            frame_layout: Where frames keep their aspect, [frames, 3]: height and width in tokens, position in time.
        """
        cache = pop_cache({"cache": cache, "past_key_values": kwargs.pop("past_key_values", None)})
        if not (self.training or torch.is_grad_enabled() or labels is None or isinstance(num_items_in_batch, int)):
            logits_to_keep = logits_to_keep or 0
        text = input_ids, attention_mask, voter_mask, labels, logits_to_keep
        batch = Batch(*text, video_layout, frame_layout, pixel_values, tower_features)
        _check_call(batch, cache, kwargs)
        if cache is None and use_cache:
            cache = DividCache()
        logits = run_passes(self, batch, cache, evidence, cuda_graph)  # Eq. 1 to 7
        loss = None
        if labels is not None and logits.predicted is not None and logits.labels is not None:
            loss = _mean_loss(logits.predicted, logits.labels, num_items_in_batch)  # Eq. 8, 9
        output = CausalLMOutputWithPast(loss=loss, logits=logits.returned, **{CACHE_NAME: cache})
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
        """Run the tower and the video's tokens once, for any number of questions.

        It takes what the processor returns, and leaves out the text after the video. Give `generate` a prompt on the
        same video with `cache=copy.deepcopy(cache)`: copies share the video's K and V.

        Args:
            spare_rows: Room for the text tokens of all copies together. Past it, the KV cache grows, and moves.
        """
        batch = Batch(
            input_ids,
            attention_mask,
            voter_mask,
            video_layout=video_layout,
            frame_layout=frame_layout,
            pixel_values=pixel_values,
            tower_features=tower_features,
        )
        sequences = self.read(batch, None)
        if not all(sequence.video_tokens for sequence in sequences):
            raise ValueError("encode_video needs a video in every sequence")
        if len(ends := {int(sequence.columns[sequence.prefix_tokens - 1]) for sequence in sequences}) > 1:
            raise ValueError("the videos of this batch end in different columns; encode one sequence at a time")
        cache = encode_video(
            self, *self.frame_encoder.encode_batch(sequences, pixel_values, tower_features), spare_rows
        )
        cache.columns = ends.pop() + 1
        return cache

    @torch.compiler.disable
    def read(self, batch: Batch, cache: DividCache | None) -> list[Sequence]:
        """Each sequence's new tokens, checked on the host."""
        for name, value in self._built_with.items():
            if getattr(self.config, name) != value:
                raise ValueError(f"config.{name} has changed since the model was built; pass it to from_pretrained")
        frames = self.tower.count_frames(batch.pixel_values, batch.tower_features)
        if frames and cache is not None and cache.kv is not None:
            raise ValueError("frames were given with a cache that has begun; all videos belong in the first turn")
        sequences = batch.sequences(
            past=0 if cache is None else cache.columns,
            frames=frames,
            vocabulary=self.config.text_config.vocab_size,
            geometry=self.tower.geometry,
        )
        self.method.check_call(sequences, learning=self.training and torch.is_grad_enabled())
        return sequences


def _check_call(batch: Batch, cache: object, others: dict[str, Any]) -> None:
    """Refuse what can be refused without reading a tensor."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f"Divid does not take {name}: it packs and numbers tokens itself, and stores no attention")
    if cache is not None and not isinstance(cache, DividCache):
        raise TypeError(f"cache must be one that Divid returned, not a {type(cache).__name__}")
    if cache is not None and cache.kv is not None and len(cache.sequences) != len(batch.input_ids):
        raise ValueError(f"the cache holds {len(cache.sequences)} sequences, and input_ids {len(batch.input_ids)}")


def _mean_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    """Eq. 8 and 9, averaged over tokens. With no label it is 0, and still reaches every weight."""
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(precise, labels.to(logits.device), reduction="sum")
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp(min=1)
    return total / max(labels.shape[0] if count is None else count, 1)
