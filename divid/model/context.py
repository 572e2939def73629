"""What a layer gets beside its input: the frozen plan, the rotary angles, and where to leave what it computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from divid.model.backbones.language import position_axes
from divid.model.batch import Text
from divid.model.frames import FrameCache
from divid.model.key_tokens import JointPrompt
from divid.model.kv_cache import DividCache, KeyValues
from divid.model.packing import Plan, SelectionPlan
from divid.ops.fused import rotate, rotate_and_store
from divid.ops.layout import Layout

Choose = Callable[[Tensor], tuple[Tensor, Tensor]]  # from a tensor [frames, ...] to the chosen indices and their parts
Project = Callable[[Tensor], Tensor]

_FRAMES_PER_GPU_CHUNK = 32


@dataclass
class Evidence:
    """Pass one to `forward` or `generate` as `evidence=`; the call that starts turns fills it in.

    The lists have one entry a turn, in the order of the batch. The dictionaries are by layer.

    Attributes:
        sequences: Which sequence of the batch each turn belongs to.
        scores: Each turn's attention on each frame of its video.
        keyframes: The frames that each turn chose, counted from its video's first.
        spatial_gates: The spatial branch's weight for each of a turn's voters.
        chances: With a trained vote, its probability that each frame decides the turn's question.
    """

    sequences: list[int] = field(default_factory=list)
    scores: dict[int, list[Tensor]] = field(default_factory=dict)
    keyframes: dict[int, list[Tensor]] = field(default_factory=dict)
    spatial_gates: dict[int, list[Tensor]] = field(default_factory=dict)
    chances: list[Tensor] = field(default_factory=list)


class Angles(NamedTuple):
    """The cosine and sine of some tokens' positions, each [tokens, head_dim]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, embedding: nn.Module, like: Tensor) -> "Angles":
        """Ask the backbone's own rotary `embedding`, for angles in the dtype of `like`."""
        if positions.ndim == 1:
            return cls(*(table[0] for table in embedding(like, positions[None])))
        tables = embedding(like, positions.T)
        axes = torch.tensor(position_axes(embedding.config)).to(tables[0].device, non_blocking=True)
        return cls(*(table.gather(0, axes.expand_as(table[:1]))[0] for table in tables))

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate [tokens, heads, head_dim]. With fewer tokens than positions, they are the last ones."""
        first = self.cos.shape[0] - x.shape[0]
        return rotate(x, self.cos[first:], self.sin[first:])


class Rotary(NamedTuple):
    """The angles of a pass's tokens, and of the keyframes that it may choose. Every layer uses the same."""

    tokens: Angles
    keyframes: Angles


@dataclass(frozen=True, kw_only=True)
class Keyframes:
    """The frames in full that a pass may choose from. Before rotation, their K and V depend only on layer and frame.

    Attributes:
        tables: For each layer, [frames, patches, width]: contextual K and V side by side, or the projector's input.
        candidates: The frames that are there.
        projected: The caches of the layers that keep their projections for further questions.
        joint: Each new turn's prompt of joint keyframes. A table is then [tokens, K and V] of all those prompts.
        rotated: By layer, keys that every question with this shortlist gets, so that they share one copy.
    """

    tables: Sequence[Tensor]
    candidates: Sequence[int] = ()
    projected: dict[int, FrameCache] = field(default_factory=dict)
    joint: Sequence[JointPrompt] = ()
    rotated: dict[int, KeyValues] | None = None

    def take(self, layer: int, count: int, choose: Choose, table: Tensor, project: Project) -> tuple[Tensor, Tensor]:
        """The `count` indices that `choose` picks, and `project` of those frames, by the cheapest way."""
        if self.joint:  # The table is not by frame, so `key_tokens` takes the chosen ones' part of it.
            return choose(table.new_empty(len(self.candidates), 1, 1))[0], table
        if not torch.compiler.is_compiling() and (cache := self.projected.get(layer)):
            if cache.missing(self.candidates):
                # A GPU projects all candidates faster than the host could learn which ones were chosen.
                on_cpu = table.device.type == "cpu"
                missing = cache.missing(choose(table[:, :1])[0].tolist() if on_cpu else self.candidates)
                chunk = 1 if on_cpu else min(_FRAMES_PER_GPU_CHUNK, len(table))
                cache.fill(missing, lambda frames: [project(_frames(table, frames))], chunk)
            return choose(cache.tables[0])
        if count > len(table) == len(self.candidates):
            return choose(project(table))
        indices, keyframes = choose(table)
        return indices, project(keyframes)


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """One pass of the decoder. Layers read its plan, and write to the KV cache, the evidence and the dictionaries.

    Attributes:
        cached_keys: By layer, the K and V of the keyframes that earlier calls chose.
        chosen_keys: The same after this pass.
        neutral_scores: By layer, the neutral question's attention on each video's frames.
        votes: By layer, every segment's frame scores, in a pass that only votes.
        kv_wanted: In the keyframes' own pass, the tokens whose unrotated K and V each layer returns.
    """

    plan: Plan
    keyframes: Keyframes
    cached_keys: dict[int, KeyValues] = field(default_factory=dict)
    chosen_keys: dict[int, KeyValues] = field(default_factory=dict)
    neutral_scores: dict[int, Tensor] = field(default_factory=dict)
    votes: dict[int, Tensor] = field(default_factory=dict)
    evidence: Evidence | None = None
    kv_wanted: Tensor | None = None
    decoding: bool = False

    @property
    def layout(self) -> Layout:
        assert self.plan.layout is not None
        return self.plan.layout

    @property
    def selection(self) -> SelectionPlan:
        assert self.plan.selection is not None
        return self.plan.selection

    def store(self, name: str, k: Tensor, v: Tensor) -> KeyValues:
        """All K and V that the layout refers to, given this pass's."""
        return (k, v) if self.plan.kv is None else self.plan.kv.write(name, self.plan.slots, k, v)

    def rotate_and_store(
        self, name: str, q: Tensor, k: Tensor, v: Tensor, angles: Angles
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rotated `q`, and `store` of the rotated `k`: in one launch, where no gradient is wanted."""
        if self.plan.kv is None or torch.is_grad_enabled():
            return angles.rotate(q), *self.store(name, angles.rotate(k), v)
        all_k, all_v = self.plan.kv.layer(name, v)
        return rotate_and_store(q, k, v, *angles, self.plan.slots, all_k, all_v), all_k, all_v

    def key_tokens(self, keyframes: Tensor, indices: Tensor, rotary: Rotary) -> tuple[Tensor, Angles]:
        """The tokens in use of the frames `indices`, which are [keyframes, patches, width], and their angles."""
        if self.keyframes.joint:
            return self._joint_key_tokens(keyframes, indices, rotary.keyframes)
        if self.selection.key_picks is None:
            return keyframes.flatten(0, 1), rotary.keyframes
        keyframe, patch, in_table = self.selection.key_picks.unbind(1)
        places = in_table + indices[keyframe] * keyframes.shape[1]
        tokens = keyframes.flatten(0, 1).index_select(0, keyframe * keyframes.shape[1] + patch)
        return tokens, Angles(*(table[places] for table in rotary.keyframes))

    def _joint_key_tokens(self, table: Tensor, indices: Tensor, angles: Angles) -> tuple[Tensor, Angles]:
        if self.selection.key_picks is None or self.selection.frame_starts is None:
            return table, angles
        keyframe, offset, turn = self.selection.key_picks.unbind(1)
        places = offset + self.selection.frame_starts[turn + indices[keyframe]] * (keyframe >= 0)
        return table.index_select(0, places), Angles(*(part[places] for part in angles))

    def store_keys(self, layer: int, key_k: Tensor, key_v: Tensor) -> KeyValues:
        """All keyframes' K and V that the layout refers to, given those just chosen."""
        if (kept := self.selection.kept_keys) is not None:
            old_k, old_v = self.cached_keys[layer]
            key_k, key_v = torch.cat([old_k[kept], key_k]), torch.cat([old_v[kept], key_v])
        if self.plan.kv is not None:
            self.chosen_keys[layer] = key_k, key_v
        return key_k, key_v

    def record_choice(self, layer: int, scores: Tensor, indices: Tensor) -> None:
        if self.evidence is not None:
            turns = self.selection.turns
            self.evidence.scores[layer] = [scores[turn.segment, : len(turn.frames)] for turn in turns]
            chosen = [(indices[turn.keyframes], turn.frames.start) for turn in turns]
            self.evidence.keyframes[layer] = [frames - first if first else frames for frames, first in chosen]

    def record_gates(self, layer: int, router_logits: Tensor) -> None:
        """`router_logits` is [queries, 2], or [queries, heads, 2]."""
        if self.evidence is not None:
            gates = router_logits.detach().softmax(-1, dtype=torch.float32)[..., 1]
            gates = gates.mean(1) if gates.ndim > 1 else gates
            self.evidence.spatial_gates[layer] = [gates[turn.voters] for turn in self.selection.turns]

    @torch.compiler.disable
    def commit(self, cache: DividCache, columns: int, texts: Sequence[Text] = ()) -> None:
        """Record a pass that has succeeded. One that fails leaves the cache as it was."""
        assert self.plan.kv is not None
        new = texts or [Text()] * len(self.plan.sequences)
        cache.texts = [cache.text_of(index) + text if cache.sequences else text for index, text in enumerate(new)]
        cache.kv, cache.sequences, cache.decode_plan = self.plan.kv, list(self.plan.sequences), None
        cache.kv.neutral_scores.update(self.neutral_scores)
        cache.columns += columns
        if self.plan.selection is not None:
            cache.keyframes = self.chosen_keys

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The context for a layer on another device. Accelerate calls this under a `device_map`."""
        return replace(self, plan=_moved(self.plan, device), kv_wanted=_moved(self.kv_wanted, device))


def _moved(value: Any, device: torch.device | str | int) -> Any:
    if isinstance(value, Tensor | Layout):
        return value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{item.name: _moved(getattr(value, item.name), device) for item in fields(value)})
    return value


def _frames(table: Tensor, frames: list[int]) -> Tensor:
    if frames == list(range(frames[0], frames[0] + len(frames))):
        return table[frames[0] : frames[0] + len(frames)]
    return table[torch.tensor(frames).to(table.device, non_blocking=True)]
