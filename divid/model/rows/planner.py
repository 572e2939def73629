"""Turns a batch's pieces, and what the cache holds, into packed rows and their plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from divid.model.backbones.language import check_length
from divid.model.config import DividConfig
from divid.model.rows.batch import Piece
from divid.model.rows.cache import Conversation, DividCache, Prefix
from divid.model.rows.frames import Frames, Indices, VideoRows
from divid.model.rows.grids import Grid, rows_used
from divid.model.rows.keys import Keys
from divid.model.rows.plan import Evidence, Plan, Turn
from divid.model.rows.positions import joined, place
from divid.model.rows.projecting import Projecting
from divid.model.rows.store import Block, RowStore
from divid.ops.layout import Layout, Segment

_ROOM_TO_GROW = 64  # Rows. A block that fills up doubles, which moves only its own text.


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a method asks of the planner."""

    config: DividConfig
    geometry: VideoRows
    top_k: int  # keyframes a turn
    probe: Sequence[int] = ()  # a question that each new video is asked, for the selection to compare others with


@dataclass(frozen=True, kw_only=True)
class Packed:
    """One call's rows, and the conversations as they will be after it."""

    plan: Plan
    tokens: Tensor  # [rows]
    geometry: VideoRows
    grids: dict[range, Grid]  # of the new videos whose frames keep their aspect
    frame_sources: Tensor  # for the plan's `frame_rows`, their places in the table of `VideoRows.sources`
    rows_of: list[Indices]  # for each piece, the row of each token
    conversations: list[Conversation]

    def commit(self, cache: DividCache, columns: int) -> None:
        """Record a call that has succeeded. One that fails leaves the cache as it was."""
        cache.store, cache.conversations, cache.decoding = self.plan.store, self.conversations, None
        cache.columns += columns
        if self.plan.selects:
            cache.keyframes = self.plan.new_keyframes


class _Videos:
    """The lead and video rows of a batch. Sequences with the same ones share them."""

    def __init__(self, rules: Rules, pieces: Sequence[Piece], frames: int) -> None:
        self._rules, self._frames = rules, frames
        self._known: dict[object, Prefix] = {}
        self.rows = 0
        self.tokens: list[Indices] = []
        self.positions: list[Indices] = []
        self.frame_of_row: list[Indices] = []
        self.frame_rows: list[Indices] = []
        self.frame_sources: list[Indices] = []
        self.prefix_of = [self._add(index, piece) if piece.frames else Prefix() for index, piece in enumerate(pieces)]
        self.prefixes = list(self._known.values())

    def _add(self, sequence: int, piece: Piece) -> Prefix:
        tokens, key = piece.tokens[: piece.prefix_rows], piece.video_key
        if key in self._known:
            return self._known[key]
        # Frames lie in the video's rows. With none of those they lie in the lead, and both branches see them.
        first, frames = (piece.lead_rows, piece.frames) if piece.video_rows else (0, range(0))
        places = first + np.flatnonzero(tokens[first:] == self._rules.config.frame_token_id)
        geometry, framing = self._rules.geometry, piece.framing
        sources = geometry.sources(piece.frames, self._frames, framing)
        if len(places) != len(sources):
            raise ValueError(
                f"sequence {sequence} has {len(places)} frame tokens where this model needs {len(sources)} for "
                f"{len(piece.frames)} frames; call processor.match(model.config) after changing the model's settings"
            )
        owners = np.repeat(piece.frames, rows_used(framing, geometry.per_frame))
        frame_of_row = np.full(len(tokens), -1)
        frame_of_row[places[: len(owners)]] = owners
        self.tokens.append(tokens)
        positions, placement = np.arange(len(tokens)), None
        if framing is not None:
            positions, placement = place(len(tokens), places, framing, geometry)
        self.positions.append(positions)
        self.frame_of_row.append(frame_of_row)
        self.frame_rows.append(self.rows + places)
        self.frame_sources.append(sources)
        lead = range(self.rows, self.rows + piece.lead_rows)
        self.rows += len(tokens)
        video = range(lead.stop, self.rows)
        prefix = Prefix(lead=lead, video=video, frames=frames, index=len(self._known), placement=placement)
        self._known[key] = prefix
        return prefix


def prefix_of(rules: Rules, video: Piece) -> Prefix:
    """Where a video lies in a store of its own."""
    return _Videos(rules, [video], len(video.frames)).prefix_of[0]


class _Text:
    """The text rows of a batch, cut into segments at the start of each turn."""

    def __init__(self, rules: Rules, kept_keys: int) -> None:
        self._rules, self._kept_keys = rules, kept_keys
        self.rows, self.keys = 0, Keys(rules.config.keyframe_grid**2)
        self.segments: list[Segment] = []
        self.prefix_of_segment: list[int] = []
        self.notes: list[dict[Any, Any]] = []
        self.turns: list[tuple[int, Turn]] = []
        self.positions: list[Indices] = []
        self.slots: list[Indices] = []

    def add(self, sequence: int, before: Conversation, voters: NDArray[np.bool_]) -> Conversation:
        """Add one sequence's new rows, and return its conversation as it is after them."""
        _check_text(self._rules.config, sequence, before, voters)
        self.positions.append(before.prefix.text_start + before.text_rows + np.arange(len(voters)))
        self.slots.append(before.text.stop + np.arange(len(voters)))
        now = before
        for rows, voting in turns_of(voters):
            now = replace(now, text_rows=now.text_rows + rows, voting=voting == rows)
            prefix, frames = now.prefix, now.prefix.frames if voting else range(0)
            if frames:
                now = replace(now, keys=self._choose(sequence, prefix, voting), notes={})
            ranges = {"lead": prefix.lead, "video": prefix.video, "text": now.text, "keys": now.keys, "frames": frames}
            self.segments.append(Segment(**ranges, queries=rows, voters=voting if frames else 0))
            self.prefix_of_segment.append(prefix.index)
            self.notes.append(now.notes)
            self.rows += rows
        return now

    def _choose(self, sequence: int, prefix: Prefix, voters: int) -> range:
        """Make room for a new turn's keyframes."""
        first, count = self.keys.keyframes, min(self._rules.top_k, len(prefix.frames))
        chosen, voting = slice(first, first + count), slice(self.rows, self.rows + voters)
        self.turns.append((sequence, Turn(len(self.segments), prefix.frames, chosen, voting)))
        rows = self.keys.add(prefix, count)
        return range(self._kept_keys + rows.start, self._kept_keys + rows.stop)


def turns_of(voters: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The rows and the voters of each turn. Rows before the first run of voters come first, with none."""
    starts = 1 + np.flatnonzero(voters[1:] & ~voters[:-1])
    for start, stop in pairwise([0, *starts.tolist(), len(voters)]):
        if stop > start:
            yield stop - start, int(voters[start:stop].sum())


def _check_text(config: DividConfig, sequence: int, before: Conversation, voters: NDArray[np.bool_]) -> None:
    check_length(config.text_config, before.length + len(voters))
    if not before.prefix.frames or not len(voters):
        return
    if not before.text_rows and not voters[0]:
        raise ValueError(
            f"the text after the video of sequence {sequence} does not start with a voter; "
            "pass the processor's voter_mask, which marks the prompt tokens that choose the keyframes"
        )
    if before.voting and voters[0]:
        raise ValueError(
            f"voter_mask of sequence {sequence} continues a run of voters from the last call; "
            "a prompt must arrive in one call, so do not prefill it in chunks"
        )


def _make_room(store: RowStore | None, start: int, before: list[Conversation], rows: list[int]) -> list[Conversation]:
    """The conversations, each in a block that holds its new rows. With no store, blocks are the packed rows."""
    if store is None:
        bounds = pairwise(accumulate(rows, initial=start))
        return [replace(c, block=Block(range(*ends))) for c, ends in zip(before, bounds, strict=True)]
    needs = {i: c.text_rows + rows[i] for i, c in enumerate(before) if c.text_rows + rows[i] > len(c.block.rows)}
    blocks = store.lend([max(need + _ROOM_TO_GROW, 2 * len(before[i].block.rows)) for i, need in needs.items()])
    store.copy([before[i].text for i in needs], blocks)
    moved = dict(zip(needs, blocks, strict=True))
    return [replace(c, block=moved.get(i, c.block)) for i, c in enumerate(before)]


def _keep_keys(before: list[Conversation], voters: list[NDArray[np.bool_]]) -> tuple[list[Conversation], list[Indices]]:
    """Renumber the cached keyframes that are still in use, dropping those of turns that have ended."""
    kept, rows, start = [], [], 0
    for conversation, votes in zip(before, voters, strict=True):
        keys = range(0) if len(votes) and votes[0] else conversation.keys
        kept.append(replace(conversation, keys=range(start, start + len(keys))))
        rows.append(np.arange(keys.start, keys.stop))
        start += len(keys)
    return kept, rows


def pack(
    rules: Rules,
    pieces: Sequence[Piece],
    frames: Frames,
    cache: DividCache | None,
    evidence: Evidence | None = None,
    *,
    decoding: bool = False,
) -> Packed:
    """Plan one call. `decoding` makes a plan that can advance until some sequence's block is full."""

    def on_device(parts: Sequence[ArrayLike], dtype: torch.dtype = torch.int64) -> Tensor:
        return (
            torch.from_numpy(joined([np.asarray(part, np.int64) for part in parts]))
            .to(dtype)
            .to(frames.device, non_blocking=True)
        )

    if cache is not None:
        cache._settle()
    videos = _Videos(rules, pieces, len(frames))
    tokens = [piece.tokens[piece.prefix_rows :] for piece in pieces]
    voters = [piece.voters[piece.prefix_rows :] for piece in pieces]
    if cache is None or cache.store is None:
        before = [Conversation(prefix=prefix) for prefix in videos.prefix_of]
        frame_of_row = on_device(videos.frame_of_row, torch.int32)
        store = None if cache is None else RowStore(frame_of_row, frames, cache.spare_rows)
    else:
        before, store = list(cache.conversations), cache.store

    probed = [prefix for prefix in videos.prefixes if prefix.frames and rules.probe]
    for prefix in probed:
        before.append(Conversation(prefix=prefix))
        tokens.append(np.array(rules.probe))
        voters.append(np.ones(len(rules.probe), bool))

    # The first text always selects, on no frames if need be, so that every module has a gradient on every rank.
    selects = cache is None or not cache.keyframes or any(votes.any() for votes in voters)
    before, kept_keys = _keep_keys(before, voters) if selects else (before, [])
    before = _make_room(store, videos.rows, before, [len(votes) for votes in voters])
    text = _Text(rules, sum(map(len, kept_keys)))
    after = [text.add(index, *sequence) for index, sequence in enumerate(zip(before, voters, strict=True))]
    if store is None:
        frame_of_row = on_device([*videos.frame_of_row, np.full(text.rows, -1)], torch.int32)

    lengths = tuple(prefix.length for prefix in videos.prefixes)
    turns = [(sequence, turn) for sequence, turn in text.turns if sequence < len(pieces)]
    if evidence is not None and turns:
        evidence.sequences = [sequence for sequence, _ in turns]
    reserve = min(len(c.block.rows) - c.text_rows for c in after) if decoding else 0
    plan = Plan(
        positions=on_device([*videos.positions, *text.positions]),
        video_lengths=lengths,
        video_bounds=on_device([np.cumsum([0, *lengths])], torch.int32),
        video_rows=videos.rows,
        layout=Layout(text.segments, frames.device, reserve) if text.segments else None,
        notes=tuple(text.notes),
        stills=any(not prefix.video for prefix in videos.prefixes),
        frame_of_row=frame_of_row if store is None else store.frame_of_row,
        frame_rows=on_device(videos.frame_rows),
        selects=selects,
        projecting=Projecting(candidates=range(len(frames)), all_first=text.keys.keyframes > len(frames)),
        keyframe_positions=on_device(text.keys.positions),
        key_picks=on_device(text.keys.picks) if text.keys.picks else None,
        frame_ranges=on_device([(s.frames.start, len(s.frames)) for s in text.segments]).view(len(text.segments), 2),
        prefix_of_segment=on_device([np.array(text.prefix_of_segment, np.int64)]),
        probe_segments=len(probed),
        probe_scores={} if store is None else store.probe_scores,
        store=store,
        slots=on_device([np.arange(videos.rows), *text.slots]),
        old_keyframes={} if cache is None else cache.keyframes,
        kept_keys=on_device(kept_keys) if any(map(len, kept_keys)) else None,
        evidence=evidence if turns else None,
        turns=tuple(turn for _, turn in turns),
    )
    text_bounds = pairwise(accumulate(map(len, tokens), initial=videos.rows))
    return Packed(
        plan=plan,
        tokens=on_device([*videos.tokens, *tokens]),
        geometry=rules.geometry,
        grids={piece.frames: piece.framing.grid for piece in pieces if piece.framing},
        frame_sources=on_device(videos.frame_sources),
        rows_of=[
            np.r_[p.lead.start : p.video.stop, slice(*ends)]
            for p, ends in zip(videos.prefix_of, text_bounds, strict=False)
        ],
        conversations=after[: len(pieces)],
    )
