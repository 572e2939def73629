"""The fused operators: their values, their gradients, and how they fit into PyTorch."""

import re
from types import SimpleNamespace

import pytest
import torch

from divid.ops import fused
from divid.ops.backends import kernels
from tests.ops.cases import Calls, assert_identical
from tests.ops.fused_cases import EPS, Exact, assert_fused_accurate, bound_to, make_inputs, random_inputs, run_fused

pytestmark = pytest.mark.filterwarnings("error::UserWarning:divid", "error::UserWarning:tests")
KERNELS = ["add_rms_norm", "rms_norm", "swiglu", "rotate", "rotate_and_store"]
LEAVES = ("x", "residual", "weight", "head_weight", "gate", "up", "q")


def differentiable(c, operators=fused):
    normed_heads, _ = operators.add_rms_norm(c.q, None, c.head_weight, EPS)
    rotated = operators.rotate(normed_heads, c.cos, c.sin)
    return *operators.add_rms_norm(c.x, c.residual, c.weight, EPS), operators.swiglu(c.gate, c.up), rotated


def gradients(c, function=differentiable, names=LEAVES):
    leaves = {name: getattr(c, name).detach().requires_grad_() for name in names}
    results = function(SimpleNamespace(**vars(c) | leaves))
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    return torch.autograd.grad(results, list(leaves.values()), given)


def assert_gradients_accurate(c, results, names=LEAVES):
    wide = SimpleNamespace(**{name: x.double() for name, x in vars(c).items()})
    unit = max(torch.finfo(c.x.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    for name, result, exact in zip(
        names, results, gradients(wide, lambda c: differentiable(c, Exact), names), strict=True
    ):
        assert result.dtype == getattr(c, name).dtype, name
        assert (result - exact).abs().max() <= 3 * unit * exact.abs().max(), name


@pytest.fixture
def any_dtype(any_target, monkeypatch):
    """The dtype and device of each target, with DIVID_BACKEND naming its back end."""
    monkeypatch.setenv("DIVID_BACKEND", any_target.backend)
    return any_target.dtype, any_target.device


@pytest.mark.parametrize("seed", range(8))
def test_results_match_float64(any_dtype, seed):
    c = random_inputs(seed, *any_dtype)
    assert_fused_accurate(c, run_fused(c))


def test_gradients_match_float64(any_dtype):
    c = make_inputs(*any_dtype)
    assert_gradients_accurate(c, gradients(c))


def test_angles_get_their_gradients_too(native):
    c, names = make_inputs(native.dtype, native.device), (*LEAVES, "cos", "sin")
    assert_gradients_accurate(c, gradients(c, names=names), names)


def test_bfloat16_is_rounded_where_transformers_rounds_it(native):
    qwen2 = pytest.importorskip("transformers.models.qwen2.modeling_qwen2")
    c = make_inputs(torch.bfloat16, native.device, rows=64)
    norm = qwen2.Qwen2RMSNorm(len(c.weight), EPS)
    norm.weight.data = c.weight
    results = run_fused(c)
    assert torch.equal(results["rotated"], qwen2.apply_rotary_pos_emb(c.q, c.k, c.cos, c.sin)[0])
    assert (results["normed"] != norm(c.x + c.residual)).float().mean() < 1e-3
    assert (results["gated"] != torch.nn.functional.silu(c.gate) * c.up).float().mean() < 1e-3


@pytest.mark.parametrize("offset", [0, 1])
def test_each_is_one_operator_that_copies_nothing(native, offset):
    c = make_inputs(native.dtype, native.device, offset=offset, angle_dtype=torch.float32)
    with Calls() as calls:
        run_fused(c)
    assert calls.names == ["aten::clone"] * 2 + [f"divid::{name}" for name in KERNELS]
    with Calls() as calls:
        run_fused(c, bound_to(kernels(native.backend)))
    assert calls.names == ["aten::clone"] * 2  # Those of `run_fused`.


def test_zero_rows(any_dtype):
    c = make_inputs(*any_dtype, rows=0)
    assert_fused_accurate(c, run_fused(c))
    assert not gradients(c)[2].any()


@pytest.mark.parametrize("name", ["x", "weight", "up", "q", "k", "cos", "slots", "all_v"])
def test_a_last_axis_with_gaps(native, name):
    c = make_inputs(native.dtype, native.device)
    spread = getattr(c, name).repeat_interleave(2, dim=-1)[..., ::2]
    setattr(c, name, spread)
    fused.rotate_and_store(c.q, c.k, c.v, c.cos, c.sin, c.slots, c.all_k, c.all_v)
    assert torch.equal(c.all_v[c.slots], c.v)
    assert_fused_accurate(c, run_fused(c))


def test_a_row_depends_on_neither_the_others_nor_the_threads(two_threads):
    c = make_inputs(torch.float32, rows=300, width=200)
    alone = SimpleNamespace(**{name: x[7:8] if len(x) == 300 else x for name, x in vars(c).items()})
    for together, by_itself in zip(differentiable(c), differentiable(alone), strict=True):
        assert torch.equal(together[7:8], by_itself)


def test_extremes_give_what_pytorch_gives(native):
    values = [0, 1e-20, 20, -20, -100, 3e38, -3e38, torch.inf, -torch.inf, torch.nan]
    gate = torch.tensor([values], dtype=native.dtype, device=native.device)
    expected = torch.nn.functional.silu(gate)
    torch.testing.assert_close(fused.swiglu(gate, torch.ones_like(gate)), expected, equal_nan=True)
    assert fused.add_rms_norm(gate, None, torch.ones_like(gate[0]), EPS)[0].isnan().all()


def test_autocast_changes_nothing_and_mixed_dtypes_are_promoted(native):
    c = make_inputs(torch.bfloat16, native.device, angle_dtype=torch.float32)
    expected = run_fused(c)
    with torch.autocast(native.device, torch.bfloat16):
        assert_identical(run_fused(c), expected)
        results = fused.add_rms_norm(c.x, c.residual.float(), c.weight.float(), EPS)
    for result, exact in zip(results, Exact.add_rms_norm(c.x, c.residual, c.weight, EPS), strict=True):
        torch.testing.assert_close(result, exact.float())


@pytest.mark.parametrize("name", KERNELS)
def test_opcheck(native, name):
    c = make_inputs(native.dtype, native.device, queries=2)
    x, residual, weight, gate, up, q = (
        t.clone().requires_grad_() for t in (c.x, c.residual, c.weight, c.gate, c.up, c.q)
    )
    arguments = {
        "add_rms_norm": (x, residual, weight, EPS),
        "rms_norm": (x, weight, EPS),
        "swiglu": (gate, up),
        "rotate": (q, c.cos, c.sin),
        "rotate_and_store": (c.last_q, c.k, c.v, c.cos, c.sin, c.slots, c.all_k.clone(), c.all_v.clone()),
    }
    torch.library.opcheck(getattr(torch.ops.divid, name).default, arguments[name])


def test_they_compile_whole(native):
    torch.compiler.reset()
    c = make_inputs(native.dtype, native.device, queries=2)
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": True}
    assert_identical(torch.compile(run_fused, **options)(c), run_fused(c))
    assert_gradients_accurate(c, gradients(c, torch.compile(differentiable, **options)))


def test_forward_mode_gives_the_true_tangents(native):
    c = make_inputs(native.dtype, native.device)
    given = tuple(getattr(c, name).clone() for name in LEAVES)

    def tangents(operators, given):
        def function(*leaves):
            return differentiable(SimpleNamespace(**vars(c) | dict(zip(LEAVES, leaves, strict=True))), operators)

        return torch.func.jvp(function, given, tuple(x.flip(-1) for x in given))[1]

    for result, exact in zip(tangents(fused, given), tangents(Exact, tuple(x.double() for x in given)), strict=True):
        assert (result - exact).abs().max() <= 8 * torch.finfo(native.dtype).eps * exact.abs().max()


def test_storing_is_for_inference_and_autograd_notices_it(native):
    c = make_inputs(native.dtype, native.device)
    with pytest.raises(RuntimeError, match="rotate_and_store is for inference"):
        fused.rotate_and_store(c.q, c.k.clone().requires_grad_(), c.v, c.cos, c.sin, c.slots, c.all_k, c.all_v)
    product = c.head_weight.requires_grad_() * c.all_k
    fused.rotate_and_store(c.q, c.k, c.v, c.cos, c.sin, c.slots, c.all_k, c.all_v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda x: x.int(), TypeError, "add_rms_norm: x is torch.int32"),
        ("residual", lambda x: x[1:], ValueError, "residual has shape [4, 192]; it must be [5, 192]"),
        ("weight", lambda x: x[1:], ValueError, "weight has shape [191]; it must be [192]"),
        ("weight", lambda x: x.to("meta"), ValueError, "weight is on meta; it must be on cpu, as x is"),
        ("gate", lambda x: x[0], ValueError, "swiglu: gate has shape [192]"),
        ("up", lambda x: x.tolist(), TypeError, "up must be a tensor"),
        ("up", lambda x: x[:, 1:], ValueError, "up has shape [5, 191]"),
        ("cos", lambda x: x[:, :32], ValueError, "rotate: cos has shape [5, 32]; it must be [5, 64]"),
        ("sin", lambda x: x[1:], ValueError, "sin has shape [4, 64]"),
        ("last_q", lambda x: x[..., 1:], ValueError, "q has shape [5, 4, 63]; it must be [rows, heads, an even"),
        ("last_q", lambda x: x.repeat(2, 1, 1), ValueError, "q has 10 rows; it can have at most the 5 of k"),
        ("k", lambda x: x[..., 2:], ValueError, "k has shape [5, 2, 62]"),
        ("v", lambda x: x[1:], ValueError, "v has shape [4, 2, 64]"),
        ("all_k", lambda x: x[:, 1:], ValueError, "all_k has shape [8, 1, 64]"),
        ("all_v", lambda x: x[1:], ValueError, "all_v has shape [7, 2, 64]"),
        ("slots", lambda x: x.int(), TypeError, "slots is torch.int32"),
        ("slots", lambda x: x[1:], ValueError, "slots has shape [4]"),
        ("slots", lambda x: x * 0 + 8, IndexError, "slots has 8, and the cache has 8 rows"),
        ("slots", lambda x: x * 0 - 1, IndexError, "slots has -1"),
    ],
)
def test_a_bad_argument_is_named(name, spoil, error, message):
    c = make_inputs(torch.float32)
    setattr(c, name, spoil(getattr(c, name)))
    with pytest.raises(error, match=re.escape(message)):
        run_fused(c)


@pytest.mark.gpu
def test_a_captured_step_replays_with_new_values_and_slots():
    c = make_inputs(torch.bfloat16, "cuda")
    run_fused(c)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_fused(c)
    for seed in (1, 2):
        for name, x in vars(make_inputs(torch.bfloat16, "cuda", seed=seed)).items():
            getattr(c, name).copy_(x)
        graph.replay()
        assert_fused_accurate(c, results)
