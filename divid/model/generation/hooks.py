"""What `generate` must do differently for packed frames, voters and Divid's cache, in each release of transformers."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from divid.model.generation import graphs
from divid.model.kv_cache import DividCache

_CACHE_NAMES = ("cache", "past_key_values")

CACHE_NAME = next(field.name for field in dataclasses.fields(CausalLMOutputWithPast) if field.name in _CACHE_NAMES)
"""The name under which `generate` passes the cache. 5.27 changed it, and the wrong one gives wrong text silently."""

_PER_SEQUENCE = ("attention_mask", "voter_mask", "video_layout")
_VIDEO = ("pixel_values", "tower_features", "video_layout", "frame_layout")


class DividGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. A cache from an earlier call goes in as `cache` or `past_key_values`.

        On a GPU, steps are replayed from a CUDA graph wherever that is possible; `cuda_graph=False` turns that off.
        """
        cache = pop_cache(kwargs)
        if "cuda_graph" not in kwargs and graphs.on_gpu(self):
            kwargs["cuda_graph"] = graphs.obstacle(self) is None
        if isinstance(kwargs.get("video_layout"), Tensor) and kwargs.get("pixel_values") is not None:
            kwargs["video_layout"] = _restacked(kwargs["video_layout"], len(kwargs["pixel_values"]))
        input_ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        attention_mask, voter_mask = kwargs.get("attention_mask"), kwargs.get("voter_mask")
        if input_ids is not None and voter_mask is not None:
            # From here on the mask counts from the first cached token, even where `input_ids` holds only new ones.
            length = max(input_ids.shape[1], 0 if attention_mask is None else attention_mask.shape[1])
            if voter_mask.shape[1] == input_ids.shape[1]:
                kwargs["voter_mask"] = F.pad(voter_mask, (length - input_ids.shape[1], 0))
            elif voter_mask.shape[1] != length:
                raise ValueError(
                    f"voter_mask has {voter_mask.shape[1]} columns; it must have the {length} of the prompt"
                )
        return super().generate(*args, **kwargs, **({} if cache is None else {CACHE_NAME: cache}))

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        super()._validate_model_kwargs({name: value for name, value in model_kwargs.items() if name != CACHE_NAME})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        cache = pop_cache(kwargs)
        past = 0 if cache is None else cache.get_seq_length()
        if next_sequence_length is not None:
            if next_sequence_length < 1:
                raise ValueError(f"the cache has seen {past} tokens, so input_ids holds no new one to continue from")
            input_ids = input_ids[:, -next_sequence_length:]
        stop = past + input_ids.shape[1]
        dropped = {"is_first_iteration", "labels", *(_VIDEO if past else ())}
        inputs = {name: value for name, value in kwargs.items() if name not in dropped}

        voter_mask = inputs.pop("voter_mask", None)
        if voter_mask is not None and voter_mask.shape[1] > past:
            inputs["voter_mask"] = F.pad(voter_mask, (0, max(0, stop - voter_mask.shape[1])))[:, past:stop]
        elif past and input_ids.shape[1] == 1 and (voter_mask is not None or not kwargs.get("is_first_iteration")):
            inputs.pop("attention_mask", None)  # A generated token is no padding, and with no mask nothing is read.
        return {**inputs, "input_ids": input_ids, CACHE_NAME: cache}

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """Beams repeat their sequence's tokens and share its frames."""
        if expand_size == 1 or input_ids is None:
            return input_ids, kwargs
        cache = kwargs.get(CACHE_NAME)
        if isinstance(cache, DividCache) and len(cache.sequences) == len(input_ids):
            cache.batch_repeat_interleave(expand_size)
        for name in _PER_SEQUENCE:
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name].repeat_interleave(expand_size, dim=0)
        return input_ids.repeat_interleave(expand_size, dim=0), kwargs

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"Divid has its own cache; cache_implementation={generation_config.cache_implementation!r}"
            )
        if generation_config.use_cache is False:
            if model_kwargs.get(CACHE_NAME) is not None:
                raise ValueError("a cache was given with use_cache=False")
        elif model_kwargs.get(CACHE_NAME) is None:
            model_kwargs[CACHE_NAME] = DividCache()
        else:
            model_kwargs[CACHE_NAME]._is_user_defined = True  # Or `generate` may run a step past the end of the text.


def pop_cache(arguments: MutableMapping[str, Any]) -> Any:
    """Take the cache out of keyword arguments, under either name."""
    given = [cache for name in _CACHE_NAMES if (cache := arguments.pop(name, None)) is not None]
    if len(given) > 1:
        raise ValueError("pass the cache as `cache` or as `past_key_values`, not as both")
    return given[0] if given else None


def _restacked(video_layout: Tensor, frames: int) -> Tensor:
    """A pipeline stacks sequences that it processed one by one, so each counts its frames from 0. Mend that."""
    if video_layout.ndim != 2 or video_layout.shape[0] < 2 or video_layout.shape[1] != 4:
        return video_layout
    first, stop = video_layout[:, 2], video_layout[:, 3]
    if first.any() or int(stop.sum()) != frames:
        return video_layout
    shift = (stop.cumsum(0) - stop) * (stop > 0)
    return torch.cat([video_layout[:, :2], video_layout[:, 2:] + shift[:, None]], dim=1)
