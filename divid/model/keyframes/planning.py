"""Planning a call, and having ready the frames that its turns may choose.

Thirty layers that each chose k frames would between them choose nearly all. So with a shortlist there are two rounds:
each turn first scouts the coarse frames, and then every layer chooses among the few that the tower has seen in full.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divid.model.keyframes.shortlist import shortlist
from divid.model.keyframes.supply import Supply
from divid.model.rows.batch import Piece
from divid.model.rows.cache import Conversation, DividCache
from divid.model.rows.frames import Frames
from divid.model.rows.plan import Evidence
from divid.model.rows.planner import Packed, Rules, pack, turns_of
from divid.model.rows.projecting import KeptProjections
from divid.model.running import evaluating
from divid.model.variants.budgeted.budget import check_use
from divid.model.variants.choice import rules_of


def plan_video(model: Any, pieces: Sequence[Piece], frames: Frames, cache: DividCache) -> None:
    """Run the lead and video rows of `pieces` into a new `cache`."""
    videos = [piece.video() for piece in pieces]
    if _scouts(model):
        packed, _ = _scout(model, videos, frames, cache)
    else:
        packed = plan_call(model, videos, frames, cache, None)[1]
        model.model(model.model.embed(packed, frames), frames, packed.plan)
    packed.commit(cache, 0)


def plan_call(
    model: Any,
    pieces: Sequence[Piece],
    frames: Frames,
    cache: DividCache | None,
    evidence: Evidence | None,
    text_only: bool = False,
) -> tuple[Sequence[Piece], Packed]:
    """The sequences that are left to run, and their plan. `text_only` says that nobody reads the videos' rows."""
    config, rules = model.config, rules_of(model.config)
    check_use(config, pieces, model.tower.pictures, learning=model.training and torch.is_grad_enabled())
    if _scouts(model) and len(frames) and text_only and cache is not None and cache.store is None:
        plan_video(model, pieces, frames, cache := DividCache(cache.spare_rows))  # Both rounds read these rows.
        pieces = [piece.text() for piece in pieces]
    begun = cache is not None and cache.store is not None
    shortlists, probe_scores = _shortlists(model, pieces, frames, cache if begun else None)
    packed = pack(rules, pieces, frames, cache, evidence)
    plan = packed.plan
    if shortlists:
        assert plan.layout is not None
        allowed = np.zeros((len(plan.layout.segments), max(len(turn.frames) for turn in plan.turns)), bool)
        for turn, chosen in zip(plan.turns, shortlists, strict=True):
            allowed[turn.segment, chosen] = True
        plan.shortlist = torch.from_numpy(allowed).to(frames.device, non_blocking=True)
    plan.probe_scores.update(probe_scores)
    if config.shortlist:
        chosen_frames = {turn.frames[at] for turn, chosen in zip(plan.turns, shortlists, strict=False) for at in chosen}
        chosen_frames.update(frame for piece in pieces for frame in rules.geometry.slow(piece.frames).tolist())
        plan.projecting = replace(plan.projecting, candidates=sorted(chosen_frames), all_first=False)
    if isinstance(frames, Supply):
        frames.provide(model, plan.projecting.candidates)
    reused = begun and plan.turns and not torch.is_grad_enabled()
    if reused and config.framework == "divid" and not config.contextual_keyframes:
        plan.projecting = replace(plan.projecting, kept=_kept_projections(model, plan.store))
    return pieces, packed


def _scouts(model: Any) -> bool:
    """Slow-Fast may have a lazy tower too, but its frames in full are known before any question."""
    return bool(model.config.shortlist and model.config.framework == "divid")


def _kept_projections(model: Any, store: Any) -> KeptProjections:
    if store.projections is None:
        config, frames = model.config, len(store.frames)
        layer_bytes = frames * config.keyframe_grid**2 * model.model.layers[0].kv_width * model.dtype.itemsize
        store.projections = KeptProjections(frames, layer_bytes, config.keyframe_memory_mb * 10**6)
    return store.projections


def _shortlists(
    model: Any, pieces: Sequence[Piece], frames: Frames, cache: DividCache | None
) -> tuple[list[list[int]], dict[int, Tensor]]:
    """Each new turn's frames, counted from its video's first, and each layer's scores of the neutral question.

    A turn scouts as if it were the first, so its shortlist is the same in training, with a cache and without.
    """
    if not (_scouts(model) and isinstance(frames, Supply)):
        return [], {}
    scouts, prefixes, asking = list[Piece](), [], []
    for sequence, piece in enumerate(pieces):
        video, text, first = piece.video(), piece.text(), 0
        # The neutral question goes to every new video, in this order, also to one whose text comes in a later call.
        scouts += [video] if piece.frames else []
        for rows, voters in turns_of(text.voters):
            if voters and (piece.frames if cache is None else cache.conversations[sequence].prefix.frames):
                asking.append(len(scouts))
                scouts.append(video.then(text.tokens[first : first + voters]))
                prefixes += [] if cache is None else [cache.conversations[sequence].prefix]
            first += rows
    if not scouts:
        return [], {}
    if cache is not None:
        store, cache = cache.store, DividCache()
        cache.store, cache.conversations = store, [Conversation(prefix=prefix) for prefix in prefixes]
    with evaluating(model, torch.no_grad):
        packed, votes = _scout(model, scouts, frames, cache)
    torch.clear_autocast_cache()  # It would hand the next round weights that were cast with no gradient.

    plan, found = packed.plan, []
    asked_votes, neutral = (
        torch.stack([scores.to(frames.device) for scores in by_layer.values()], 1).cpu().numpy()
        for by_layer in (votes, plan.probe_scores)
    )
    for turn, scout in zip(plan.turns, asking, strict=True):
        among = [at for at, frame in enumerate(turn.frames) if frame in (frames.preferred or ())]
        among = among if len(among) >= model.config.shortlist else list(range(len(turn.frames)))
        own, other = asked_votes[turn.segment][:, among], neutral[packed.conversations[scout].prefix.index][:, among]
        same_as = [frames.same_as[turn.frames[at]] for at in among]
        found.append([among[at] for at in shortlist(own, other, same_as, model.config.shortlist)])
    return found, plan.probe_scores


def _scout(
    model: Any, pieces: Sequence[Piece], frames: Frames, cache: DividCache | None
) -> tuple[Packed, dict[int, Tensor]]:
    """Run `pieces` on the temporal branch alone, with the neutral question on each new video, for their scores."""
    packed = pack(_scouting_rules(model), pieces, frames, cache)
    plan = packed.plan
    plan.votes = votes = dict[int, Tensor]()
    model.model(model.model.embed(packed, frames), frames, plan)
    if plan.probe_segments:
        plan.probe_scores.update({layer: scores[-plan.probe_segments :] for layer, scores in votes.items()})
    return packed, votes


def _scouting_rules(model: Any) -> Rules:
    if not model.config.neutral_ids:
        raise ValueError("a shortlist needs config.neutral_ids; call processor.match(model.config)")
    return replace(rules_of(model.config), top_k=0, probe=model.config.neutral_ids)
