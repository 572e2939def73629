"""The language model beside its rivals, from the tower's features on."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from divid.bench.models import LAYERS, Model, build_all, config_of, inputs_for, question_for
from divid.bench.operators import assert_agree
from divid.bench.setting import Setting
from divid.model.generation.hooks import CACHE_NAME
from divid.model.kv_cache import DividCache
from divid.tables import Row
from divid.timing import Clock, Job, first_run, model_clock, race, time_inside, undisturbed

MODELS = {"Divid": "divid", "Divid as written": "literal", "Slow-Fast": "slow_fast", "Full": "full"}
IN_INT8 = {"Divid, int8": "divid", "Full, int8": "full"}
_CPU_LAYERS = 2  # One like the 26 that are left out, and the last, which skips the video's tokens.


def first_token(model: Model, inputs: Mapping[str, Any]) -> Any:
    with _without_gradients(model):
        return model(**inputs, use_cache=True, logits_to_keep=1)


def _without_gradients(model: Model) -> AbstractContextManager[object]:
    return torch.inference_mode() if model.in_int8 else torch.no_grad()


class _Asker:
    """One model's jobs, on the video of its first run."""

    def __init__(self, model: Model, setting: Setting, clock: Clock) -> None:
        self._model, self._question = model, question_for(model)
        self.first = partial(first_token, model, inputs_for(model))
        output, self.seconds, self.peak_bytes = first_run(self.first, clock, setting.device)
        self.logits: Tensor = output.logits
        self._answering: DividCache = output[CACHE_NAME]
        assert self._answering.kv is not None
        self._kv, self._prefix = self._answering.kv, self._answering.sequences[0].prefix
        self._token = torch.ones(1, 1, dtype=torch.long, device=setting.device)
        self._replays = setting.on_gpu and model.method.can_be_captured

    def further(self) -> Tensor:
        return first_token(self._model, {**self._question, "cache": DividCache.on(self._kv, [self._prefix])}).logits

    def further_on_new_keyframes(self) -> Tensor:
        self._kv.frames.projected.clear()
        return self.further()

    def step(self) -> None:
        with _without_gradients(self._model):
            self._model(self._token, cache=self._answering, cuda_graph=self._replays)


def answering(setting: Setting, *, rounds: int = 1) -> list[Row]:
    """A row for each of `MODELS`, with 28 layers. A CPU runs two, and its times are scaled up; it adds `IN_INT8`."""
    layers = LAYERS if setting.on_gpu else _CPU_LAYERS
    kinds = MODELS | (IN_INT8 if setting.has_int8 else {})
    models = build_all({name: config_of(setting, layers, framework=kind) for name, kind in kinds.items()}, setting)
    for name in kinds.keys() - MODELS:
        models[name].use_int8()
    clock = model_clock(setting.device) if setting.on_gpu else _scaled_clock(models.values(), setting)
    askers = {name: _Asker(model, setting, clock) for name, model in models.items()}  # Ours pays for a cold start.
    for name, asker in askers.items():
        results = [asker.logits, asker.further_on_new_keyframes(), asker.further()]
        if not all(logits.isfinite().all() for logits in results):
            raise ArithmeticError(f"{name} computed NaN or infinity")
        if setting.dtype == torch.float32:  # In half precision, random weights leave near ties among the frames.
            expected = askers["Divid" if name == "Divid as written" else name].logits
            assert_agree(results, [expected] * len(results), setting.dtype)
        asker.step()

    def best(job: str, rounds: int, names: Iterable[str] = kinds) -> dict[str, float]:
        jobs, what = {name: getattr(askers[name], job) for name in names}, f"the model ({job.replace('_', ' ')})"
        with undisturbed(what, setting.device):
            return race(jobs, clock, seconds=0.5 * setting.on_gpu, rounds=rounds, warm_up=False, confirm=what)

    first, new = best("first", rounds), best("further_on_new_keyframes", 2 * rounds, ["Divid"])
    seen, step = best("further", 2 * rounds), best("step", 5 * rounds)
    return [
        {
            "model": name,
            "first token (s)": first[name],
            "against Divid": first[name] / first["Divid"],
            "further question (ms)": seen[name] * 1e3,
            "on new keyframes (ms)": new[name] * 1e3 if name == "Divid" else None,
            "each token (ms)": step[name] * 1e3,
            "layers timed": layers,
            "their peak (MB)": asker.peak_bytes / 1e6,
        }
        for name, asker in askers.items()
    ]


def _scaled_clock(models: Iterable[Model], setting: Setting) -> Clock:
    """It adds the first layer's time once more for each layer that was left out."""
    clock, first_layers = model_clock(setting.device), [model.model.layers[0] for model in models]

    def scaled(job: Job) -> float:
        with time_inside(first_layers) as inside:
            return clock(job) + (LAYERS - _CPU_LAYERS) * sum(inside)

    return scaled
