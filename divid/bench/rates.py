"""Prefill and decode rates of the default model's LLM on a CPU, beside what the machine allows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from transformers import LlamaConfig

from divid.bench.models import Model, build, config_of, inputs_for
from divid.bench.setting import Setting
from divid.model.generation.decode import decode
from divid.model.kv_cache import DividCache
from divid.ops import float_products
from divid.tables import Row
from divid.timing import model_clock, race

SHAPE = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49280}
SHAPE |= {"num_attention_heads": 15, "num_key_value_heads": 5}
BATCH = 8
_PRODUCT_SIDE, _STREAMED_BYTES, _STEPS = 1024, 2**29, 4


class Limits(NamedTuple):
    """A second of this machine: the bytes that it reads, and the operations of PyTorch's fastest products."""

    read: float
    float32: float
    int8: float


def limits(best: Callable[[Callable[[], object]], float]) -> Limits:
    floats, memory = torch.ones(_PRODUCT_SIDE, _PRODUCT_SIDE), torch.ones(_STREAMED_BYTES // 4)
    bytes_, operations = floats.to(torch.int8), 2 * _PRODUCT_SIDE**3
    return Limits(
        read=memory.nbytes / best(memory.sum),
        float32=operations / best(partial(float_products.linear, floats, floats)),
        int8=operations / best(partial(torch._int_mm, bytes_, bytes_)),
    )


@torch.inference_mode()
def rates(setting: Setting) -> list[Row]:
    """Rows for int8 and float32. A limit counts the weights' products alone, or the bytes that a step must read."""
    clock = model_clock(setting.device)

    def best(job: Callable[[], object], rounds: int = 5) -> float:
        return race({"": job}, clock, rounds=rounds)[""]

    setting = replace(setting, frames=32, dtype=torch.float32)
    text = LlamaConfig(**SHAPE, max_position_embeddings=8192)
    with torch.inference_mode(False):
        model = build(config_of(setting, text_config=text, num_keyframes=7), setting)
    inputs, most, rows = inputs_for(model), limits(best), list[Row]()
    in_layers = sum(linear.weight.numel() for layer in model.model.layers for linear in layer.linears())
    for dtype, width in (("float32", 4), ("int8", 1))[: 1 + setting.has_int8]:
        if dtype == "int8":
            model.use_int8()
        caches = list[DividCache]()
        prefill_s = best(partial(_prefill, model, inputs, caches), 1)
        cache, tokens = caches[0], inputs["input_ids"].shape[1]
        assert cache.kv is not None
        weights = (in_layers + model.lm_head.weight.numel()) * width
        keys = sum(x[:tokens].nbytes for pair in cache.kv.layers.values() for x in pair)
        keys += sum(x.nbytes for pair in cache.keyframes.values() for x in pair)
        cases = {"prefill": (tokens / prefill_s, getattr(most, dtype) / (2 * in_layers))}
        for count in (1, BATCH) if dtype == "int8" else (1,):
            while len(caches) < count:  # Each has a KV cache of its own, as on different videos.
                _prefill(model, inputs, caches)
            step_s = best(partial(_steps, model, caches[:count])) / _STEPS
            cases[f"decode, {count} at once"] = count / step_s, count * most.read / (weights + count * keys)
        rows += [
            {"pass": name, "dtype": dtype, "tokens/s": rate, "limit": limit, "of the limit (%)": 100 * rate / limit}
            for name, (rate, limit) in cases.items()
        ]
    return rows


def _prefill(model: Model, inputs: dict[str, torch.Tensor], caches: list[DividCache]) -> None:
    model(**inputs, cache=(cache := DividCache()), logits_to_keep=1)
    caches.append(cache)


def _steps(model: Model, caches: list[DividCache]) -> None:
    for _ in range(_STEPS):
        decode(model, caches, torch.ones(len(caches), dtype=torch.long))
