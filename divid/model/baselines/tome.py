"""ToMe (Bolya et al., 2023) where its paper has it: in every layer of the tower, between attention and the MLP."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.baselines.budget import Merging
from divid.model.baselines.merging import match, merge, unit_sizes
from divid.model.config import DividConfig
from divid.model.int8_tower import Int8Tower, projections, with_layers
from divid.model.tower import Connector, Tower, TowerKind
from divid.ops.int8 import Linear, Quantize


class ToMe(Merging):
    """It merges in the tower, and again in the connector."""

    trains = True

    def make_vision(self) -> tuple[Tower, nn.Module]:
        tower = MergingTower(self.config, self.kind, self.share)
        return tower, MergingConnector(self.config, tower.width, self.tokens_per_frame())


class MergingConnector(Connector):
    """ToMe's: in as many equal steps as the tower has layers, by size. An LLM reads in order, so that is restored."""

    def __init__(self, config: DividConfig, width: int, left: int) -> None:
        super().__init__(config, width)
        self._left, self._steps = left, max(config.vision_config.num_hidden_layers, 1)

    def forward(self, tower_features: Tensor) -> Tensor:
        tokens = super().forward(tower_features)
        sizes, step = unit_sizes(tokens), -((self._left - tokens.shape[1]) // self._steps)
        starts = sizes.cumsum(1)
        while (count := min(step, tokens.shape[1] - self._left, tokens.shape[1] // 2)) > 0:
            places = match(tokens, count)
            starts = starts[:, count:].scatter_reduce(1, places[..., None], starts, "amin", include_self=False)
            tokens, sizes = merge(tokens, sizes, places, count)
        return tokens.take_along_dim(starts.argsort(1), 1)


class MergingTower(Tower):
    """Its last layer is left with `budget` of the patches. Pooling needs a grid, so each patch then takes its token."""

    share: float

    def __init__(self, config: DividConfig, kind: TowerKind, share: float) -> None:
        super().__init__(config, kind)
        self.share, self._int8_layers = share, Int8Tower(_Int8Steps)

    def _run(self, vision: Any, pixels: Tensor, size: int) -> Tensor:
        steps = [layer if isinstance(layer, _Int8Steps) else _Steps(layer) for layer in vision.encoder.layers]
        layers = _MergingLayers(steps, self.share, vision.config.num_attention_heads, self.kind.class_tokens)
        return super()._run(with_layers(vision, [layers]), pixels, size)


class _Steps:
    """An encoder's layer, taken apart where ToMe comes in."""

    def __init__(self, layer: Any) -> None:
        self._layer, (self._qkv, self._out) = layer, projections(layer)
        checkpoints = layer.training and getattr(layer, "gradient_checkpointing", False)
        self.checkpoint = layer._gradient_checkpointing_func if checkpoints else None

    def qkv(self, hidden: Tensor) -> Tensor:
        x = self._layer.layer_norm1(hidden)
        return torch.cat([projection(x) for projection in self._qkv], dim=-1)

    def add_attention(self, attended: Tensor, hidden: Tensor) -> Tensor:
        return hidden + self._out(attended)

    def add_mlp(self, hidden: Tensor) -> Tensor:
        return hidden + self._layer.mlp(self._layer.layer_norm2(hidden))


class _Int8Steps(nn.Module):
    """The same with int8 products. Attention stays in float, since the int8 kernel has no place for sizes."""

    checkpoint = None

    def __init__(self, layer: Any, config: Any, quantize: Quantize) -> None:
        super().__init__()
        qkv, out = projections(layer)
        linear = partial(Linear, quantize=quantize)
        self._qkv, self._out = linear(*qkv, norm=layer.layer_norm1), linear(out)
        self._fc1 = linear(layer.mlp.fc1, norm=layer.layer_norm2, activation=config.hidden_act)
        self._fc2 = linear(layer.mlp.fc2)

    def qkv(self, hidden: Tensor) -> Tensor:
        return self._qkv(hidden.detach().float())

    def add_attention(self, attended: Tensor, hidden: Tensor) -> Tensor:
        return self._out(attended, hidden.detach().float())

    def add_mlp(self, hidden: Tensor) -> Tensor:
        return self._fc2(self._fc1(hidden), hidden)


class _MergingLayers(nn.Module):
    """Stands for all of an encoder's layers."""

    def __init__(self, layers: list[_Steps | _Int8Steps], share: float, heads: int, protected: int) -> None:
        super().__init__()
        self._layers, self._share, self._heads, self._protected = layers, share, heads, protected

    def forward(self, entering: Tensor, *mask: Any, **options: Any) -> Tensor:
        """A frame has no padding, so there is nothing to mask."""
        patches, depth = entering.shape[1] - self._protected, len(self._layers)
        leaving, hidden, sizes = patches - max(round(self._share * patches), 1), entering, unit_sizes(entering)
        tokens = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
        for index, layer in enumerate(self._layers):
            count = leaving * (index + 1) // depth - leaving * index // depth
            step = partial(self._step, layer, min(count, (hidden.shape[1] - self._protected) // 2))
            step = step if layer.checkpoint is None else partial(layer.checkpoint, step)
            hidden, sizes, tokens = step(hidden, sizes, tokens)
        return hidden.take_along_dim(tokens[..., None], 1).to(entering.dtype)

    def _step(self, layer: Any, count: int, hidden: Tensor, sizes: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        q, k, v = layer.qkv(hidden).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        proportional = sizes.detach().log().mT[:, None].to(q.dtype)  # A token draws the attention of all its patches.
        attended = F.scaled_dot_product_attention(q, k, v, proportional).transpose(1, 2).flatten(2)
        hidden = layer.add_attention(attended, hidden)
        if count:
            places = match(k.mean(1), count, self._protected)
            (hidden, sizes), tokens = merge(hidden, sizes, places, count), places.gather(1, tokens)
        return layer.add_mlp(hidden), sizes, tokens
