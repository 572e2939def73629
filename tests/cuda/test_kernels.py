"""The CUDA kernels against float64. Each test runs in the emulator, and on a GPU where there is one."""

from dataclasses import replace

import pytest
import torch

from divid.ops import Layout, Segment
from divid.ops.cases import Turn, Video
from tests.ops.cases import advance, assert_accurate, assert_identical, build_case, overlapping_case, random_case, run

DTYPES = [torch.bfloat16, torch.float16]
SHARED_AND_RAGGED = [
    Video(5, 11, 3, 16, [Turn(70, 33, 20), Turn(9, 1, 0)]),
    Video(0, 2, 0, 9, [Turn(9, 9, 9)]),
    Video(0, 0, 0, 0, [Turn(3, 2, 1)]),
]


def results_of(case, target, *arguments, **options):
    return {name: x.cpu() for name, x in run(case.to(target.device), target.kernels(*arguments, **options)).items()}


def check(case, target, *arguments, **options):
    results = results_of(case, target, *arguments, **options)
    assert_accurate(case, results)
    return results


def select(target, segments, scores, features, top_k):
    layout = Layout(segments, target.device)
    selected = sum(min(top_k, len(s.frames)) for s in segments)
    scores = scores.to(target.device)
    return target.kernels().select_keyframes(scores, features, layout._table, layout._bounds, top_k, selected)


def with_frames(frames):
    return Segment(text=range(1), frames=frames, queries=1)


@pytest.mark.parametrize("workers", [1, 108])  # long splits, and short ones
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", DTYPES)
def test_results_match_float64_whatever_the_order_of_threads(target, dtype, head_dim, workers):
    case = build_case(SHARED_AND_RAGGED, dtype, head_dim=head_dim, patches=50, gap=3)
    assert_identical(check(case, target, workers), results_of(case, target, workers, reverse=True))


@pytest.mark.parametrize("make_case", [random_case, overlapping_case])
@pytest.mark.parametrize("seed", range(16))
def test_generated_layouts(target, make_case, seed):
    check(make_case(seed, DTYPES[seed % 2], (64, 128)), target, (108, 4, 1)[seed % 3], reverse=seed % 4 >= 2)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (28, 4), (64, 1), (71, 1)])
def test_any_group_size(target, heads, kv_heads):
    check(build_case([Video(2, 5, 1, 16, [Turn(6, 3, 2)])], torch.bfloat16, heads=heads, kv_heads=kv_heads), target)


@pytest.mark.parametrize("rows", [63, 64, 65, 128])
def test_lengths_at_the_edge_of_a_tile(target, rows):
    videos = [Video(rows, 1, 0, rows, [Turn(rows, rows, rows)])]
    check(build_case(videos, torch.float16, heads=1, kv_heads=1, patches=rows), target, 1)


def test_more_segments_than_a_block_has_threads(target):
    videos = [Video(1, 3, 0, 2, [Turn(2, 1, 1)] * 70), Video(0, 1, 0, 2, [Turn(1, 1, 1)] * 70)]
    check(build_case(videos, torch.bfloat16, heads=2, kv_heads=1, top_k=2, patches=1), target)


def test_more_splits_than_a_warp_has_lanes(target):
    check(build_case([Video(16, 200, 7, 16, [Turn(5, 1, 1)])], torch.bfloat16, heads=2, kv_heads=1), target)


def test_text_alone(target):
    check(build_case([Video(0, 0, 0, 0, [Turn(200, 150, 0)])], torch.bfloat16, heads=2, kv_heads=1), target)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_far_from_zero(target, sign):
    case = build_case(SHARED_AND_RAGGED, heads=2, kv_heads=1)
    case.q[..., 0], case.k[..., 0], case.key_k[..., 0] = 64 * sign, 32, 32
    check(case.to(dtype=torch.float16), target)


@pytest.mark.parametrize(("closed", "unseen"), [(0, "v"), (1, "key_v")])
def test_a_router_logit_of_minus_infinity_shuts_its_branch_exactly(target, closed, unseen):
    case = build_case([Video(2, 5, 1, 16, [Turn(20, 20, 20)])], torch.bfloat16)
    case.router_logits[:, closed] = -torch.inf
    segment = case.layout.segments[0]
    rows = list(segment.keys if closed else segment.video)
    results = check(case, target)
    assert not results["router_logits_grad"].any()
    assert not results[f"{unseen}_grad"][rows].any()
    getattr(case, unseen)[rows] += 100
    assert torch.equal(results_of(case, target)["out"], results["out"])


def test_one_plan_serves_every_step_of_decoding(target):
    case = build_case([Video(2, 4, 1, 16, [Turn(62, 1, 0), Turn(1, 1, 0)])], torch.bfloat16, gap=4)
    for _ in range(4):
        advance(case)
        check(case, target)


def test_nan_in_a_used_row_is_not_hidden(target):
    case = build_case([Video(2, 5, 1, 16, [Turn(4, 4, 4)])], torch.bfloat16, heads=1, kv_heads=1)
    case.k[case.layout.segments[0].video[70]] = torch.nan
    results = results_of(case, target, allow_nan=True)
    assert all(results[name].isnan().all() for name in ("scores", "out", "q_grad"))


def test_offsets_past_2_to_the_31_elements(target):
    case = build_case([Video(2, 5, 1, 16, [Turn(4, 4, 4)])], torch.bfloat16, heads=4, top_k=5).to(target.device)
    # On a CPU, pages that nobody touches take no memory.
    memory = torch.empty(2**31 + 2**28, dtype=torch.bfloat16, device=target.device)

    def spread(x, axis, offset):
        strides = list(x.stride())
        strides[axis] = -(-(2**31 + 2**27) // (x.shape[axis] - 1) // 2**17) * 2**17
        return memory.as_strided(x.shape, strides, offset).copy_(x)

    names = ("q", "k", "v", "key_k", "key_v", "out_grad", "features")
    expected = run(case, target.kernels())
    for axis in (0, 1):
        far = {name: spread(getattr(case, name), axis, 2**14 * i) for i, name in enumerate(names)}
        assert_identical(run(replace(case, **far), target.kernels()), expected)


@pytest.mark.parametrize("frames", [1, 127, 129, 1280])
def test_selection_follows_a_stable_sort(target, frames):
    generator = torch.Generator().manual_seed(frames)
    bits = torch.randint(-(2**31), 2**31, (frames,), generator=generator, dtype=torch.int32)
    neighbours = torch.randint(0, 6, (frames,), generator=generator, dtype=torch.int32)
    specials = torch.tensor([0.0, -0.0, torch.nan, -torch.inf, torch.inf, 1e-45])[neighbours]
    scores = torch.stack([bits.view(torch.float32), (neighbours + 2**30).view(torch.float32), specials])
    features = torch.arange(frames, dtype=torch.float32, device=target.device).view(-1, 1, 1)
    top_k = min(frames, 100)
    indices, keyframes = select(target, [with_frames(range(frames))] * 3, scores, features, top_k)
    expected = (-scores).sort(stable=True).indices[:, :top_k].sort().values.flatten()
    assert indices.tolist() == keyframes.flatten().tolist() == expected.tolist()


@pytest.mark.parametrize("elements", [0, 1, 9001, 3 * 4096 + 8])
@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES])
def test_frames_of_any_size_are_gathered_and_their_gradients_summed(target, dtype, elements):
    generator = torch.Generator().manual_seed(0)
    features, grad = (torch.randn(n, 1, elements, generator=generator).to(target.device, dtype) for n in (5, 4))
    scores = torch.tensor([[0.0, 2, 1, 3], [5, 0, 4, 0]])
    indices, keyframes = select(target, [with_frames(range(4)), with_frames(range(1, 5))], scores, features, 2)
    assert indices.tolist() == [1, 3, 1, 3]
    assert torch.equal(keyframes, features[indices])
    expected = torch.zeros_like(features, dtype=torch.float32).index_add_(0, indices, grad.float()).to(dtype)
    assert torch.equal(target.kernels().select_keyframes_backward(grad, indices, 5), expected)


@pytest.mark.parametrize("hidden", [3, 64])
def test_slices_of_joined_features_and_router_logits_are_read_in_place(target, hidden):
    case = build_case(SHARED_AND_RAGGED[:1], torch.bfloat16, heads=2, kv_heads=1).to(target.device)
    joined = torch.randn(11, 90, 3 * hidden, generator=torch.Generator().manual_seed(0)).to(case.q)
    features = joined[:, :, hidden : 2 * hidden]
    indices, keyframes = select(target, case.layout.segments, case.scores, features, 3)
    assert torch.equal(keyframes, features[indices])
    expected = run(case, target.kernels())
    for dtype in (torch.float32, *DTYPES):
        logits = case.router_logits.to(dtype).T.contiguous().T
        assert_identical(run(replace(case, router_logits=logits), target.kernels()), expected)


def test_what_has_no_kernel_or_overflows_an_index_is_refused(target):
    case = build_case([Video(0, 1, 0, 1, [Turn(1, 1, 1)])], torch.bfloat16, head_dim=32)
    with pytest.raises(RuntimeError, match="head_dim 64 or 128"):
        results_of(case, target)
    layout = Layout([Segment(text=range(2**30), frames=range(1), queries=2**30)], target.device)
    rows = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device=target.device).expand(2**30, 4, 64)
    with pytest.raises(RuntimeError, match="queries x heads is 4294967296"):
        target.kernels().frame_scores(rows, rows, case.frame_of_row, layout._table, layout._bounds, 1.0)
