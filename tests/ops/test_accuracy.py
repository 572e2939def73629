"""Every back end computes what a dense float64 reading of the paper computes."""

import runpy
from dataclasses import replace

import pytest
import torch

from divid.ops import Layout, Segment, dual_attention, frame_scores, select_keyframes
from divid.ops.backends import kernels
from tests.ops.cases import (
    Turn,
    Video,
    advance,
    assert_accurate,
    assert_identical,
    build_case,
    check,
    dense,
    overlapping_case,
    random_case,
    run,
)

VIDEO = Video(lead=3, frames=9, stamp_rows=2, frame_rows=8, turns=[Turn(21, 13, 5), Turn(4, 1, 1)])


@pytest.mark.parametrize("make", [random_case, overlapping_case])
@pytest.mark.parametrize("seed", range(12))
def test_generated_layouts_match_float64_and_repeat_exactly(any_target, make, seed, two_threads):
    case = any_target.place(make(seed, head_dims=any_target.head_dims))
    assert_identical(check(case, any_target.backend), run(case, any_target.backend))


def test_the_dense_reading_agrees_with_an_independent_one(shared):
    oracle = runpy.run_path(str(shared / "oracle.py"))
    for seed in range(4):
        case = overlapping_case(seed, torch.float64)
        segments, ours = case.layout.segments, dense(case)
        torch.testing.assert_close(ours["out"], oracle["dual_attention"](*case.attention_inputs, segments))
        torch.testing.assert_close(ours["scores"], oracle["frame_scores"](case.q, case.k, case.frame_of_row, segments))
        assert torch.equal(ours["indices"], oracle["select_keyframes"](case.scores, case.features, segments, 5)[0])


@pytest.mark.parametrize("workers", [1, 3, 8, 61])
@pytest.mark.parametrize("turns", [[Turn(9, 1, 1)], [Turn(9, 1, 0)] * 5, [Turn(80, 70, 40), Turn(2, 2, 1)]], ids=len)
def test_long_ranges_split_among_any_number_of_workers(workers, turns):
    case = build_case([Video(2, 60, 1, 16, turns)], heads=12, kv_heads=2, head_dim=16, top_k=8, patches=64, gap=1)
    check(case, replace(kernels("cpu"), workers=workers))


@pytest.mark.parametrize("head_dim", range(16, 257, 16))
def test_every_head_dim_of_the_cpu(head_dim):
    check(build_case([VIDEO], heads=1 + head_dim // 16 % 7, kv_heads=1, head_dim=head_dim), "cpu")


def test_the_reference_takes_any_head_dim():
    check(build_case([VIDEO], head_dim=5), "torch")


def test_text_alone_is_causal_attention_and_empty_inputs_get_gradients(target):
    case = target.place(build_case([Video(0, 0, 0, 0, [Turn(7, 7, 3), Turn(5, 2, 0)])]))
    results = check(case, target.backend)
    assert results["scores"].shape == (2, 0)
    assert results["key_k_grad"].numel() == results["features_grad"].numel() == 0


@pytest.mark.parametrize(("closed", "unseen"), [(0, "k"), (1, "key_k")])
def test_a_logit_of_minus_infinity_gives_the_other_branch_exactly(target, closed, unseen):
    case = target.place(build_case([VIDEO]))
    case.router_logits[:, closed] = -torch.inf
    results = check(case, target.backend)
    rows = slice(VIDEO.lead, case.layout.segments[0].video.stop) if unseen == "k" else slice(None)
    getattr(case, unseen)[rows] *= -3
    assert torch.equal(run(case, target.backend)["out"], results["out"])
    assert not results[f"{unseen}_grad"][rows].any()
    assert not results["router_logits_grad"].any()


def test_logits_far_below_zero_are_still_a_softmax(target):
    case = build_case([VIDEO])
    case.q[..., 0], case.k[..., 0], case.key_k[..., 0] = 64, -32, -32
    results = run(target.place(case), target.backend)
    assert_accurate(target.place(case), {name: results[name] for name in ("out", "scores", "v_grad")})


def test_a_nan_in_use_is_not_hidden(target):
    case = target.place(build_case([VIDEO]))
    case.k[VIDEO.lead + 5] = torch.nan
    results = run(case, target.backend)
    assert results["out"].isnan().all()
    assert results["scores"].isnan().all()


def test_scale_multiplies_the_logits(target):
    case = target.place(build_case([VIDEO], head_dim=64))
    options = {"scale": 0.25, "backend": target.backend}
    out = dual_attention(*case.attention_inputs, case.layout, **options)
    scores = frame_scores(case.q, case.k, case.frame_of_row, case.layout, **options)
    assert_accurate(replace(case, q=case.q * 2), {"out": out, "scores": scores})


def test_the_text_grows_into_its_reserve(target):
    case = target.place(build_case([VIDEO._replace(turns=[Turn(31, 1, 1), Turn(95, 2, 0)])], gap=3))
    for _ in range(3):
        advance(case)
        check(case, target.backend)


def test_selection_ranks_ties_early_and_nan_last(target):
    layout = Layout([Segment(text=range(1), queries=1, frames=range(2, 9))], target.device)
    scores = torch.tensor([[torch.nan, -torch.inf, 0.0, 1e-40, -0.0, 1.0, 1.0]], device=target.device)
    features = torch.zeros(9, 1, 1, dtype=target.dtype, device=target.device)
    ranking = [7, 8, 5, 4, 6, 3, 2]
    for top_k in range(9):
        indices, _ = select_keyframes(scores, features, layout, top_k, backend=target.backend)
        assert indices.tolist() == sorted(ranking[:top_k])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_of_a_shared_frame_round_once_to_the_nearest(native, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    grads = torch.stack([every_value, every_value.roll(1025), every_value.roll(-3)])[:, None].to(native.device)
    layout = Layout([Segment(text=range(1), queries=1, frames=range(1))] * 3, native.device)
    features = torch.zeros_like(grads[:1], requires_grad=True)
    _, keyframes = select_keyframes(
        torch.zeros(3, 1, device=native.device), features, layout, 1, backend=native.backend
    )
    keyframes.backward(grads)
    expected = (grads[0].float() + grads[1] + grads[2]).to(dtype)
    torch.testing.assert_close(features.grad[0], expected, rtol=0, atol=0, equal_nan=True)


STRIDES = {
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "part of a wider tensor": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("stride", STRIDES)
def test_strides_change_nothing(native, stride):
    case = native.place(build_case([VIDEO]))
    strided = {name: STRIDES[stride](x) for name, x in vars(case).items() if torch.is_tensor(x) and x.ndim > 1}
    strided["frame_of_row"] = STRIDES["every other element"](case.frame_of_row)
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in strided.items()}
    assert_identical(run(replace(case, **strided), native.backend), run(replace(case, **copies), native.backend))


def test_offsets_past_two_to_the_31_elements(native, tmp_path):
    case = build_case([VIDEO]).to(native.device, torch.bfloat16)
    elements = 2**31 + 2**29
    if native.device == "cpu":  # A sparse file takes no memory but for the pages in use.
        memory = torch.from_file(str(tmp_path / "memory"), shared=True, size=elements, dtype=torch.bfloat16)
    else:
        memory = case.q.new_empty(elements)

    def spread(index, x):
        row_stride = (2**31 + 2**28) // (len(x) - 1) // 2**14 * 2**14
        assert row_stride * (len(x) - 1) > 2**31
        return memory.as_strided(x.shape, (row_stride, *x.stride()[1:]), 1024 * index).copy_(x)

    names = ("q", "k", "v", "key_k", "key_v", "out_grad", "features")
    case.scores[:, -1] = torch.inf
    far = replace(case, **{name: spread(index, getattr(case, name)) for index, name in enumerate(names)})
    results = run(far, native.backend)
    assert_identical(results, run(case, native.backend))
