"""The transformers model."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from ._batch import read_batch
from ._cache import DividCache
from ._compat import CACHE_NAME, pop_cache
from ._config import DividConfig
from ._decoder import Decoder
from ._decoding import begin_step, end_step
from ._evidence import Evidence
from ._generation import DividGenerationMixin
from ._layer import KeyframeProjector
from ._outputs import wanted_rows
from ._plan import Plan
from ._planner import Packed, pack
from ._tower import Connector, Tower
from .variants._choice import LAYERS
from .variants._fusion import LowRankUp
from .variants._routers import ScalarRouter, SoftRouter

# Wrappers such as PEFT pass these along as None or False.
_UNSUPPORTED = ("inputs_embeds", "position_ids", "output_attentions", "output_hidden_states")
_FIXED_SETTINGS = (
    *("num_keyframes", "keyframe_grid", "pixel_shuffle", "pooling", "connector", "video_end_row", "tower_final_norm"),
    *("framework", "selection", "router", "fusion", "fusion_every", "branch_lora"),
)


class DividForConditionalGeneration(PreTrainedModel, DividGenerationMixin):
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
        self.tower = Tower(config)
        self.connector = Connector(config, self.tower.width)
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self._built_with = {name: getattr(config, name) for name in _FIXED_SETTINGS}
        self.post_init()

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
            logits_to_keep: How many last columns get logits; 0 for all. By default all, and none with `labels`.
            num_items_in_batch: What the summed loss is divided by; by default the number of labels.
            evidence: Filled with each layer's frame scores, keyframes and gates.
            cuda_graph: Whether single-token steps are captured once and then replayed.
            return_dict: False for a tuple.
        """
        cache = pop_cache({"cache": cache, "past_key_values": kwargs.pop("past_key_values", None)})
        _check_call(input_ids, cache, kwargs)
        if not (logits_to_keep is None or (isinstance(logits_to_keep, int) and logits_to_keep >= 0)):
            raise ValueError(f"logits_to_keep is {logits_to_keep!r}; it must be a number of last columns, or 0 for all")
        if cache is None and use_cache:
            cache = DividCache()
        continuing = cache is not None and cache.store is not None
        masks = (attention_mask, voter_mask, labels)

        loss, logits = None, None
        if cache is not None and continuing and input_ids.shape[1] == 1 and all(mask is None for mask in masks):
            logits = self._decode(input_ids, cache, cuda_graph)
        else:
            if continuing and (pixel_values is not None or tower_features is not None):
                raise ValueError("frames were given with a cache that has begun; all videos belong in the first turn")
            if cache is not None and cache.store is not None:
                features, video_layout = cache.store.features, None
            else:
                features = self._features(pixel_values, tower_features)
            packed, rows, targets, shape = self._prepare(
                input_ids, *masks, video_layout, features, cache, logits_to_keep, evidence
            )
            hidden = self.model(self.model.embed(packed, features), features, packed.plan)
            all_logits = self.lm_head(self.model.norm(hidden.index_select(0, rows.to(hidden.device))))
            predicted, returned = all_logits.split([targets.shape[0], shape[0] * shape[1]])
            logits = returned.unflatten(0, shape) if shape[1] else None
            if labels is not None:
                loss = _mean_loss(predicted, targets, num_items_in_batch)
            if cache is not None:
                packed.commit(cache, input_ids.shape[1])
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE_NAME: cache})
        return output.to_tuple() if return_dict is False else output

    def _encode_video(
        self, inputs: dict[str, Tensor], features: Tensor, cache: DividCache, stills: bool = False
    ) -> None:
        """Fill a new cache with lead and video rows alone, for any number of questions."""
        limits = {"past_columns": 0, "frames": len(features), "vocabulary": self.config.text_config.vocab_size}
        pieces = read_batch(inputs["input_ids"], inputs["attention_mask"], None, inputs["video_layout"], None, **limits)
        packed = pack(self.config, pieces, features, cache, stills=stills)
        self.model(self.model.embed(packed, features), features, packed.plan)
        packed.commit(cache, inputs["input_ids"].shape[1])

    def _features(self, pixel_values: Tensor | None, tower_features: Tensor | None) -> Tensor:
        """Eq. 1: [frames, keyframe_grid ** 2, hidden]."""
        for name, value in self._built_with.items():
            if getattr(self.config, name) != value:
                raise ValueError(f"config.{name} has changed since the model was built; pass it to from_pretrained")
        if pixel_values is not None and tower_features is not None:
            raise ValueError("pass pixel_values or tower_features, not both")
        if tower_features is None:
            tower_features = self.tower.nothing() if pixel_values is None else self.tower(pixel_values)
        expected = [self.tower.grid**2, self.tower.width]
        if list(tower_features.shape[1:]) != expected:
            raise ValueError(f"tower_features has shape {list(tower_features.shape)}; each frame must be {expected}")
        device = next(self.connector.parameters()).device
        offloaded = hasattr(self.connector, "_hf_hook")  # Then accelerate moves the input.
        return self.connector(tower_features.to(None if offloaded else device, self.dtype, non_blocking=True))

    @torch.compiler.disable
    def _prepare(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        voter_mask: Tensor | None,
        labels: Tensor | None,
        video_layout: Tensor | None,
        features: Tensor,
        cache: DividCache | None,
        logits_to_keep: int | None,
        evidence: Evidence | None,
    ) -> tuple[Packed, Tensor, Tensor, tuple[int, int]]:
        """The host's part: the plan, the decoder's rows that need logits, their labels, and the logits' shape."""
        past = 0 if cache is None else cache.columns
        limits = {"frames": 0 if past else len(features), "vocabulary": self.config.text_config.vocab_size}
        pieces = read_batch(input_ids, attention_mask, voter_mask, video_layout, labels, past_columns=past, **limits)
        packed = pack(self.config, pieces, features, cache, evidence)
        columns = np.arange(input_ids.shape[1])
        if logits_to_keep is None and labels is not None:
            columns = columns[:0]
        elif logits_to_keep:
            columns = columns[-logits_to_keep:]
        wanted = wanted_rows(pieces, packed.rows_of, columns)
        rows = np.concatenate([wanted.predictors, wanted.returned.ravel()])
        packed.plan.video_output = bool((rows < packed.plan.video_rows).any())
        rows -= 0 if packed.plan.video_output else packed.plan.video_rows
        rows_there, labels_there = (
            torch.from_numpy(x).to(features.device, non_blocking=True) for x in (rows, wanted.labels)
        )
        return packed, rows_there, labels_there, (len(pieces), len(columns))

    def _decode(self, input_ids: Tensor, cache: DividCache, cuda_graph: bool) -> Tensor:
        if cuda_graph and len(set(getattr(self, "hf_device_map", {}).values())) > 1:
            raise ValueError("cuda_graph=True needs the whole model on one GPU")
        decoding = begin_step(self.config, cache)
        tokens = input_ids[:, 0].to(decoding.plan.positions.device)
        logits = decoding.replay(self._step, tokens) if cuda_graph else self._step(tokens, decoding.plan)
        end_step(cache, decoding)
        return logits[:, None]

    def _step(self, tokens: Tensor, plan: Plan) -> Tensor:
        """One token a sequence. This reads tensors only, so one compiled or captured step serves every length."""
        assert plan.store is not None
        hidden = self.model(self.model.embed_tokens(tokens), plan.store.features[:0], plan)
        return self.lm_head(self.model.norm(hidden))


def _check_call(input_ids: Tensor, cache: Any, others: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f"Divid does not take {name}: it packs and numbers rows itself, and stores no attention")
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids must be a tensor of integers, not {getattr(input_ids, 'dtype', type(input_ids))}")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, length], and not empty")
    if cache is not None and not isinstance(cache, DividCache):
        raise TypeError(f"cache must be one that Divid returned, not a {type(cache).__name__}")
    if cache is not None and cache.store is not None and len(cache.conversations) != input_ids.shape[0]:
        raise ValueError(f"the cache holds {len(cache.conversations)} sequences, and input_ids {input_ids.shape[0]}")


def _mean_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    """Eq. 9, averaged over tokens. With no label it is 0, and still reaches every weight."""
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(precise, labels.to(logits.device), reduction="sum")
    if isinstance(count, Tensor):
        return total / count.to(total.device).clamp(min=1)
    return total / max(labels.shape[0] if count is None else count, 1)
