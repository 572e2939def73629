"""The operators behave as PyTorch's own do."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from divid.ops import backends, dual_attention, frame_scores, fused, select_keyframes
from tests.ops.cases import GRADS, Calls, Turn, Video, advance, assert_accurate, assert_identical, build_case, run

VIDEO = Video(lead=3, frames=9, stamp_rows=2, frame_rows=8, turns=[Turn(21, 13, 5), Turn(4, 1, 1)])
DECODING = VIDEO._replace(turns=[Turn(62, 1, 1), Turn(5, 1, 0)])


def layer(case, backend):
    scores = frame_scores(case.q, case.k, case.frame_of_row, case.layout, backend=backend)
    indices, keyframes = select_keyframes(case.scores, case.features, case.layout, case.top_k, backend=backend)
    out = dual_attention(*case.attention_inputs, case.layout, backend=backend)
    return {"scores": scores, "indices": indices, "keyframes": keyframes, "out": out}


@pytest.fixture
def compile_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function, **options: torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("name", ["frame_scores", "select_keyframes", "dual_attention"])
def test_opcheck(native, name):
    case = native.place(build_case([VIDEO]))
    layout = case.layout._table, case.layout._bounds
    leaves = [x.clone().requires_grad_() for x in (*case.attention_inputs, case.features)]
    arguments = {
        "frame_scores": (case.q, case.k, case.frame_of_row, *layout, 0.125),
        "select_keyframes": (case.scores, leaves[6], *layout, case.top_k, len(case.keyframes_grad)),
        "dual_attention": (*leaves[:6], *layout, 0.125, True),
    }
    torch.library.opcheck(getattr(torch.ops.divid, name).default, arguments[name])


def test_one_compiled_graph_serves_a_growing_text(target, compile_once):
    case = target.place(build_case([DECODING], gap=3))
    compiled = compile_once(layer)
    for _ in range(3):
        assert_accurate(case, compiled(case, target.backend))
        advance(case)


def test_one_compiled_graph_with_gradients_serves_other_layouts(native, compile_once):
    compiled = compile_once(layer, dynamic=True)
    for video in (Video(11, 9, 2, 8, [Turn(21, 15, 5)]), Video(17, 14, 2, 8, [Turn(35, 19, 7)])):
        case = native.place(build_case([video], top_k=4))
        leaves = [x.requires_grad_() for x in (*case.attention_inputs, case.features)]
        results = compiled(case, None)
        grads = torch.autograd.grad(
            (results["out"], results["keyframes"]), leaves, (case.out_grad, case.keyframes_grad)
        )
        assert_identical({**results, **dict(zip([*GRADS, "features_grad"], grads, strict=True))}, run(case, None))


def test_autocast_computes_in_its_dtype_and_returns_gradients_in_the_inputs(target):
    case = build_case([VIDEO]).to(target.device)
    rounded = replace(case.to(dtype=torch.bfloat16), router_logits=case.router_logits)
    case.q.requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        results = layer(case, target.backend)
    expected = layer(rounded, target.backend)
    assert results["out"].dtype == torch.bfloat16
    assert_identical({name: results[name] for name in ("scores", "out")}, expected)
    assert torch.autograd.grad(results["out"].sum(), case.q)[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(native, reentrant):
    case = native.place(build_case([VIDEO]))
    leaves = [x.clone().requires_grad_() for x in case.attention_inputs]
    out = checkpoint(dual_attention, *leaves, case.layout, use_reentrant=reentrant)
    out.backward(case.out_grad)
    assert_identical({"out": out, **{name: x.grad for name, x in zip(GRADS, leaves, strict=True)}}, run(case, None))


def test_a_second_derivative_is_refused(native):
    case = native.place(build_case([VIDEO]))
    out = dual_attention(case.q.requires_grad_(), *case.attention_inputs[1:], case.layout)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), case.q, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("name", ["out", "keyframes"])
def test_forward_mode_gives_the_true_tangent_or_an_error(native, name, monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    case = native.place(build_case([VIDEO]))
    given = case.q, case.features

    def tangent(backend):
        return torch.func.jvp(lambda q, x: layer(replace(case, q=q, features=x), backend)[name], given, given)[1]

    with pytest.warns(UserWarning, match="no forward-mode derivative"):
        assert torch.equal(tangent(None), tangent("torch"))
    assert tangent("torch").any()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tangent(native.backend)
    layout = case.layout._table, case.layout._bounds
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"), torch.autograd.forward_ad.dual_level():
        torch.ops.divid.dual_attention(*case.attention_inputs, *layout, 1.0, False)


def test_modes_profilers_and_subclasses_see_the_operators(native):
    case, names = native.place(build_case([VIDEO])), ["frame_scores", "select_keyframes", "dual_attention"]
    with torch.inference_mode(), Calls() as calls:
        layer(case, None)
    assert [name for name in calls.names if "divid" in name] == [f"divid::{name}" for name in names]
    with torch.autograd.profiler.profile() as profile:
        layer(case, None)
    assert {f"divid::{name}" for name in names} <= {event.name for event in profile.function_events}

    class Marked(torch.Tensor):
        pass

    assert type(layer(replace(case, v=case.v.as_subclass(Marked)), None)["out"]) is Marked


def test_slices_of_joined_tensors_are_read_in_place(native):
    case = native.place(build_case([VIDEO])).to(dtype=torch.bfloat16)
    names = ("q", "k", "v", "key_k", "key_v", "router_logits", "features")
    sliced = replace(case, **{name: getattr(case, name).tile(2).chunk(2, dim=-1)[1] for name in names})
    kernels, layout = backends.kernels(native.backend), (case.layout._table, case.layout._bounds)
    with Calls() as calls:
        kernels.frame_scores(sliced.q, sliced.k, case.frame_of_row, *layout, 1.0)
        kernels.select_keyframes(case.scores, sliced.features, *layout, case.top_k, len(case.keyframes_grad))
        kernels.dual_attention(sliced.attention_inputs, *layout, 1.0, False)
    assert calls.names == []
    assert_identical(run(sliced, None), run(case, None))


def test_flops_are_those_of_the_keys_that_each_query_sees(native):
    case = native.place(build_case([Video(3, 9, 2, 8, [Turn(5, 3, 2)])]))
    with FlopCounterMode(display=False) as counter:
        run(case, None)
    seen, product = [3 + 90 + text for text in (3, 4, 5)], 2 * 6 * 64
    attention = 2 * product * sum(keys + 3 * 20 for keys in seen)
    assert {str(operator): count for operator, count in counter.get_flop_counts()["Global"].items()} == {
        "divid.frame_scores": product * sum(seen[:2]),
        "divid.dual_attention": attention,
        "divid.dual_attention_backward": attention * 5 // 2,
    }


def test_advancing_before_the_backward_pass_is_refused(native):
    case = native.place(build_case([DECODING], gap=1))
    out = dual_attention(case.q.requires_grad_(), *case.attention_inputs[1:], case.layout)
    case.layout.advance()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.filterwarnings("error")
def test_meta_tensors_give_shapes():
    case = build_case([VIDEO])
    real, meta = run(case, None), run(case.to("meta"), None)
    assert {name: (x.shape, x.dtype) for name, x in meta.items()} == {n: (x.shape, x.dtype) for n, x in real.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_a_captured_step_replays_as_the_text_grows(backend):
    case = build_case([DECODING], torch.bfloat16, gap=4).to("cuda")
    layer(case, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(case, backend)
    for _ in range(4):
        advance(case)
        graph.replay()
        assert_accurate(case, results)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream_and_never_wait_for_it():
    case = build_case([VIDEO], torch.bfloat16).to("cuda")
    expected, late = run(case, "cuda"), replace(case, q=torch.zeros_like(case.q), scores=torch.zeros_like(case.scores))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # A kernel on any other stream would read the zeros.
        late.q.copy_(case.q)
        late.scores.copy_(case.scores)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = run(late, "cuda")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_identical(results, expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_gives_autograds_gradients(target):
    case = target.place(build_case([VIDEO]))
    given, every = (*case.attention_inputs, case.features), tuple(range(7))

    def loss(q, k, v, key_k, key_v, router_logits, features):
        own = replace(case, q=q, k=k, v=v, key_k=key_k, key_v=key_v, router_logits=router_logits, features=features)
        results = layer(own, target.backend)
        return (results["out"] * case.out_grad).sum() + (results["keyframes"] * case.keyframes_grad).sum()

    leaves = [x.detach().requires_grad_() for x in given]
    expected = torch.autograd.grad(loss(*leaves), leaves)
    torch.testing.assert_close(torch.func.grad(loss, every)(*given), expected)
    value, pull_back = torch.func.vjp(loss, *given)
    torch.testing.assert_close(pull_back(torch.ones_like(value)), expected)
    torch.testing.assert_close(torch.func.jacrev(loss)(*given), expected[0])
    twice, axes = (torch.stack([given[0]] * 2), *given[1:]), (0, *[None] * 6)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss), axes)(*twice)[1], expected[0])
    torch.testing.assert_close(
        torch.func.grad(lambda *xs: torch.func.vmap(loss, axes)(*xs).sum())(*twice)[1], expected[0]
    )


def test_torch_func_takes_the_fused_steps(native):
    x, weight = (torch.randn(size, device=native.device, dtype=native.dtype) for size in ((3, 2, 16), 16))

    def loss(x):
        normed, total = fused.add_rms_norm(x, x, weight, 1e-6)
        turned = fused.rotate(fused.swiglu(normed, total), *weight.expand(2, 3, 16))
        return fused.add_rms_norm(turned, None, weight, 1e-6)[0].sum()

    leaf = x.clone().requires_grad_()
    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(leaf), leaf)[0])
