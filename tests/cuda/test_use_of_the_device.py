"""What the emulator counts: launches, working blocks, bank conflicts and sectors. `pytest -s` prints the counts."""

from dataclasses import replace

import pytest
import torch

from divid.bench.shapes import PATCHES, TOP_K, videos_of
from divid.ops import Layout
from divid.ops.cases import Turn, Video, make_case, pack
from tests.cuda.machine_code import PRODUCTS
from tests.emulator import A100_MULTIPROCESSORS, Emulator
from tests.ops.cases import advance, build_case, run

SHAPES = videos_of()
WITH_PRODUCTS = set(PRODUCTS)
MOVING_FRAMES = {"gather_keyframes", "sum_keyframe_gradients"}


def launches_of(case, *arguments, **options):
    emulator = Emulator()
    run(case, emulator.kernels(*arguments, **options))
    return emulator.launches()


def hollow_case(shape, heads, kv_heads):
    """A benchmark's shapes, with one row of data under each tensor."""
    segments, frame_of_row = pack(SHAPES[shape], TOP_K, PATCHES)
    case = make_case(segments, frame_of_row, heads=1, kv_heads=1, head_dim=1, top_k=TOP_K, frame_shape=(1, 1))
    rows = dict.fromkeys(("q", "out_grad"), (heads, 128)) | dict.fromkeys(("k", "v", "key_k", "key_v"), (kv_heads, 128))
    rows["features"] = (PATCHES, heads * 128)
    hollow = {name: torch.zeros(row).bfloat16().expand(len(getattr(case, name)), *row) for name, row in rows.items()}
    grad = torch.empty(len(case.keyframes_grad), *rows["features"], dtype=torch.bfloat16)
    return replace(case, **hollow, keyframes_grad=grad)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 2), (28, 4)])
def test_every_benchmark_shape_has_work_for_all_of_an_a100(heads, kv_heads, shape):
    case = hollow_case(shape, heads, kv_heads)
    launches = {launch.name: launch for launch in launches_of(case, survey=True)}
    votes = case.layout.segments[0].voters > 0
    expected = WITH_PRODUCTS if votes else WITH_PRODUCTS - {"sum_split", "weigh_keys"}
    working = {name: launch.blocks_with_mma for name, launch in launches.items() if name in expected}
    print(f"\n{shape} {heads}/{kv_heads}: {working}")
    assert set(working) == expected
    assert min(working.values()) >= A100_MULTIPROCESSORS
    assert min(launches[name].blocks_with_store for name in MOVING_FRAMES) >= A100_MULTIPROCESSORS


def test_a_layer_takes_six_launches_and_a_step_of_decoding_two():
    case, emulator = build_case([Video(2, 40, 1, 16, [Turn(9, 9, 9)] * 3)], torch.bfloat16), Emulator()
    kernels, layout = emulator.kernels(), (case.layout._table, case.layout._bounds)
    kernels.dual_attention(case.attention_inputs, *layout, 1.0, False)
    assert len(emulator.launches()) == 2
    scores = kernels.frame_scores(case.q, case.k, case.frame_of_row, *layout, 1.0)
    kernels.select_keyframes(scores, case.features, *layout, 3, 9)
    assert len(emulator.launches()) == 6


def test_grids_stay_the_same_while_the_text_grows():
    case = build_case([Video(2, 4, 1, 16, [Turn(64, 1, 1)])], torch.bfloat16, gap=1)
    before = launches_of(case)
    advance(case)
    after = launches_of(case)
    assert [launch.blocks for launch in after] == [launch.blocks for launch in before]
    assert sum(launch.mmas for launch in after) > sum(launch.mmas for launch in before)


def test_a_tile_in_which_regions_meet_is_walked_once():
    case = build_case([Video(16, 1, 0, 16, [Turn(32, 32, 0)])], torch.bfloat16, heads=2, kv_heads=1, head_dim=128)
    without_keys = replace(case, layout=Layout([replace(case.layout.segments[0], keys=range(0))]))
    steps, warps, mmas_a_step = 2, 4, 128
    assert launches_of(without_keys)[-1].mmas == steps * warps * mmas_a_step


@pytest.mark.parametrize("head_dim", [64, 128])
def test_no_bank_conflicts_and_whole_sectors(head_dim):
    videos = [Video(16, 12, 7, 16, [Turn(40, 33, 25), Turn(70, 1, 0)])]
    case = build_case(videos, torch.bfloat16, heads=12, head_dim=head_dim, patches=64)
    for launch in launches_of(case, 2, count=True):
        assert launch.bank_conflicts == 0, launch.name
        if launch.name in WITH_PRODUCTS:
            print(f"\n{launch.name}: {launch.copies.efficiency:.1%} of the sectors that cp.async moves is wanted")
            assert launch.shared_requests > launch.mmas / 2
            assert launch.copies.efficiency > 0.998, launch.name
        if launch.name in WITH_PRODUCTS - {"weigh_keys"}:  # That one stores little, some of it eight bytes a block.
            assert launch.stores.efficiency > 0.95, launch.name
        if launch.name == "weigh_keys":  # It alone has plain loads in its main loop.
            assert launch.loads.efficiency > 0.8
