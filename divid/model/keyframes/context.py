"""Contextual keyframes. A pretrained layer expects rows that came through the layers below it, so each frame makes
that trip alone, after the lead and its own timestamp, and every layer's unrotated K and V are kept."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from divid.model.config import DividConfig
from divid.model.rows.batch import Piece
from divid.model.rows.frames import Frames, Indices, VideoRows
from divid.model.rows.grids import Framing, rows_used
from divid.model.rows.planner import pack
from divid.model.rows.positions import Rotary
from divid.model.variants.choice import rules_of


class Context(NamedTuple):
    """The tokens before one frame when it is alone."""

    lead: Indices
    timestamp: Indices
    longest: int  # of its video's timestamps. Padding to it gives all the video's passes one shape.
    framing: Framing | None


def contexts_of(config: DividConfig, video: Piece) -> list[Context]:
    """Cut a video's tokens into each frame's timestamp."""
    lead, tokens = np.split(video.tokens[: video.prefix_rows], [video.lead_rows])
    places, rows = np.flatnonzero(tokens == config.frame_token_id), rows_used(video.framing, config.temporal_grid**2)
    firsts, stops = places[::rows][: len(video.frames)], places[rows - 1 :: rows][: len(video.frames)] + 1
    gaps = [tokens[start:stop] for start, stop in zip([0, *stops], [*firsts, len(tokens)], strict=False)]
    # What closes a frame starts every gap after one, the last too, and is no part of the next timestamp.
    closing = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*gaps[1:], strict=False))))
    timestamps = [gaps[0], *(gap[closing:] for gap in gaps[1:-1])]
    longest = max(map(len, timestamps))
    return [Context(lead, timestamp, longest, video.framing and video.framing.still()) for timestamp in timestamps]


def contextual_keyframes(model: Any, contexts: Sequence[Context], whole: Tensor) -> list[Tensor]:
    """For each layer, [frames, patches, K and V side by side], from `whole` [frames, patches, hidden]."""
    decoder, frame_token, patches = model.model, model.config.frame_token_id, whole.shape[1]
    pieces, used = [], [rows_used(context.framing, patches) for context in contexts]
    for frame, ((lead, timestamp, longest, framing), rows) in enumerate(zip(contexts, used, strict=True)):
        padding = [int(frame_token == 0)] * (longest - len(timestamp))  # Any other token: it comes last, unseen.
        tokens = np.concatenate([lead, timestamp, [frame_token] * rows + padding])
        layout: dict[str, Any] = {
            "lead_rows": len(lead),
            "video_rows": longest + rows,
            "frames": range(frame, frame + 1),
        }
        pieces.append(Piece.of(tokens, framing=framing, **layout))
    rules, frames = replace(rules_of(model.config), geometry=VideoRows(per_frame=patches), probe=()), Frames(whole)
    packed = pack(rules, pieces, frames, None)
    hidden = decoder.embed(packed, frames)
    rotary, found = Rotary.at(packed.plan.positions, None, decoder.rotary_emb, hidden), []
    filled = np.concatenate([np.resize(rows, patches) for rows in np.split(np.arange(sum(used)), np.cumsum(used)[:-1])])
    frame_rows = packed.plan.frame_rows  # A frame's spare patches repeat its others.
    packed.plan.keyframe_rows = frame_rows[torch.from_numpy(filled).to(frame_rows.device, non_blocking=True)].view(
        -1, patches
    )
    for index, layer in enumerate(decoder.layers):
        hidden, keyframes = layer(hidden, whole[:0].detach(), packed.plan, rotary)
        hidden = packed.plan.deepen(index, hidden)
        found.append(keyframes)
    return found
