"""Seeded inputs for the fused operators, and their comparison with float64. This file needs nothing but torch."""

import random
from functools import partial
from types import SimpleNamespace

import torch

from divid.ops import fused, fused_kernels

EPS = 1e-6


def make_inputs(dtype, device="cpu", *, rows=5, queries=None, heads=(4, 2), head_dim=64, width=192, **options):
    """As a model has them: slices of joined products, which `offset` elements of something else precede."""
    generator = torch.Generator().manual_seed(options.get("seed", 0))

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def joined(*widths):
        offset = options.get("offset", 0)
        return (normal(rows, offset + sum(widths)) * 3)[:, offset:].split(widths, dim=1)

    q, k, v = (x.unflatten(1, (-1, head_dim)) for x in joined(*(n * head_dim for n in (*heads, heads[1]))))
    (x, residual), (gate, up) = joined(width, width), joined(width, width)
    cos, sin = normal(2, rows, head_dim, dtype=options.get("angle_dtype") or dtype)
    all_k, all_v = normal(2, heads[1], rows + 3, head_dim).transpose(1, 2)
    slots = torch.randperm(rows + 3, generator=generator)[:rows].to(device)
    weight, head_weight, last_q = normal(width), normal(head_dim), q[rows - (rows if queries is None else queries) :]
    names = "x residual weight head_weight gate up q last_q k v cos sin slots all_k all_v".split()  # noqa: SIM905
    tensors = (x, residual, weight, head_weight, gate, up, q, last_q, k, v, cos, sin, slots, all_k, all_v)
    return SimpleNamespace(**dict(zip(names, tensors, strict=True)))


def random_inputs(seed, dtype, device="cpu"):
    """Every size of word and of team, with whole and broken ends."""
    r = random.Random(seed)
    rows = r.choice([1, 3, 9])
    return make_inputs(
        dtype,
        device,
        rows=rows,
        queries=r.choice([0, 1, rows]),
        heads=r.choice([(1, 1), (9, 3), (28, 4)]),
        head_dim=r.choice([2, 24, 64, 72, 128]),
        width=[1, 37, 129, 576, 1024, 1536, 4096, 4104][seed % 8],
        offset=r.choice([0, 0, 0, 1, 8]),
        angle_dtype=r.choice([dtype, torch.float32]),
        seed=seed,
    )


def bound_to(kernels):
    """The four operators, calling `kernels` directly."""
    return SimpleNamespace(
        **{name: partial(getattr(fused_kernels, f"launch_{name}"), kernels) for name in fused.__all__}
    )


def run_fused(c, operators=fused):
    """Every result by name. `c` keeps its cache as it was."""
    all_k, all_v = c.all_k.clone(), c.all_v.clone()
    normed, total = operators.add_rms_norm(c.x, c.residual, c.weight, EPS)
    return {
        "normed": normed,
        "total": total,
        "normed_heads": operators.add_rms_norm(c.q, None, c.head_weight, EPS)[0],
        "gated": operators.swiglu(c.gate, c.up),
        "rotated": operators.rotate(c.q, c.cos, c.sin),
        "last_rotated": operators.rotate_and_store(c.last_q, c.k, c.v, c.cos, c.sin, c.slots, all_k, all_v),
        "all_k": all_k,
        "all_v": all_v,
    }


class Exact:
    """The formulas in float64."""

    @staticmethod
    def add_rms_norm(x, residual, weight, eps):
        total = x.double() if residual is None else x.double() + residual
        return weight * total / (total.square().mean(-1, keepdim=True) + eps).sqrt(), total

    @staticmethod
    def swiglu(gate, up):
        return gate.double() / (1 + (-gate.double()).exp()) * up

    @staticmethod
    def rotate(x, cos, sin):
        half = x.shape[2] // 2
        signs = torch.arange(2 * half, device=x.device).ge(half) * 2 - 1
        return x.double() * cos[:, None] + x.double().roll(half, 2) * signs * sin[:, None]

    @classmethod
    def rotate_and_store(cls, q, k, v, cos, sin, slots, all_k, all_v):
        all_k[slots], all_v[slots] = cls.rotate(k, cos, sin).to(all_k.dtype), v
        return cls.rotate(q, cos[len(k) - len(q) :], sin[len(k) - len(q) :])


def assert_fused_accurate(c, results):
    """Each result is a few roundings from float64, and what is only moved is exact."""
    unit = max(torch.finfo(c.x.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    all_exact = run_fused(c, Exact)
    for name, result in results.items():
        exact = all_exact[name]
        assert result.dtype == c.x.dtype, name
        # A rotation's two terms may cancel, so its error follows their size.
        cancels = name in ("rotated", "last_rotated", "all_k") and exact.numel()
        floor = exact.abs().max().item() if cancels else 0.01
        tolerance = {"rtol": 0, "atol": 0} if name == "all_v" else {"rtol": 2.5 * unit, "atol": unit * floor}
        torch.testing.assert_close(
            result.double(), exact.double(), **tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )
    kept = [row for row in range(len(c.all_k)) if row not in c.slots.tolist()]
    assert torch.equal(results["all_k"][kept], c.all_k[kept])
