"""Made-up inputs for the three operators, for checking and timing them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from divid.ops.layout import Layout, Segment
from divid.ops.operators import dual_attention, frame_scores, select_keyframes

ATTENTION_INPUTS = ("q", "k", "v", "key_k", "key_v", "router_logits")


class Turn(NamedTuple):
    """How many rows one segment's text has, and how many of them ask and vote."""

    text: int
    queries: int
    voters: int


class Video(NamedTuple):
    """A lead and a video that all of `turns` share. Each frame has `stamp_rows` of timestamp, then `frame_rows`."""

    lead: int
    frames: int
    stamp_rows: int
    frame_rows: int
    turns: Sequence[Turn]


@dataclass(frozen=True)
class Case:
    """Everything that the operators and their backward passes take."""

    layout: Layout
    top_k: int
    q: Tensor
    k: Tensor
    v: Tensor
    key_k: Tensor
    key_v: Tensor
    router_logits: Tensor
    out_grad: Tensor
    frame_of_row: Tensor
    scores: Tensor
    features: Tensor
    keyframes_grad: Tensor

    @property
    def attention_inputs(self) -> list[Tensor]:
        """The six tensors of `dual_attention`."""
        return [getattr(self, name) for name in ATTENTION_INPUTS]

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Self:
        """This case on another device or in another dtype. `scores` and `frame_of_row` keep their dtypes."""
        moved = {
            name: x.to(device, None if name in ("scores", "frame_of_row") else dtype)
            for name, x in vars(self).items()
            if isinstance(x, Tensor)
        }
        return replace(self, layout=self.layout.to(device or self.layout.device), **moved)  # type: ignore[arg-type]


def pack(videos: Iterable[Video], top_k: int, patches: int, gap: int = 0) -> tuple[list[Segment], list[int]]:
    """Lay `videos` end to end with `gap` unused rows after each range. Returns the segments and `frame_of_row`."""
    segments: list[Segment] = []
    frame_of_row: list[int] = []
    frames = keys = range(0)

    def append(owners: list[int]) -> range:
        start = len(frame_of_row)
        frame_of_row.extend(owners + [-1] * gap)
        return range(start, start + len(owners))

    for spec in videos:
        frames = range(frames.stop, frames.stop + spec.frames)
        lead = append([-1] * spec.lead)
        video = append([owner for frame in frames for owner in [-1] * spec.stamp_rows + [frame] * spec.frame_rows])
        for text_rows, queries, voters in spec.turns:
            keys = range(keys.stop + gap, keys.stop + gap + min(top_k, spec.frames) * patches)
            text = append([-1] * text_rows)
            segments.append(
                Segment(lead=lead, video=video, text=text, keys=keys, frames=frames, queries=queries, voters=voters)
            )
    return segments, frame_of_row


def make_case(
    segments: Sequence[Segment],
    frame_of_row: Sequence[int],
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    top_k: int,
    frame_shape: tuple[int, int] = (3, 20),
    reserve: int = 0,
    seed: int = 0,
) -> Case:
    """Normal float32 values on the CPU, and NaN on every row that is in no range."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def rows(count: int, ranges: Iterable[range]) -> Tensor:
        unused = torch.ones(count, 1, 1, dtype=torch.bool, device="cpu")
        for used in ranges:
            unused[used.start : used.stop] = False
        return normal(count, kv_heads, head_dim).masked_fill_(unused, torch.nan)

    layout = Layout(segments, reserve=reserve)
    queries = sum(s.queries for s in segments)
    k, v = (rows(len(frame_of_row), (r for s in segments for r in (s.lead, s.video, s.text))) for _ in range(2))
    key_k, key_v = (rows(max(s.keys.stop for s in segments), (s.keys for s in segments)) for _ in range(2))
    return Case(
        layout=layout,
        top_k=top_k,
        q=normal(queries, heads, head_dim),
        k=k,
        v=v,
        key_k=key_k,
        key_v=key_v,
        router_logits=normal(queries, 2),
        out_grad=normal(queries, heads, head_dim),
        frame_of_row=torch.tensor(frame_of_row, dtype=torch.int32, device="cpu"),
        scores=normal(len(segments), max(len(s.frames) for s in segments)),
        features=normal(max(s.frames.stop for s in segments), *frame_shape),
        keyframes_grad=normal(sum(min(top_k, len(s.frames)) for s in segments), *frame_shape),
    )


def run_operators(case: Case, backend: str | None) -> dict[str, Tensor]:
    """Every result and every gradient of the three operators, by name."""
    with torch.enable_grad():
        inputs = q, k, v, key_k, key_v, router_logits = [x.detach().requires_grad_() for x in case.attention_inputs]
        features = case.features.detach().requires_grad_()
        scores = frame_scores(q, k, case.frame_of_row, case.layout, backend=backend)
        indices, keyframes = select_keyframes(case.scores, features, case.layout, case.top_k, backend=backend)
        out = dual_attention(q, k, v, key_k, key_v, router_logits, case.layout, backend=backend)
        grads = torch.autograd.grad((out, keyframes), (*inputs, features), (case.out_grad, case.keyframes_grad))
    named_grads = {f"{name}_grad": grad for name, grad in zip((*ATTENTION_INPUTS, "features"), grads, strict=True)}
    return {"scores": scores, "indices": indices, "keyframes": keyframes.detach(), "out": out.detach(), **named_grads}
