"""The passes that a question takes, in their order. `run_passes` shows them all."""

from collections import abc
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from divid.model.batch import Batch, Sequence
from divid.model.context import Evidence, ForwardContext, Keyframes
from divid.model.frames import Frames
from divid.model.generation.decode import decode
from divid.model.geometry import FrameTokens, Framing, Indices
from divid.model.keyframes import encode_keyframes
from divid.model.kv_cache import DividCache
from divid.model.packing import pack
from divid.model.voting import Votes, run_voters, vote

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model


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
            context.commit(cache, batch.length)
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
    plan = pack(rules, sequences, frames, cache, shortlists=votes.shortlists, logit_columns=logit_columns)
    turns = () if plan.selection is None else plan.selection.turns
    if evidence is not None and turns:
        evidence.sequences = [turn.sequence for turn in turns]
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


def encode_stills(
    model: "Model", tokens: abc.Sequence[int], frames: Frames, frame_tokens: FrameTokens, framing: Framing
) -> DividCache:
    """One sequence for each frame, which stands in the lead `tokens`. Text attends to it as in a plain VLM."""
    still = Sequence.of(tokens, lead_tokens=len(tokens), framing=framing)
    stills = [replace(still, frames=range(frame, frame + 1)) for frame in range(len(frames))]
    plan = pack(replace(model.method.packing_rules(), frame_tokens=frame_tokens), stills, frames, cache := DividCache())
    context = ForwardContext(plan=plan, keyframes=Keyframes(tables=model.model.no_keyframes()))
    model.model(model.model.embed(plan, frames.features), context)
    context.commit(cache, len(tokens))
    return cache


def _only_text_is_read(batch: Batch, sequences: list[Sequence]) -> bool:
    has_text = all(len(sequence.tokens) > sequence.prefix_tokens for sequence in sequences)
    return batch.logits_to_keep == 1 and batch.labels is None and has_text and any(s.frames for s in sequences)
