"""The first look at a batch's videos: in full, or coarsely where a shortlist will say which frames need more."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from divid.model.keyframes.context import contexts_of
from divid.model.keyframes.supply import Supply, connect
from divid.model.rows.batch import Piece
from divid.model.rows.frames import Frames
from divid.model.rows.grids import Grid


def count_frames(model: Any, pixel_values: Tensor | None, tower_features: Tensor | None) -> int:
    """How many frames `forward` was given, once their shapes are checked."""
    tower = model.tower
    if pixel_values is not None and tower_features is not None:
        raise ValueError("pass pixel_values or tower_features, not both")
    if pixel_values is not None:
        tower.check(pixel_values)
        return len(pixel_values)
    expected = [tower.grid**2 + tower.coarse_grid**2, tower.width]
    if tower_features is not None and list(tower_features.shape[1:]) not in (expected, [tower.grid**2, tower.width]):
        raise ValueError(f"tower_features has shape {list(tower_features.shape)}; each frame must be {expected}")
    return 0 if tower_features is None else len(tower_features)


def first_look(model: Any, pictures: Iterable[Tensor], total: int | None = None) -> Tensor:
    """The tower's features that one video's rows are made from."""
    size = model.config._coarse_size if model.config.shortlist else model.tower.size
    return model.tower.watch(pictures, size, total=total)


def watch(
    model: Any, pieces: list[Piece], pixel_values: Tensor | None, tower_features: Tensor | None
) -> tuple[list[Piece], Frames]:
    """The batch's frames, and its sequences as they refer to those."""
    config, tower = model.config, model.tower
    source = tower_features if pixel_values is None else pixel_values
    if source is None or not len(source):
        return pieces, supply_for(model, [], tower.nothing()[:, : tower.grid**2], None)
    if not (config.shortlist or config.contextual_keyframes or config.change_threshold or any(map(_grid, pieces))):
        return pieces, Frames(connect(model, source if pixel_values is None else tower(source)))

    # Each video is watched by itself, and has frames of its own, since a keyframe's context is its video's lead.
    videos, sources, looks, seen = dict[object, Piece](), list[Tensor](), [], dict[range, Tensor]()
    for piece in pieces:
        if piece.frames and piece.video_key not in videos:
            first, own = sum(map(len, sources)), source[piece.frames.start : piece.frames.stop]
            videos[piece.video_key] = replace(piece, frames=range(first, first + len(own)))
            if pixel_values is None:  # Without coarse patches of their own, the fine ones are pooled.
                own, coarse = own[:, : tower.grid**2], own[:, tower.grid**2 :]
                seen[piece.frames] = coarse if coarse.shape[1] else own
            elif piece.frames not in seen:
                seen[piece.frames] = first_look(model, tower.shaped(own, _grid(piece)))
            sources.append(own)
            looks.append(seen[piece.frames])
    pieces = [replace(p, frames=videos[p.video_key].frames) if p.frames else p for p in pieces]
    source = sources[0] if len(sources) == 1 else torch.cat(sources)
    return pieces, supply_for(model, list(videos.values()), torch.cat(looks), source)


def supply_for(model: Any, videos: Sequence[Piece], look: Tensor, source: Tensor | None) -> Supply:
    """The frames of `videos`, in order, from their `first_look` and the pixels or features that it came from."""
    config, same_as = model.config, list(range(len(look)))
    if config.shortlist and config.change_threshold:  # An unchanged frame has repeated the features before it.
        repeats = (look[1:] == look[:-1]).flatten(1).all(1).tolist()
        for frame in (frame for video in videos for frame in video.frames[1:] if repeats[frame - 1]):
            same_as[frame] = same_as[frame - 1]
    contexts = [c for video in videos for c in contexts_of(config, video)] if config.contextual_keyframes else None
    return Supply(connect(model, look), source if config.shortlist else None, same_as, contexts, grids_of(videos))


def grids_of(videos: Sequence[Piece]) -> list[Grid | None]:
    """The grid of each of their frames."""
    return [_grid(video) for video in videos for _ in video.frames]


def _grid(piece: Piece) -> Grid | None:
    return None if piece.framing is None else piece.framing.grid
