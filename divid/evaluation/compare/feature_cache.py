"""Most of a video's frames recur in every case and for several methods. Off the clock, a tower sees each once."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from divid.model.tower import Tower


class FeatureCache:
    """The features of every frame that the towers which it serves have seen. They must all have the same weights."""

    def __init__(self) -> None:
        self._features: dict[object, Tensor] = {}
        self._unsorted: list[tuple[object, Tensor, Tensor]] | None = None

    def serve(self, tower: Tower) -> None:
        forward = tower.forward
        kind = tower.grid, tower.int8, tower.share

        def remembering(pixels: Tensor, size: int | None = None, grid: tuple[int, int] | None = None) -> Tensor:
            how = kind, size, grid
            if self._unsorted is not None:
                self._unsorted.append((how, pixels, features := forward(pixels, size, grid)))
                return features
            keys = _keys(how, pixels)
            if new := [index for index, key in enumerate(keys) if key not in self._features]:
                self._features.update(zip((keys[i] for i in new), forward(pixels[new], size, grid), strict=True))
            return torch.stack([self._features[key] for key in keys])

        tower.forward = remembering  # type: ignore[method-assign, assignment]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """While this lasts the towers do all their work, and nothing else. What they made is kept afterwards."""
        self._unsorted = unsorted = list[tuple[object, Tensor, Tensor]]()
        try:
            yield
        finally:
            self._unsorted = None
        for how, pixels, features in unsorted:
            self._features.update(zip(_keys(how, pixels), features, strict=True))

    def clear(self) -> None:
        self._features.clear()


def _keys(how: object, pixels: Tensor) -> list[object]:
    return [(how, hashlib.sha256(frame.cpu().contiguous().numpy().data).digest()) for frame in pixels]
