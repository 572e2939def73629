"""Seeded layouts, and the comparison of a back end with a dense float64 reading of the operators.

A back end is a name, or a `Kernels` that is called directly. This file needs nothing but torch.
"""

import random
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from divid.ops import Segment
from divid.ops.cases import ATTENTION_INPUTS, Turn, Video, make_case, pack, run_operators
from divid.ops.native import Kernels

GRADS = [f"{name}_grad" for name in ATTENTION_INPUTS]


class Calls(TorchDispatchMode):
    """Lists the operators that do work: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.name())
        return operator(*args, **kwargs or {})


def build_case(videos, dtype=torch.float32, *, heads=6, kv_heads=2, head_dim=64, top_k=3, patches=20, gap=0, seed=0):
    """`Video`s laid end to end. `gap` rows of NaN follow each range, and the text may grow into them."""
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return make_case(*pack(videos, top_k, patches, gap), **shape, top_k=top_k, reserve=gap, seed=seed).to(dtype=dtype)


def random_case(seed, dtype=torch.float32, head_dims=(16, 32, 48, 64, 128)):
    """Ragged videos, each shared by its turns. Some cases have peaked logits, and some a branch switched off."""
    r = random.Random(seed)

    def turn():
        text = r.choice([1, 3, 16, 31, 64, 70, 129])
        queries = r.choice([1, text, r.randint(1, text)])
        return Turn(text, queries, r.choice([0, queries, r.randint(1, queries), r.randint(1, queries)]))

    def video():
        turns = [turn() for _ in range(r.randint(1, 3))]
        return Video(r.choice([0, 2, 17]), r.choice([0, 1, 5, 12, 29]), r.choice([0, 4]), r.choice([1, 7, 16]), turns)

    heads, kv_heads = r.choice([(1, 1), (2, 2), (6, 1), (7, 1), (9, 3), (8, 2)])
    case = build_case(
        [video() for _ in range(r.randint(1, 3))],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=r.choice(head_dims),
        top_k=r.choice([1, 4, 9]),
        patches=r.choice([1, 16, 37]),
        gap=r.choice([0, 3]),
        seed=seed,
    )
    return _harden(case, r).to(dtype=dtype)


def overlapping_case(seed, dtype=torch.float32, head_dims=(16, 32, 48, 64, 128), rows=200):
    """Ranges drawn at random: they overlap in part, within a segment too, and frames reach into leads and texts."""
    r = random.Random(seed)

    def span(limit, least=0):
        start = r.randint(0, limit - least)
        return range(start, r.randint(start + least, limit))

    def segment():
        text = span(rows, 1)
        queries = r.choice([1, r.randint(1, min(len(text), 40))])
        ranges = {"lead": span(rows), "video": span(rows), "text": text, "keys": span(rows), "frames": span(rows // 6)}
        return Segment(**ranges, queries=queries, voters=r.randint(0, queries))

    frame_of_row = [row // 6 if row % 6 else r.choice([-1, -(2**31), 2**31 - 1]) for row in range(rows)]
    heads, kv_heads = r.choice([(1, 1), (4, 2), (5, 1)])
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": r.choice(head_dims)}
    case = make_case([segment() for _ in range(r.randint(1, 5))], frame_of_row, **shape, top_k=5, seed=seed)
    return _harden(case, r).to(dtype=dtype)


def _harden(case, r):
    for row in case.router_logits:
        if r.random() < 0.1:
            row[r.randrange(2)] = -torch.inf
    scores = case.scores.round() if r.random() < 0.5 else case.scores
    for row in scores:
        for column in range(len(row)):
            if r.random() < 0.15:
                row[column] = r.choice([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
    return replace(case, q=case.q * r.choice([1, 1, 10]), scores=scores)


def advance(case):
    """Let the text grow by a row, as a step of decoding does: the row holds NaN until now."""
    case.layout.advance()
    for segment in case.layout.segments:
        row = segment.text[-1]
        values = torch.randn(2, *case.k.shape[1:], generator=torch.Generator().manual_seed(row))
        case.k[row], case.v[row] = values.to(case.k)


def run(case, backend):
    """Every result and gradient, by name."""
    if not isinstance(backend, Kernels):
        return run_operators(case, backend)
    layout, scale = (case.layout._table, case.layout._bounds), case.q.shape[2] ** -0.5
    scores = backend.frame_scores(case.q, case.k, case.frame_of_row, *layout, scale)
    top_k = min(case.top_k, case.scores.shape[1])
    indices, keyframes = backend.select_keyframes(case.scores, case.features, *layout, top_k, len(case.keyframes_grad))
    features_grad = backend.select_keyframes_backward(case.keyframes_grad, indices, len(case.features))
    out, *saved = backend.dual_attention(case.attention_inputs, *layout, scale, True)
    grads = backend.dual_attention_backward(case.out_grad, case.attention_inputs, *saved, *layout, scale)
    results = {"scores": scores, "indices": indices, "keyframes": keyframes, "features_grad": features_grad}
    return {**results, "out": out, **dict(zip(GRADS, grads, strict=True))}


def dense(case):
    """What `run` gives, from each branch as one plain causal sequence, computed in the case's own dtype."""
    inputs = q, k, v, key_k, key_v, router_logits = [x.detach().requires_grad_() for x in case.attention_inputs]
    features, segments = case.features.detach().requires_grad_(), case.layout.segments
    group, scale = q.shape[1] // k.shape[1], q.shape[2] ** -0.5

    def attend(queries, keys, values):
        keys, values = (x.repeat_interleave(group, 1).transpose(0, 1) for x in (keys, values))
        logits = queries.transpose(0, 1) @ keys.mT * scale
        future = torch.ones_like(logits[0], dtype=torch.bool).triu(keys.shape[1] - len(queries) + 1)
        weights = logits.masked_fill(future, -torch.inf).softmax(-1)
        return weights, (weights @ values).transpose(0, 1)

    scores = torch.full(case.scores.shape, -torch.inf, dtype=torch.float64, device=q.device)
    branches, indices = [], []
    for i, (s, queries) in enumerate(zip(segments, q.split([s.queries for s in segments]), strict=True)):
        rows = [*s.lead, *s.video, *s.text]
        weights, temporal = attend(queries, k[rows], v[rows])
        spatial_rows = [*s.lead, *(len(k) + row for row in s.keys), *s.text]
        _, spatial = attend(queries, torch.cat([k, key_k])[spatial_rows], torch.cat([v, key_v])[spatial_rows])
        branches.append(torch.stack([temporal, spatial], -1))
        mass = weights[:, : s.voters].detach().double().sum((0, 1)) / (q.shape[1] * max(s.voters, 1))
        owners, given = case.frame_of_row[rows], case.scores[i, : len(s.frames)]
        for column, frame in enumerate(s.frames):
            scores[i, column] = mass[owners == frame].sum()
        ranked = sorted(
            zip(given.isnan().tolist(), (-given).masked_fill(given.isnan(), 0).tolist(), s.frames, strict=True)
        )
        indices += sorted(frame for *_, frame in ranked[: case.top_k])

    out = (torch.cat(branches) * router_logits.softmax(-1)[:, None, None]).sum(-1)
    indices = torch.tensor(indices, dtype=torch.int64, device=q.device)
    keyframes = features[indices]
    *grads, features_grad = torch.autograd.grad(
        (out, keyframes), (*inputs, features), (case.out_grad, case.keyframes_grad)
    )
    results = {"scores": scores, "indices": indices, "keyframes": keyframes.detach(), "features_grad": features_grad}
    return {**results, "out": out.detach(), **dict(zip(GRADS, grads, strict=True))}


def assert_accurate(case, results):
    """Each of `results` errs at most twice as much as plain PyTorch in the same dtype; a gradient, three times."""
    exact, plain = dense(case.to(dtype=torch.float64)), dense(case)
    # Plain PyTorch may be exact by luck on a tiny case, so a little rounding is always allowed.
    rounding = max(torch.finfo(case.q.dtype).eps, 64 * torch.finfo(torch.float32).eps)
    for name, result in results.items():
        assert result.shape == exact[name].shape, name
        if name in ("indices", "keyframes"):
            assert torch.equal(result.to(exact[name].dtype), exact[name]), name
        elif name == "scores":
            torch.testing.assert_close(result, exact[name].float(), rtol=2e-4 + rounding, atol=1e-6)
        else:
            error, plain_error = (_largest(x.double() - exact[name]) for x in (result, plain[name]))
            allowed = (2 if name == "out" else 3) * plain_error + rounding * max(_largest(exact[name]), 1)
            assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"
            if name in GRADS[1:5]:
                unused = getattr(case, name.removesuffix("_grad")).isnan()
                assert not result[unused].any(), f"{name} is not zero on unused rows"


def assert_identical(results, others):
    for name, result in results.items():
        assert torch.equal(result, others[name]), f"{name} differs"


def check(case, backend):
    """Run all five kernels and hold them against float64. Returns the results."""
    results = run(case, backend)
    assert_accurate(case, results)
    return results


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0
