"""ToMe (Bolya et al., 2023) where its paper has it: in every layer of the tower, between attention and the MLP."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.config import DividConfig
from divid.model.tower import Tower
from divid.model.variants.budgeted.budget import share
from divid.model.variants.budgeted.merging import match, merge, unit_sizes
from divid.model.vision.int8 import Int8Tower, projections, with_layers
from divid.ops.int8 import Linear


class MergingTower(Tower):
    """Its last layer is left with `budget` of the patches. Pooling needs a grid, so each patch then takes its token."""

    def __init__(self, config: DividConfig) -> None:
        super().__init__(config)
        self.share, self._int8 = share(config), Int8Tower(_Int8Steps)

    def _see(self, vision: Any, pixels: Tensor, size: int) -> Tensor:
        steps = [layer if isinstance(layer, _Int8Steps) else _Steps(layer) for layer in vision.encoder.layers]
        layers = _MergingLayers(steps, self.share, vision.config.num_attention_heads, self.kind.class_tokens)
        return super()._see(with_layers(vision, [layers]), pixels, size)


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

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        qkv, out = projections(layer)
        self._qkv, self._out, self._fc2 = Linear(*qkv, norm=layer.layer_norm1), Linear(out), Linear(layer.mlp.fc2)
        self._fc1 = Linear(layer.mlp.fc1, norm=layer.layer_norm2, activation=config.hidden_act)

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
