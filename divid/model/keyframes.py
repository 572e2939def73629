"""Encoding the frames that a question may see in full.

The paper makes a keyframe's K and V from its features, through a projector that it trains. A pretrained layer instead
expects tokens that came through the layers below it. So contextual keyframes make that trip, and every layer's
unrotated K and V are kept. Joint keyframes make it together, as the source model's own prompt for just those frames.
Otherwise each goes alone, after the lead and its timestamp.

A source model answers differently on few frames than on many, even where they show the same. So filler frames may stand
between joint keyframes, each a copy of the neighbour that its coarse frame is more like. They cost the tower nothing.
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
from divid.model.frames import FrameCache, Frames, JointKeys
from divid.model.geometry import FrameTokens, Geometry, Indices, to_device
from divid.model.key_tokens import JointPrompt
from divid.model.kv_cache import DividCache
from divid.model.packing import PackingRules, pack
from divid.model.shortlist import with_fillers

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model

_KEYFRAMES_PER_GPU_CHUNK = 8
_SHORTLISTS_KEPT = 4  # Questions about a whole video mostly share one.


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
    if config.joint_keyframes and shortlists:
        return _encode_jointly(model, frames, shortlists)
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


def _encode_jointly(model: "Model", frames: Frames, shortlists: list[list[int]]) -> Keyframes:
    """Each shortlist has a pass of its own, so that its K and V do not depend on what else is asked."""
    config, in_full = model.config, model.frame_encoder.in_full(frames, set().union(*shortlists))
    rules = PackingRules(
        config=config, frame_tokens=FrameTokens(per_frame=in_full.shape[1], end_rows=int(config.video_end_row))
    )
    encoded = dict[tuple[int, ...], JointKeys]()
    kept = {} if torch.is_grad_enabled() else frames.joint
    prompts = []
    for shortlist in shortlists:
        video = next(video for video in frames.videos if shortlist[0] in video.frames)
        own = [frame - video.frames.start for frame in shortlist]
        shown = with_fillers(own, frames.unlike(video.frames), config.filler_frames)
        prompt = _joint_prompt(config, model.tower.geometry, video, list(shown))
        places = prompt.lead_tokens + np.flatnonzero(prompt.tokens[prompt.lead_tokens :] == config.frame_token_id)
        placement = prompt.framing.place(len(prompt.tokens), places, rules.frame_tokens)
        frame_places = places[: len(places) - config.video_end_row].reshape(len(shown), -1)[np.isin([*shown], own)]
        prompts.append(JointPrompt(shortlist, frame_places, placement.positions - placement.text_start))
        if (key := tuple(shortlist)) not in encoded:
            copied = [video.frames[frame] for frame in shown.values()]
            known = kept.pop(key, None)
            encoded[key] = known or JointKeys(_keys_of(model, rules, [prompt], Frames(in_full[copied])), {})
    kept.update(encoded)
    for key in list(kept)[:-_SHORTLISTS_KEPT]:
        del kept[key]
    layers = zip(*(encoded[tuple(shortlist)].tables for shortlist in shortlists), strict=True)
    tables = [torch.cat(layer) if len(layer) > 1 else layer[0] for layer in layers]
    is_whole = len(shortlists) == 1 and len(shortlists[0]) <= config.num_keyframes  # No layer drops a frame.
    rotated = encoded[tuple(shortlists[0])].rotated if is_whole and kept is frames.joint else None
    return Keyframes(tables=tables, candidates=range(len(frames)), joint=prompts, rotated=rotated)


def _joint_prompt(config: DividConfig, geometry: Geometry, video: Sequence, shortlist: list[int]) -> Sequence:
    """What the processor would write for a video of these frames alone, in full."""
    lead, gaps, end = video.tokens[: video.lead_tokens].tolist(), _gaps(config, video), config.frame_end_ids or []
    if len(shortlist) < len(video.frames) and config.frame_count_ids:
        before, after, *counts = config.frame_count_ids
        if firsts := [at + len(before) for at in _occurrences(before, lead)]:
            stop = firsts[-1] + _occurrences(after, lead[firsts[-1] :])[0]
            lead[firsts[-1] : stop] = counts[len(shortlist) - 1]
    tokens, frame = list(lead), [config.frame_token_id] * video.framing.tokens(config.keyframe_grid**2)
    for index in shortlist:
        tokens += [*gaps[index][len(end) * (index > 0) :], *frame, *end]
    tokens += gaps[-1][len(end) :].tolist()
    return Sequence.video_of(tokens, len(lead), len(shortlist), geometry.part(video.framing, shortlist))


def _occurrences(part: list[int], tokens: list[int]) -> list[int]:
    return [at for at in range(len(tokens)) if tokens[at : at + len(part)] == part]


def _keys_of(
    model: "Model", rules: PackingRules, videos: list[Sequence], frames: Frames, frame_tokens: Tensor | None = None
) -> list[Tensor]:
    """Each layer's unrotated K and V of these videos: of all their tokens, or of those of their `frame_tokens`."""
    plan = pack(rules, videos, frames, None)
    wanted = plan.slots if frame_tokens is None else plan.videos.frame_places[frame_tokens]
    context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()), kv_wanted=wanted)
    return model.model(model.model.embed(plan, frames.features), context)


def _encode_each_alone(model: "Model", frames: Frames, missing: list[int]) -> None:
    if not missing:
        return
    config, in_full = model.config, model.frame_encoder.in_full(frames, missing)
    patches = in_full.shape[1]
    alone = [still for video in frames.videos for still in _stills(config, video, patches)]

    def compute(chunk: list[int]) -> list[Tensor]:
        stills = [replace(alone[frame], frames=range(index, index + 1)) for index, frame in enumerate(chunk)]
        used = np.cumsum([still.framing.tokens(patches) for still in stills])
        # A frame's spare patches repeat its others.
        filled = [np.resize(tokens, patches) for tokens in np.split(np.arange(used[-1]), used[:-1])]
        rules = PackingRules(config=config, frame_tokens=FrameTokens(per_frame=patches))
        return _keys_of(
            model, rules, stills, Frames(in_full[chunk]), to_device(filled, frames.device).view(-1, patches)
        )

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
    """The tokens before each frame. What starts every gap after a frame, the last too, is no part of those."""
    first, *later = _gaps(config, video)
    closing = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*later, strict=False))))
    return [first, *(gap[closing:] for gap in later[:-1])]


def _gaps(config: DividConfig, video: Sequence) -> list[Indices]:
    """The video's tokens before its first frame, between its frames, and after its last."""
    tokens, each = video.tokens[video.lead_tokens :], video.framing.tokens(config.temporal_grid**2)
    places = np.flatnonzero(tokens == config.frame_token_id)
    firsts, stops = places[::each][: len(video.frames)], places[each - 1 :: each][: len(video.frames)] + 1
    return [tokens[start:stop] for start, stop in zip([0, *stops], [*firsts, len(tokens)], strict=True)]
