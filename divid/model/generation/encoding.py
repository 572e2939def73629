"""Filling a cache with lead and video rows alone. They never see the text, so any number of questions can follow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from divid.model.keyframes.planning import plan_video
from divid.model.rows.batch import Piece
from divid.model.rows.cache import DividCache, Prefix
from divid.model.rows.frames import Frames, VideoRows
from divid.model.rows.grids import Framing
from divid.model.rows.planner import pack, prefix_of
from divid.model.variants.choice import rules_of


def encode(model: Any, pieces: Sequence[Piece], frames: Frames, spare_rows: int) -> DividCache:
    """The cache of each sequence up to the end of its video."""
    if not all(piece.video_rows for piece in pieces):
        raise ValueError("encode_video needs a video in every sequence")
    if len({piece.columns[piece.prefix_rows - 1] for piece in pieces}) > 1:
        raise ValueError("the videos of this batch end in different columns; encode one sequence at a time")
    plan_video(model, pieces, frames, cache := DividCache(spare_rows))
    cache.columns = int(pieces[0].columns[pieces[0].prefix_rows - 1]) + 1
    return cache


def encoded_prefix(model: Any, video: Piece) -> Prefix:
    """Where `encode` puts a video that is alone."""
    return prefix_of(rules_of(model.config), video)


def encode_stills(
    model: Any, tokens: Sequence[int], frames: Frames, geometry: VideoRows, framing: Framing | None
) -> DividCache:
    """One sequence for each frame, which stands in the lead `tokens`. Text attends to it as in a plain VLM."""
    still = Piece.of(tokens, lead_rows=len(tokens), framing=framing)
    stills = [replace(still, frames=range(frame, frame + 1)) for frame in range(len(frames))]
    packed = pack(replace(rules_of(model.config), geometry=geometry), stills, frames, cache := DividCache())
    model.model(model.model.embed(packed, frames), frames, packed.plan)
    packed.commit(cache, len(tokens))
    return cache
