"""Encoding the frames that a question may see in full.

The paper makes a keyframe's K and V from its features, through a projector that it trains. A pretrained layer instead
expects tokens that came through the layers below it. So a contextual keyframe makes that trip, after the lead and its
own timestamp, and every layer's unrotated K and V are kept.
"""

from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from divid.model.backbones.language import head_dim
from divid.model.batch import Sequence
from divid.model.config import DividConfig
from divid.model.context import ForwardContext, Keyframes
from divid.model.frames import FrameCache, Frames
from divid.model.geometry import FrameTokens, Indices, to_device
from divid.model.kv_cache import DividCache
from divid.model.packing import PackingRules, pack

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model

_KEYFRAMES_PER_GPU_CHUNK = 8


@torch.compiler.disable
def encode_keyframes(
    model: "Model", sequences: list[Sequence], frames: Frames, shortlists: list[list[int]], cache: DividCache | None
) -> Keyframes:
    """Have ready all that the new turns may choose: their shortlists or, in a model that has none, every frame."""
    config, layers = model.config, len(model.model.layers)
    candidates = list(range(len(frames)))
    if config.shortlist:
        slow = [model.method.frame_tokens().slow(sequence.frames).tolist() for sequence in sequences]
        candidates = sorted(set().union(*shortlists, *slow))
    if config.contextual_keyframes and frames.videos:
        _encode_each_alone(model, frames, frames.contextual.missing(candidates))
        return Keyframes(tables=frames.contextual.tables or [frames.features[:0]] * layers, candidates=candidates)
    cached = [] if cache is None else cache.sequences
    asks_again = any(old.prefix.frames and new.voters.any() for old, new in zip(cached, sequences, strict=False))
    reused = asks_again and model.method.keeps_projections and not torch.is_grad_enabled()
    return Keyframes(
        tables=[model.frame_encoder.in_full(frames, candidates)] * layers,
        candidates=candidates,
        projected=_projection_caches(config, frames, model.dtype) if reused else {},
    )


def _projection_caches(config: DividConfig, frames: Frames, dtype: torch.dtype) -> dict[int, FrameCache]:
    """For as many of the first layers as `keyframe_memory_mb` holds."""
    text = config.text_config
    layer_bytes = len(frames) * config.keyframe_grid**2 * 2 * text.num_key_value_heads * head_dim(text) * dtype.itemsize
    for layer in range(min(config.keyframe_memory_mb * 10**6 // layer_bytes, text.num_hidden_layers)):
        frames.projected.setdefault(layer, FrameCache(len(frames)))
    return frames.projected


def _encode_each_alone(model: "Model", frames: Frames, missing: list[int]) -> None:
    if not missing:
        return
    config, in_full = model.config, model.frame_encoder.in_full(frames, missing)
    patches = in_full.shape[1]
    alone = [still for video in frames.videos for still in _stills(config, video, patches)]

    def compute(chunk: list[int]) -> list[Tensor]:
        stills = [replace(alone[frame], frames=range(index, index + 1)) for index, frame in enumerate(chunk)]
        own = Frames(in_full[chunk])
        plan = pack(PackingRules(config=config, frame_tokens=FrameTokens(per_frame=patches)), stills, own, None)
        used = np.cumsum([still.framing.tokens(patches) for still in stills])
        # A frame's spare patches repeat its others.
        filled = [np.resize(tokens, patches) for tokens in np.split(np.arange(used[-1]), used[:-1])]
        wanted = plan.videos.frame_places[to_device(filled, own.device)].view(-1, patches)
        context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()), kv_wanted=wanted)
        return model.model(model.model.embed(plan, own.features), context)

    learning = model.training and torch.is_grad_enabled()
    count = len(missing) if learning else 1 if frames.device.type == "cpu" else _KEYFRAMES_PER_GPU_CHUNK
    frames.contextual.fill(missing, compute, count)


def _stills(config: DividConfig, video: Sequence, patches: int) -> list[Sequence]:
    """Each frame alone, after the lead and its timestamp. Padding at the end gives all of them one shape."""
    lead, timestamps = video.tokens[: video.lead_tokens], _timestamps(config, video)
    longest, frame = max(map(len, timestamps)), [config.frame_token_id] * video.framing.tokens(patches)
    layout = {"lead_tokens": len(lead), "video_tokens": longest + len(frame), "framing": video.framing.still()}
    padding = [int(config.frame_token_id == 0)]  # Any other token: it comes last, unseen.
    return [Sequence.of([*lead, *own, *frame, *padding * (longest - len(own))], **layout) for own in timestamps]


def _timestamps(config: DividConfig, video: Sequence) -> list[Indices]:
    """The tokens before each frame."""
    tokens, each = video.tokens[video.lead_tokens :], video.framing.tokens(config.temporal_grid**2)
    places = np.flatnonzero(tokens == config.frame_token_id)
    firsts, stops = places[::each][: len(video.frames)], places[each - 1 :: each][: len(video.frames)] + 1
    gaps = [tokens[start:stop] for start, stop in zip([0, *stops], [*firsts, len(tokens)], strict=False)]
    # What closes a frame starts every gap after one, the last too, and is no part of the next timestamp.
    closing = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*gaps[1:], strict=False))))
    return [gaps[0], *(gap[closing:] for gap in gaps[1:-1])]
