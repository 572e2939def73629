"""The passes that a question takes, in their order. `run_passes` shows them all."""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from divid.model.batch import Batch, Sequence, Text, turns_of
from divid.model.context import Evidence, ForwardContext, Keyframes
from divid.model.frames import Frames
from divid.model.generation.decode import decode
from divid.model.geometry import FrameTokens, Framing, Indices
from divid.model.keyframes import encode_keyframes
from divid.model.kv_cache import DividCache
from divid.model.methods import neutral_question
from divid.model.packing import pack
from divid.model.running import evaluating
from divid.model.shortlist import (
    attended_frames,
    covering_shortlist,
    likely_frames,
    spaced_shortlist,
)

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model


@dataclass(frozen=True)
class Votes:
    """Each new turn's shortlist and `Evidence.chances`, and each layer's scores of the neutral question by video."""

    shortlists: list[list[int]] = field(default_factory=list)
    neutral_scores: dict[int, Tensor] = field(default_factory=dict)
    chances: list[Tensor] = field(default_factory=list)


class Logits(NamedTuple):
    """What a call gives."""

    returned: Tensor | None  # [batch, wanted columns, vocabulary]
    predicted: Tensor | None = None  # [labels, vocabulary]
    labels: Tensor | None = None


def run_passes(
    model: "Model", batch: Batch, cache: DividCache | None, evidence: Evidence | None, cuda_graph: bool
) -> Logits:
    """Run the passes that this batch needs. A first question takes 1 to 4, a further one 2 to 4, and a token 5."""
    kv = None if cache is None else cache.kv
    if cache is None or kv is None or not batch.is_one_token:
        sequences, past = model.read(batch, cache), cache

        # 1. Encode the video: the tower on every frame, then the language model on the video's tokens.
        if kv is None:
            sequences, frames = model.frame_encoder.encode_batch(sequences, batch.pixel_values, batch.tower_features)
            if cache is not None and model.method.votes and _only_text_is_read(batch, sequences):
                past = encode_video(model, sequences, frames, cache.spare_slots)
                sequences = [sequence.text() for sequence in sequences]
            # Otherwise, as in training, the video's tokens run together with the text in passes 2 and 4.
        else:
            frames = kv.frames

        # 2. Vote: the question attends to the coarse frames, and its attention makes a shortlist.
        votes = vote(model, sequences, frames, past)

        # 3. Encode the keyframes: the tower on the shortlist in full, then the language model, for their K and V.
        keyframes = encode_keyframes(model, sequences, frames, votes.shortlists, past)

        # 4. Prefill: the question attends to both branches, and each layer picks its k keyframes.
        logits, context = prefill(model, sequences, frames, past, votes, keyframes, batch.logit_columns(), evidence)
        if cache is not None:
            context.commit(
                cache, batch.length, [Text(s.tokens[s.prefix_tokens :], s.voters[s.prefix_tokens :]) for s in sequences]
            )
        return logits

    # 5. Decode: one more token of each sequence, on the keyframes that its turn has picked.
    return Logits(decode(model, [cache], batch.input_ids[:, 0], cuda_graph)[:, None])


@torch.compiler.disable
def encode_video(model: "Model", sequences: list[Sequence], frames: Frames, spare_slots: int) -> DividCache:
    """A new cache of each sequence's lead and video. They never see the text, so any questions can follow."""
    videos, cache = [sequence.video() for sequence in sequences], DividCache(spare_slots)
    if model.method.votes:
        context = run_voters(model, videos, frames, cache)  # for the neutral question's votes
    else:
        context = prefill(model, videos, frames, cache, Votes(), encode_keyframes(model, videos, frames, [], cache))[1]
    context.commit(cache, max(video.prefix_tokens for video in videos))
    return cache


@torch.compiler.disable
def vote(model: "Model", sequences: list[Sequence], frames: Frames, cache: DividCache | None) -> Votes:
    """Thirty layers that each chose k frames would between them choose nearly all, so they choose from a shortlist.

    With joint keyframes, a turn votes after the turns before it. Those run again here, on the temporal branch alone, so
    that a shortlist is the same in training, with a cache and without. Otherwise each turn votes as if it were first.
    """
    if not model.method.votes:
        return Votes()
    kv = None if cache is None else cache.kv
    voters, prefixes = list[Sequence](), []
    for index, sequence in enumerate(sequences):
        video, text, first = sequence.video(), sequence.text(), 0
        # The neutral question goes to every new video, in this order, also to one whose text comes in a later call.
        voters += [video] if sequence.frames else []
        cached = [] if cache is None or kv is None else [cache.sequences[index].prefix]
        past = Text() if cache is None or not cached else cache.text_of(index)
        for tokens, voting in turns_of(text.voters):
            if voting and (cached[0].frames if cached else sequence.frames):
                start = 0 if model.config.joint_keyframes else first
                own = Text(text.tokens[start : first + voting], text.voters[start : first + voting])
                voters.append(video.then(past + own if model.config.joint_keyframes else own))
                prefixes += cached
            first += tokens
    if not voters:
        return Votes()
    with evaluating(model, torch.no_grad):
        context = run_voters(model, voters, frames, None if kv is None else DividCache.on(kv, prefixes))
    torch.clear_autocast_cache()  # It would hand the next pass weights that were cast with no gradient.

    neutral_scores = context.neutral_scores if kv is None else kv.neutral_scores
    cast = ballots(context, neutral_scores)
    chances = [] if model.vote is None else [model.vote.chances(ballot.attention, ballot.neutral) for ballot in cast]
    return Votes([shortlist(model, frames, ballot) for ballot in cast], neutral_scores, chances)


class Ballot(NamedTuple):
    """One turn's attention on its video's frames, and the neutral question's: [layers, frames], or by head too."""

    frames: range
    attention: Tensor
    neutral: Tensor


def ballots(context: ForwardContext, neutral_scores: dict[int, Tensor]) -> list[Ballot]:
    """Those of each sequence's last turn, from the pass of `run_voters`."""
    attention, neutral = (
        torch.stack([layer.to(context.plan.tokens.device) for _, layer in sorted(by_layer.items())], 1)
        for by_layer in (context.votes, neutral_scores)
    )
    if attention.ndim == 4:  # These are `head_votes`.
        attention, neutral = attention[:, :, :-1], neutral[:, :, :-1]
    turns = {turn.sequence: turn for turn in context.selection.turns}.values()
    videos = [context.plan.sequences[turn.sequence].prefix.index for turn in turns]
    return [
        Ballot(turn.frames, attention[turn.segment, ..., : len(turn.frames)], neutral[video, ..., : len(turn.frames)])
        for turn, video in zip(turns, videos, strict=True)
    ]


def shortlist(model: "Model", frames: Frames, ballot: Ballot) -> list[int]:
    config, own = model.config, ballot.frames
    if model.vote is None:
        singled_out = attended_frames(*(scores.cpu().numpy() for scores in (ballot.attention, ballot.neutral)))
    else:
        singled_out = likely_frames(model.vote.chances(ballot.attention, ballot.neutral))
    same_as = frames.same_as[own.start : own.stop]
    if config.joint_keyframes:
        chosen = covering_shortlist(singled_out, frames.unlike(own), same_as, config.shortlist)
    else:
        chosen = spaced_shortlist(singled_out, same_as, config.shortlist)
    return [own[at] for at in chosen]


def run_voters(model: "Model", sequences: list[Sequence], frames: Frames, cache: DividCache | None) -> ForwardContext:
    """Run `sequences` on the temporal branch alone, with the neutral question on each new video."""
    rules = replace(model.method.packing_rules(), top_k=0, neutral=neutral_question(model.config), votes_only=True)
    plan = pack(rules, sequences, frames, cache)
    context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()))
    model.model(model.model.embed(plan, frames.features), context)
    if videos := context.selection.neutral_segments:
        context.neutral_scores.update({layer: scores[-videos:] for layer, scores in context.votes.items()})
    return context


def prefill(
    model: "Model",
    sequences: list[Sequence],
    frames: Frames,
    cache: DividCache | None,
    votes: Votes,
    keyframes: Keyframes,
    logit_columns: Indices | None = None,
    evidence: Evidence | None = None,
) -> tuple[Logits, ForwardContext]:
    """Run the new tokens through both branches. The cache takes them on when the returned context is committed."""
    rules = model.method.packing_rules()
    plan = pack(
        rules, sequences, frames, cache, shortlists=votes.shortlists, joint=keyframes.joint, logit_columns=logit_columns
    )
    turns = () if plan.selection is None else plan.selection.turns
    if evidence is not None and turns:
        evidence.sequences, evidence.chances = [turn.sequence for turn in turns], votes.chances
    context = ForwardContext(
        plan=plan,
        keyframes=keyframes,
        cached_keys={} if cache is None else cache.keyframes,
        neutral_scores=votes.neutral_scores | ({} if plan.kv is None else plan.kv.neutral_scores),
        evidence=evidence if turns else None,
    )
    hidden = model.model(model.model.embed(plan, frames.features, keyframes.tables[0]), context)
    if logit_columns is None:
        return Logits(None), context
    logits = model.logits(hidden.index_select(0, plan.outputs.to(hidden.device)))
    predicted, returned = logits.split([len(plan.labels), len(sequences) * len(logit_columns)])
    returned = returned.unflatten(0, (len(sequences), -1)) if len(logit_columns) else None
    return Logits(returned, predicted, plan.labels), context


def encode_still(
    model: "Model", tokens: abc.Sequence[int], frames: Frames, frame_tokens: FrameTokens, framing: Framing
) -> DividCache:
    """A sequence whose one frame stands in the lead `tokens`. Text attends to it as in a plain VLM."""
    still = Sequence.of(tokens, lead_tokens=len(tokens), frames=range(1), framing=framing)
    rules = replace(model.method.packing_rules(), frame_tokens=frame_tokens, coarse=False)
    plan = pack(rules, [still], frames, cache := DividCache())
    context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()))
    model.model(model.model.embed(plan, frames.features), context)
    context.commit(cache, len(tokens))
    return cache


def _only_text_is_read(batch: Batch, sequences: list[Sequence]) -> bool:
    has_text = all(len(sequence.tokens) > sequence.prefix_tokens for sequence in sequences)
    return batch.logits_to_keep == 1 and batch.labels is None and has_text and any(s.frames for s in sequences)
