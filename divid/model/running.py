"""Running a model that may be in training, from any number of threads."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from divid.hub.errors import ModelError

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration


@dataclass
class _Callers:
    count: int = 0
    training: list[weakref.ref[nn.Module]] = field(default_factory=list)  # what the last to leave switches back
    alone: threading.RLock = field(default_factory=threading.RLock)


_callers: weakref.WeakKeyDictionary[nn.Module, _Callers] = weakref.WeakKeyDictionary()
_counting = threading.Lock()


@contextmanager
def evaluating(
    model: nn.Module, mode: Callable[[], AbstractContextManager[Any]] = torch.inference_mode
) -> Iterator[None]:
    """No gradients and no dropout. A model in training goes back to it when the last caller has left.

    Callers run side by side, unless accelerate moves the model's weights in and out for each call.
    """
    modules = list(model.modules())
    with _counting:
        callers = _callers.setdefault(model, _Callers())
        callers.count += 1
        for module in (module for module in modules if module.training):
            callers.training.append(weakref.ref(module))
            module.training = False
    try:
        offloaded = any(hasattr(module, "_hf_hook") for module in modules)
        with callers.alone if offloaded else nullcontext(), mode():
            yield
    finally:
        with _counting:
            callers.count -= 1
            while callers.training and not callers.count:
                if (trained := callers.training.pop()()) is not None:
                    trained.training = True


def adapters(modules: Iterable[Any]) -> list[Any]:
    """Which of PEFT's adapters act in these modules, and how strongly. That is in no weight."""
    tuned = [
        module
        for module in modules
        if "_disable_adapters" in vars(module) or hasattr(type(module), "_disable_adapters")
    ]
    return copy.deepcopy([[m.disable_adapters, m.active_adapters, getattr(m, "scaling", None)] for m in tuned])


def unwrapped(model: Any) -> "DividForConditionalGeneration":
    """The Divid model inside PEFT's wrapper, with its adapters, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_finite(values: Tensor) -> None:
    """Refuse what an overflow has spoilt. Its argmax would pass for an answer."""
    if not values.isfinite().all():
        raise ModelError("the model computed NaN or infinity; check its weights, or load it in float32")
