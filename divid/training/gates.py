"""How much each layer leans on its spatial branch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn


class GateMeter:
    """The mean spatial gate of each layer that has a router, over the text tokens that it sees while `recording`."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self.layers = [index for index, layer in enumerate(layers) if hasattr(layer, "router")]
        self._seen: list[list[Tensor]] = [[] for _ in self.layers]
        self._routers = [layers[index].get_submodule("router") for index in self.layers]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The hooks go again, since decoding takes no CUDA graph while there is one."""
        with ExitStack() as hooks:
            for router, seen in zip(self._routers, self._seen, strict=True):
                hooks.enter_context(router.register_forward_hook(partial(self._record, seen)))
            yield

    def take(self) -> Tensor:
        """[layers, 2]: the sum of the gates since the last call, and their number."""
        totals = torch.tensor([[sum(float(x.sum()) for x in seen), sum(map(len, seen))] for seen in self._seen])
        for seen in self._seen:
            seen.clear()
        return totals.view(-1, 2)

    def _record(self, seen: list[Tensor], router: nn.Module, inputs: object, logits: Tensor) -> None:
        seen.append(logits.detach().float().reshape(-1, 2).softmax(-1)[:, 1])
