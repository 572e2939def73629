"""The LLM in int8: quantised copies of its products, which stand in for the float ones under `torch.inference_mode`.

The float weights stay the model's own. Training, saving and any call outside that mode see nothing else.
"""

import threading
from typing import Any

import torch
from torch import nn

from divid.hub.identity import weights_sample
from divid.model.fused_modules import INT8_WEIGHTS
from divid.model.int8_blocks import kept_blocks
from divid.ops.backends import resolve
from divid.ops.int8_llm import Weight


class Int8Llm:
    """Keeps the copies of a decoder's layers and its head, and makes them again when the float weights change.

    Attributes:
        state: Changes whenever the copies do, or anything else in the layers.
    """

    def __init__(self, head: nn.Module) -> None:
        self._head, self._lock = head, threading.Lock()
        self._linears: list[nn.Linear] = []
        self.state: object = None

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Int8Llm, (self._head,)  # A copy quantises its own weights.

    def refresh(self, layers: Any) -> None:
        """Call it before a pass."""
        whole = nn.ModuleList([layers, self._head])
        attends_natively = resolve(None, torch.device("cpu"), torch.float32, layers[0].head_dim)[0] == "cpu"
        with self._lock:
            _, *modules = whole.modules()  # The first is new each time.
            places = [id(weight) for module in modules for weight in module._parameters.values()]
            if (state := (weights_sample(whole), modules, places, attends_natively)) == self.state:
                return
            self.release(layers)
            products = [*(linear for layer in layers for linear in layer.linears()), self._head]
            linears: list[Any] = [getattr(module, "base_layer", module) for module in products]
            if all(map(_can_quantise, linears)):
                with kept_blocks([linear.weight for linear in linears], "llm") as quantize:
                    for linear in linears:
                        INT8_WEIGHTS[linear] = Weight(quantize([linear.weight]), linear.bias, *linear.weight.shape)
                self._linears = linears
            for layer in layers:
                layer.narrows_kv = bool(self._linears) and attends_natively and layer.may_narrow_kv
            self.state = state

    def release(self, layers: Any) -> None:
        """Drop the copies, until the next `refresh`."""
        for layer in layers:
            layer.narrows_kv = False
        for linear in self._linears:
            INT8_WEIGHTS.pop(linear, None)
        self._linears, self.state = [], None


def _can_quantise(linear: Any) -> bool:
    """Not once the model has gone to another device or dtype, or into another library's hands."""
    weight = getattr(linear, "weight", None)
    return (
        type(linear) is nn.Linear and type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is torch.float32
    )
