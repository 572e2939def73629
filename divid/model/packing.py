"""Packs a batch's sequences into one run of tokens, and plans a pass of the decoder. Nothing here runs a network.

Each distinct new video comes first, with its lead. Then comes each sequence's text, cut into one `Segment` a turn.
"""

from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divid.model.backbones.language import check_length
from divid.model.batch import IGNORED, Sequence, turns_of
from divid.model.config import DividConfig
from divid.model.frames import Frames
from divid.model.geometry import FrameTokens, Framing, Indices, to_device
from divid.model.key_tokens import JointKeyTokens, JointPrompt, KeyTokens
from divid.model.kv_cache import Block, CachedSequence, DividCache, KVCache, Prefix
from divid.ops.layout import Layout, Segment

_ROOM_TO_GROW = 64  # Slots. A block that fills up doubles, which moves only its own text.


@dataclass(frozen=True, kw_only=True)
class PackingRules:
    """What a pass asks of the planner."""

    config: DividConfig
    frame_tokens: FrameTokens
    top_k: int = 0  # keyframes a turn
    neutral: abc.Sequence[int] = ()  # a question to put to each new video, for others to be compared with
    coarse: bool = False  # whether the frames are those of the temporal branch
    votes_only: bool = False  # whether the text attends to the temporal branch alone, for its frame scores


class Turn(NamedTuple):
    """Where one new turn lies in the operators' inputs and outputs."""

    sequence: int
    segment: int
    frames: range
    keyframes: slice
    voters: slice


@dataclass(frozen=True, kw_only=True)
class VideoPlan:
    """The new videos' part of a pass."""

    tokens: int  # of all together, with their leads
    lengths: tuple[int, ...]
    bounds: Tensor  # int32: 0, and the running sum of `lengths`
    frame_tokens: FrameTokens
    framings: dict[range, Framing]
    frame_places: Tensor  # the packed tokens that come from frames
    frame_sources: Tensor  # their places in the table of `FrameTokens.sources`
    coarse: bool
    stills: bool  # whether the frames lie in leads, where every question sees them whole
    are_read: bool  # whether anyone reads their output from the last layer

    @cached_property
    def as_text(self) -> Layout:
        """With which `dual_attention` is plain causal attention within each video."""
        runs = (range(*ends) for ends in pairwise(accumulate(self.lengths, initial=0)))
        return Layout(Segment(text=run, queries=len(run)) for run in runs)


@dataclass(frozen=True, kw_only=True)
class SelectionPlan:
    """How the new turns choose their keyframes."""

    turns: tuple[Turn, ...]
    keyframes: int  # of all turns together
    frame_ranges: Tensor  # [segments, 2]: first frame and number of frames
    shortlist: Tensor | None  # bool [segments, most frames]: the frames that may be chosen, if not all
    key_positions: Tensor
    key_picks: Tensor | None  # as in `KeyTokens` and `JointKeyTokens`
    frame_starts: Tensor | None  # as in `JointKeyTokens`
    kept_keys: Tensor | None  # the tokens of the cache's keyframes that are still in use
    video_of_segment: Tensor
    neutral_segments: int  # so many last segments put the neutral question to each new video


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that the layers need to know of one pass. It is made once, on the host, and does not change."""

    tokens: Tensor
    positions: Tensor  # [tokens], or [tokens, 3] with a new video on three axes
    slots: Tensor  # where each token goes in the KV cache
    frame_of_row: Tensor
    videos: VideoPlan
    layout: Layout | None  # None where there is no text
    selection: SelectionPlan | None  # None where all tokens keep the keyframes that the cache holds
    votes_only: bool
    outputs: Tensor  # the last layer's tokens that need logits: first those that predict `labels`, then the others
    labels: Tensor
    kv: KVCache | None
    sequences: tuple[CachedSequence, ...]  # as they are after the pass
    notes: tuple[dict[Any, Any], ...]  # each segment's `CachedSequence.notes`


@torch.compiler.disable
def pack(
    rules: PackingRules,
    sequences: abc.Sequence[Sequence],
    frames: Frames,
    cache: DividCache | None,
    *,
    shortlists: abc.Sequence[list[int]] = (),
    joint: abc.Sequence[JointPrompt] = (),
    logit_columns: Indices | None = None,
    decoding: bool = False,
) -> Plan:
    """Plan one pass, and find room for its tokens in the KV cache.

    Args:
        shortlists: For each new turn, the frames among which it chooses.
        joint: For each new turn, its shortlist's prompt, in a model with joint keyframes.
        logit_columns: The columns of the padded batch whose logits are wanted. None for a pass that gives no logits.
        decoding: Whether the layout can advance, token by token, until some sequence's block is full.
    """
    send = partial(to_device, device=frames.device)
    videos = _Videos(rules, sequences, len(frames))
    tokens = [sequence.tokens[sequence.prefix_tokens :] for sequence in sequences]
    voters = [sequence.voters[sequence.prefix_tokens :] for sequence in sequences]
    kv = None if cache is None else cache.kv
    if cache is not None and kv is not None:
        cache.flush()
        before = list(cache.sequences)
    else:
        before = [CachedSequence(prefix=prefix) for prefix in videos.prefix_of]
        kv = None if cache is None else KVCache(send(videos.frame_of_row, dtype=torch.int32), frames, cache.spare_slots)

    asked_neutrally = [prefix for prefix in videos.prefixes if prefix.frames and rules.neutral]
    for prefix in asked_neutrally:
        before.append(CachedSequence(prefix=prefix))
        tokens.append(np.array(rules.neutral))
        voters.append(np.ones(len(rules.neutral), bool))

    # The first text always selects, on no frames if need be, so that every module has a gradient on every rank.
    selects = cache is None or not cache.keyframes or any(votes.any() for votes in voters)
    before, kept_keys = _keep_keys(before, voters) if selects else (before, [])
    before = _make_room(kv, videos.length, before, [len(votes) for votes in voters])
    keys = JointKeyTokens(joint, len(frames)) if joint else KeyTokens(rules.config.keyframe_grid**2)
    text = _Text(rules, keys, sum(map(len, kept_keys)))
    after = [text.add(index, *pair) for index, pair in enumerate(zip(before, voters, strict=True))]

    text_bounds = pairwise(accumulate(map(len, tokens), initial=videos.length))
    places = [np.r_[p.lead.start : p.video.stop, a:b] for p, (a, b) in zip(videos.prefix_of, text_bounds, strict=False)]
    outputs, labels = _outputs(sequences, places, logit_columns)
    videos_are_read = bool((outputs < videos.length).any())
    reserve = min(len(sequence.block.slots) - sequence.text_tokens for sequence in after) if decoding else 0
    no_frames = np.full(text.length, -1)
    return Plan(
        tokens=send([*videos.tokens, *tokens]),
        positions=send([*videos.positions, *text.positions]),
        slots=send([np.arange(videos.length), *text.slots]),
        frame_of_row=send([*videos.frame_of_row, no_frames], dtype=torch.int32) if kv is None else kv.frame_of_row,
        videos=videos.plan(frames.device, videos_are_read),
        layout=Layout(text.segments, frames.device, reserve) if text.segments else None,
        selection=text.plan(frames.device, shortlists, kept_keys, len(asked_neutrally)) if selects else None,
        votes_only=rules.votes_only,
        outputs=send([outputs if videos_are_read else outputs - videos.length]),
        labels=send([labels]),
        kv=kv,
        sequences=tuple(after[: len(sequences)]),
        notes=tuple(text.notes),
    )


def prefix_of(rules: PackingRules, video: Sequence) -> Prefix:
    """Where a video lies in a KV cache of its own."""
    return _Videos(rules, [video], len(video.frames)).prefix_of[0]


class _Videos:
    """The leads and videos of a batch. Sequences that have the same ones share them."""

    def __init__(self, rules: PackingRules, sequences: abc.Sequence[Sequence], frames: int) -> None:
        self._rules, self._frames = rules, frames
        self._known: dict[object, Prefix] = {}
        self._frame_places, self._frame_sources = list[Indices](), list[Indices]()
        self._framings = {sequence.frames: sequence.framing for sequence in sequences if sequence.frames}
        self.length = 0
        self.tokens, self.positions, self.frame_of_row = list[Indices](), list[Indices](), list[Indices]()
        self.prefix_of = [self._add(index, s) if s.frames else Prefix() for index, s in enumerate(sequences)]
        self.prefixes = list(self._known.values())

    def plan(self, device: torch.device, are_read: bool) -> VideoPlan:
        lengths = tuple(prefix.length for prefix in self.prefixes)
        return VideoPlan(
            tokens=self.length,
            lengths=lengths,
            bounds=to_device([np.cumsum([0, *lengths])], device, torch.int32),
            frame_tokens=self._rules.frame_tokens,
            framings=self._framings,
            frame_places=to_device(self._frame_places, device),
            frame_sources=to_device(self._frame_sources, device),
            coarse=self._rules.coarse,
            stills=any(not prefix.video for prefix in self.prefixes),
            are_read=are_read,
        )

    def _add(self, index: int, sequence: Sequence) -> Prefix:
        if (key := sequence.video_key) in self._known:
            return self._known[key]
        tokens, frame_tokens, framing = sequence.video().tokens, self._rules.frame_tokens, sequence.framing
        # Frames lie in the video's range. Where that is empty they lie in the lead, and both branches see them.
        first, frames = (sequence.lead_tokens, sequence.frames) if sequence.video_tokens else (0, range(0))
        places = first + np.flatnonzero(tokens[first:] == self._rules.config.frame_token_id)
        sources = frame_tokens.sources(sequence.frames, self._frames, framing)
        if len(places) != len(sources):
            raise ValueError(
                f"sequence {index} has {len(places)} frame tokens where this model needs {len(sources)} for "
                f"{len(sequence.frames)} frames; call processor.match(model.config) after changing the model's settings"
            )
        owners = np.repeat(sequence.frames, framing.tokens(frame_tokens.per_frame))
        frame_of_row = np.full(len(tokens), -1)
        frame_of_row[places[: len(owners)]] = owners
        placement, start = framing.place(len(tokens), places, frame_tokens), self.length
        self.length += len(tokens)
        self.tokens.append(tokens)
        self.positions.append(placement.positions)
        self.frame_of_row.append(frame_of_row)
        self._frame_places.append(start + places)
        self._frame_sources.append(sources)
        # Joint keyframes bring a lead of their own, so then this one belongs to the temporal branch.
        shared = 0 if self._rules.config.joint_keyframes and frames else sequence.lead_tokens
        self._known[key] = Prefix(
            lead=range(start, start + shared),
            video=range(start + shared, self.length),
            frames=frames,
            index=len(self._known),
            framing=framing,
            text_start=placement.text_start,
            keyframe_positions=placement.keyframes,
        )
        return self._known[key]


class _Text:
    """The text of a batch, cut into segments at the start of each turn."""

    def __init__(self, rules: PackingRules, keys: KeyTokens, kept_keys: int) -> None:
        self._rules, self._keys, self._kept_keys = rules, keys, kept_keys
        self._turns, self._video_of_segment = list[Turn](), list[int]()
        self.length = 0
        self.segments, self.notes = list[Segment](), list[dict[Any, Any]]()
        self.positions, self.slots = list[Indices](), list[Indices]()

    def add(self, index: int, before: CachedSequence, voters: NDArray[np.bool_]) -> CachedSequence:
        """Add one sequence's new tokens, and return the sequence as it is after them."""
        _check_text(self._rules.config, index, before, voters)
        self.positions.append(before.prefix.text_start + before.text_tokens + np.arange(len(voters)))
        self.slots.append(before.text.stop + np.arange(len(voters)))
        now = before
        for tokens, voting in turns_of(voters):
            now = replace(now, text_tokens=now.text_tokens + tokens, voting=voting == tokens)
            prefix, frames = now.prefix, now.prefix.frames if voting else range(0)
            if frames:
                now = replace(now, keys=self._start_turn(index, prefix, voting), notes={})
            ranges = {"lead": prefix.lead, "video": prefix.video, "text": now.text, "keys": now.keys, "frames": frames}
            self.segments.append(Segment(**ranges, queries=tokens, voters=voting if frames else 0))
            self._video_of_segment.append(prefix.index)
            self.notes.append(now.notes)
            self.length += tokens
        return now

    def plan(
        self, device: torch.device, shortlists: abc.Sequence[list[int]], kept_keys: list[Indices], neutral: int
    ) -> SelectionPlan:
        turns, allowed = self._turns[: len(self._turns) - neutral], None
        if shortlists:
            allowed = np.zeros((len(self.segments), max(len(turn.frames) for turn in turns)), bool)
            for turn, shortlist in zip(turns, shortlists, strict=True):
                allowed[turn.segment, np.subtract(shortlist, turn.frames.start)] = True
        frame_ranges = to_device([(s.frames.start, len(s.frames)) for s in self.segments], device)
        return SelectionPlan(
            turns=tuple(turns),
            keyframes=self._keys.keyframes,
            frame_ranges=frame_ranges.view(len(self.segments), 2),
            shortlist=None if allowed is None else torch.from_numpy(allowed).to(device, non_blocking=True),
            key_positions=to_device(self._keys.positions, device),
            key_picks=to_device(self._keys.picks, device) if self._keys.picks else None,
            frame_starts=to_device(self._keys.frame_starts, device)
            if self._keys.picks and self._keys.frame_starts
            else None,
            kept_keys=to_device(kept_keys, device) if self._kept_keys else None,
            video_of_segment=to_device([self._video_of_segment], device),
            neutral_segments=neutral,
        )

    def _start_turn(self, index: int, prefix: Prefix, voters: int) -> range:
        """Make room for a new turn's keyframes, and return their tokens."""
        first, count = self._keys.keyframes, min(self._rules.top_k, len(prefix.frames))
        chosen, voting = slice(first, first + count), slice(self.length, self.length + voters)
        self._turns.append(Turn(index, len(self.segments), prefix.frames, chosen, voting))
        tokens = self._keys.add(prefix, count)
        return range(self._kept_keys + tokens.start, self._kept_keys + tokens.stop)


def _check_text(config: DividConfig, index: int, before: CachedSequence, voters: NDArray[np.bool_]) -> None:
    check_length(config.text_config, before.length + len(voters))
    if not before.prefix.frames or not len(voters):
        return
    if not before.text_tokens and not voters[0]:
        raise ValueError(
            f"the text after the video of sequence {index} does not start with a voter; "
            "pass the processor's voter_mask, which marks the prompt tokens that choose the keyframes"
        )
    if before.voting and voters[0]:
        raise ValueError(
            f"voter_mask of sequence {index} continues a run of voters from the last call; "
            "a prompt must arrive in one call, so do not prefill it in chunks"
        )


def _make_room(kv: KVCache | None, start: int, before: list[CachedSequence], new: list[int]) -> list[CachedSequence]:
    """The sequences, each in a block that holds its `new` tokens. With no KV cache, blocks are the packed tokens."""
    if kv is None:
        bounds = pairwise(accumulate(new, initial=start))
        return [replace(s, block=Block(range(*ends))) for s, ends in zip(before, bounds, strict=True)]
    needs = {i: s.text_tokens + new[i] for i, s in enumerate(before) if s.text_tokens + new[i] > len(s.block.slots)}
    blocks = kv.lend([max(need + _ROOM_TO_GROW, 2 * len(before[i].block.slots)) for i, need in needs.items()])
    kv.copy([before[i].text for i in needs], blocks)
    moved = dict(zip(needs, blocks, strict=True))
    return [replace(s, block=moved.get(i, s.block)) for i, s in enumerate(before)]


def _keep_keys(
    before: list[CachedSequence], voters: list[NDArray[np.bool_]]
) -> tuple[list[CachedSequence], list[Indices]]:
    """Renumber the cached keyframes that are still in use, dropping those of turns that have ended."""
    kept, tokens, start = [], [], 0
    for sequence, votes in zip(before, voters, strict=True):
        keys = range(0) if len(votes) and votes[0] else sequence.keys
        kept.append(replace(sequence, keys=range(start, start + len(keys))))
        tokens.append(np.arange(keys.start, keys.stop))
        start += len(keys)
    return kept, tokens


def _outputs(
    sequences: abc.Sequence[Sequence], places: list[Indices], columns: Indices | None
) -> tuple[Indices, Indices]:
    """The packed tokens that need logits, and the labels. The head costs as much as several layers, so it gets no more.

    A padding column stands for the last token before it, so that either side may be padded.
    """
    predictors, labels, returned = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], []
    for index, (sequence, own) in enumerate(zip(sequences, places, strict=True)):
        if columns is None:
            break
        if sequence.labels is not None:
            labelled = np.flatnonzero(sequence.labels[1:] != IGNORED)
            predictors.append(own[labelled])
            labels.append(sequence.labels[1:][labelled])
        if not len(own):
            raise ValueError(f"attention_mask leaves sequence {index} no token")
        returned.append(own[np.maximum(np.searchsorted(sequence.columns, columns, side="right") - 1, 0)])
    return np.concatenate(predictors + returned), np.concatenate(labels)
