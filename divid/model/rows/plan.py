"""One call's plan: made once on the host, then read by every layer, which may leave evidence in it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from divid.model.rows.positions import Angles, Rotary
from divid.model.rows.projecting import Projecting
from divid.model.rows.store import KeyValues, RowStore
from divid.ops.fused import rotate_and_store
from divid.ops.layout import Layout


@dataclass
class Evidence:
    """Pass one to `forward` or `generate` as `evidence=`; the call that starts turns fills it in.

    The lists have one entry a turn, in the order of the batch. The dictionaries are by layer.

    Attributes:
        sequences: Which sequence of the batch each turn belongs to.
        scores: Each turn's attention on each frame of its video.
        keyframes: The frames that each turn chose, counted from its video's first.
        spatial_gates: The spatial branch's weight for each of a turn's voters.
    """

    sequences: list[int] = field(default_factory=list)
    scores: dict[int, list[Tensor]] = field(default_factory=dict)
    keyframes: dict[int, list[Tensor]] = field(default_factory=dict)
    spatial_gates: dict[int, list[Tensor]] = field(default_factory=dict)


class Turn(NamedTuple):
    """Where one turn lies in the operators' inputs and outputs."""

    segment: int
    frames: range
    keyframes: slice
    voters: slice


@dataclass(kw_only=True)
class Plan:
    """Rows are packed: each new video's lead and rows, then each sequence's text."""

    positions: Tensor  # [rows], or [rows, 3] with a new video on three axes
    video_lengths: tuple[int, ...]  # of each new video, with its lead
    video_bounds: Tensor  # int32 [videos + 1]
    video_rows: int
    video_output: bool = False  # whether anyone reads the last layer's video rows
    layout: Layout | None  # None where there is no text
    notes: tuple[dict[Any, Any], ...] = ()  # for each segment, what layers keep for as long as its turn lasts
    stills: bool = False  # whether the new frames lie in leads, where every question sees them whole
    frame_of_row: Tensor
    frame_rows: Tensor  # the rows that come from frames
    deeper: tuple[Tensor, ...] = ()  # what is added to those after each of the first layers

    selects: bool  # whether keyframes are chosen in this call
    projecting: Projecting
    shortlist: Tensor | None = None  # bool [segments, most frames]: the frames that may be chosen, if not all
    votes: dict[int, Tensor] | None = None  # if the text only scouts: where each layer leaves its scores
    keyframe_rows: Tensor | None = None  # in the keyframes' own pass, [frames, patches]: whose K and V to return
    keyframe_positions: Tensor
    key_picks: Tensor | None = None  # [rows, 3], as in `Keys`
    frame_ranges: Tensor  # [segments, 2]: first frame and number of frames
    prefix_of_segment: Tensor  # [segments]
    probe_segments: int = 0  # the last segments put the rules' probe to each new video
    probe_scores: dict[int, Tensor] = field(default_factory=dict)  # by layer: [videos, most frames]

    # With a cache.
    store: RowStore | None = None
    slots: Tensor  # [rows]: where each goes in the store
    old_keyframes: dict[int, KeyValues] = field(default_factory=dict)
    kept_keys: Tensor | None = None  # rows of the old keyframes that are still in use
    new_keyframes: dict[int, KeyValues] = field(default_factory=dict)

    evidence: Evidence | None = None
    turns: tuple[Turn, ...] = ()

    def remember(self, name: str, k: Tensor, v: Tensor) -> KeyValues:
        """All rows that the layout refers to, given this call's."""
        return (k, v) if self.store is None else self.store.write(name, self.slots, k, v)

    def rotate_and_remember(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, angles: Angles
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated `q`, and `remember` of the rotated `k`: in one launch, where no gradient is wanted."""
        if self.store is None or torch.is_grad_enabled():
            return angles.rotate(q), *self.remember(name, angles.rotate(k), v)
        all_k, all_v = self.store.rows_for(name, v)
        return rotate_and_store(q, k, v, *angles, self.slots, all_k, all_v), all_k, all_v

    def deepen(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's output, with the tower's features for that layer where the backbone has any."""
        if layer >= len(self.deeper):
            return hidden
        return hidden.index_add(0, self.frame_rows.to(hidden.device), self.deeper[layer].to(hidden))

    def key_rows(self, keyframes: Tensor, indices: Tensor, rotary: Rotary) -> tuple[Tensor, Angles]:
        """The rows in use of the frames `indices`, which are [keyframes, patches, width], and their angles."""
        if self.key_picks is None:
            return keyframes.flatten(0, 1), rotary.keyframes
        keyframe, patch, in_table = self.key_picks.unbind(1)
        places = in_table + indices[keyframe] * keyframes.shape[1]
        rows = keyframes.flatten(0, 1).index_select(0, keyframe * keyframes.shape[1] + patch)
        return rows, Angles(*(table[places] for table in rotary.keyframes))

    def remember_keyframes(self, layer: int, key_k: Tensor, key_v: Tensor) -> KeyValues:
        """All keyframe rows that the layout refers to, given those just chosen."""
        if self.kept_keys is not None:
            old_k, old_v = self.old_keyframes[layer]
            key_k, key_v = torch.cat([old_k[self.kept_keys], key_k]), torch.cat([old_v[self.kept_keys], key_v])
        if self.store is not None:
            self.new_keyframes[layer] = key_k, key_v
        return key_k, key_v

    def shortlisted(self, priority: Tensor) -> Tensor:
        """The frames' priorities, with NaN, which ranks last, on those that may not be chosen."""
        if self.shortlist is None:
            return priority
        return priority.nan_to_num(-torch.inf).where(self.shortlist, torch.nan)

    def record_choice(self, layer: int, scores: Tensor, indices: Tensor) -> None:
        if self.evidence is not None:
            self.evidence.scores[layer] = [scores[turn.segment, : len(turn.frames)] for turn in self.turns]
            chosen = [(indices[turn.keyframes], turn.frames.start) for turn in self.turns]
            self.evidence.keyframes[layer] = [frames - first if first else frames for frames, first in chosen]

    def record_gates(self, layer: int, router_logits: Tensor) -> None:
        """`router_logits` is [queries, 2], or [queries, heads, 2]."""
        if self.evidence is not None:
            gates = router_logits.detach().softmax(-1, dtype=torch.float32)[..., 1]
            gates = gates.mean(1) if gates.ndim > 1 else gates
            self.evidence.spatial_gates[layer] = [gates[turn.voters] for turn in self.turns]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The plan for a layer on another device. Accelerate calls this under a `device_map`."""
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        return replace(self, **{name: x.to(device) for name, x in values if isinstance(x, Tensor | Layout)})  # type: ignore[arg-type]
