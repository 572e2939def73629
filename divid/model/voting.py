"""Which frames a question sees in full.

Thirty layers that each chose k frames would between them choose nearly all. So a turn first attends to the coarse
frames alone, and its attention makes a shortlist. Every layer then chooses among those few.
"""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divid.model.batch import Sequence, turns_of
from divid.model.context import ForwardContext, Keyframes
from divid.model.frames import Frames
from divid.model.kv_cache import DividCache
from divid.model.methods import neutral_question
from divid.model.packing import pack
from divid.model.running import evaluating

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model

_STANDS_OUT = 0.4  # Of the attention on an average frame. Questions about a whole video seldom add more to one.


@dataclass(frozen=True)
class Votes:
    """Each new turn's shortlist, and each layer's scores of the neutral question on each video."""

    shortlists: list[list[int]] = field(default_factory=list)
    neutral_scores: dict[int, Tensor] = field(default_factory=dict)


@torch.compiler.disable
def vote(model: "Model", sequences: list[Sequence], frames: Frames, cache: DividCache | None) -> Votes:
    """A turn votes as if it were the first, so its shortlist is the same in training, with a cache and without."""
    if not model.method.votes:
        return Votes()
    kv = None if cache is None else cache.kv
    voters, prefixes = list[Sequence](), []
    for index, sequence in enumerate(sequences):
        video, text, first = sequence.video(), sequence.text(), 0
        # The neutral question goes to every new video, in this order, also to one whose text comes in a later call.
        voters += [video] if sequence.frames else []
        cached = [] if cache is None or kv is None else [cache.sequences[index].prefix]
        for tokens, voting in turns_of(text.voters):
            if voting and (cached[0].frames if cached else sequence.frames):
                voters.append(video.then(text.tokens[first : first + voting]))
                prefixes += cached
            first += tokens
    if not voters:
        return Votes()
    with evaluating(model, torch.no_grad):
        context = run_voters(model, voters, frames, None if kv is None else DividCache.on(kv, prefixes))
    torch.clear_autocast_cache()  # It would hand the next pass weights that were cast with no gradient.

    neutral_scores = context.neutral_scores if kv is None else kv.neutral_scores
    scores, neutral = (
        torch.stack([layer.to(frames.device) for _, layer in sorted(by_layer.items())], 1).cpu().numpy()
        for by_layer in (context.votes, neutral_scores)
    )
    shortlists, count = [], model.config.shortlist
    for turn in context.selection.turns:
        among = [at for at, frame in enumerate(turn.frames) if frame in frames.preferred]
        among = among if len(among) >= count else list(range(len(turn.frames)))
        own, other = scores[turn.segment], neutral[context.plan.sequences[turn.sequence].prefix.index]
        chosen = shortlist(own[:, among], other[:, among], [frames.same_as[turn.frames[at]] for at in among], count)
        shortlists.append([turn.frames[among[at]] for at in chosen])
    return Votes(shortlists, neutral_scores)


def run_voters(model: "Model", sequences: list[Sequence], frames: Frames, cache: DividCache | None) -> ForwardContext:
    """Run `sequences` on the temporal branch alone, with the neutral question on each new video."""
    rules = replace(model.method.packing_rules(), top_k=0, neutral=neutral_question(model.config), votes_only=True)
    plan = pack(rules, sequences, frames, cache)
    context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()))
    model.model(model.model.embed(plan, frames.features), context)
    if videos := context.selection.neutral_segments:
        context.neutral_scores.update({layer: scores[-videos:] for layer, scores in context.votes.items()})
    return context


def shortlist(
    votes: NDArray[np.float32], neutral: NDArray[np.float32], same_as: abc.Sequence[int], count: int
) -> list[int]:
    """At most `count` frames: those that the question singles out, then others as far as can be from all chosen.

    Attention favours frames by their place, so only what a question adds to a neutral one's counts. A question about
    the whole video adds little to any one frame, and its shortlist spreads out.

    Args:
        votes: [layers, frames]: the question's attention on each frame.
        neutral: The same for the neutral question.
        same_as: Frames with the same value look the same, so a second of them is taken only for want of others.
    """
    frames, total = np.arange(len(same_as)), neutral.sum(0).mean()
    excess = (votes - neutral).sum(0) / total
    excess -= np.median(excess)
    chosen, looks = list[int](), np.asarray(same_as)
    while len(chosen) < min(count, len(frames)):
        unseen = ~np.isin(looks, looks[chosen])
        free = frames[unseen if unseen.any() else ~np.isin(frames, chosen)]
        if excess[free].max() > _STANDS_OUT:
            chosen.append(int(free[excess[free].argmax()]))
        else:
            # The video's ends count as mirrors, so that the choice falls in the middle of a stretch.
            distances = [2 * free + 1, 2 * (len(frames) - free) - 1, *(abs(free - frame) for frame in chosen)]
            chosen.append(int(free[np.min(distances, axis=0).argmax()]))
    return sorted(chosen)
