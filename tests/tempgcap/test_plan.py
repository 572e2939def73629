from collections import Counter

import numpy as np
import pytest

from divid.tempgcap.plan import plan_stitches
from divid.tempgcap.recipe import Sub3


def unit_rows(count, width, seed):
    rows = np.random.default_rng(seed).normal(size=(count, width))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float16)


def plan(text, visual, captions=None, videos=None, seed=0, **settings):
    own = range(len(text))
    return plan_stitches(text, visual, captions or own, videos or own, Sub3(**settings), np.random.default_rng(seed))


def test_every_video_keeps_every_rule():
    text, visual = unit_rows(900, 4, 0), unit_rows(900, 4, 1)  # So narrow that many pairs are alike.
    captions, videos = [clip // 2 for clip in range(900)], [clip % 7 for clip in range(900)]
    orders = plan(text, visual, captions, videos, max_distractor_uses=8).orders
    uses, positions = Counter(), Counter()
    for target, order in enumerate(orders):
        others = [clip for clip in order if clip != target]
        assert len({captions[clip] for clip in order}) == len(order) == len(others) + 1
        assert (text[others].astype(float) @ text[target]).max() <= 0.5
        assert (visual[others].astype(float) @ visual[target]).max() <= 0.4
        assert videos[target] not in {videos[clip] for clip in others}
        uses.update(captions[clip] for clip in others)
        positions[len(order), order.index(target)] += 1
    assert max(uses.values()) == 8
    assert {parts for parts, _ in positions} == {3, 4, 5}
    for parts in (3, 4, 5):
        counts = [positions[parts, at] for at in range(parts)]
        assert max(counts) - min(counts) <= 1
        assert 250 < sum(counts) < 350


@pytest.mark.parametrize(
    ("which", "limit", "words"), [(0, 0.5, "1 had too similar a caption"), (1, 0.4, "1 too similar frames")]
)
def test_a_distractor_just_over_a_threshold_is_rejected_and_one_just_under_is_taken(which, limit, words):
    def first_order(cosine):
        rows = [np.eye(3, dtype=np.float16), np.eye(3, dtype=np.float16)]
        rows[which][1, :2] = cosine, (1 - cosine**2) ** 0.5
        return plan(*rows).orders[0]

    assert sorted(first_order(limit - 0.005)) == [0, 1, 2]
    assert words in first_order(limit + 0.005)


def test_targets_are_dropped_once_every_caption_is_used_up():
    orders = plan(np.eye(20), np.eye(20), max_distractor_uses=1).orders
    used = [clip for target, order in enumerate(orders) if isinstance(order, list) for clip in order if clip != target]
    assert len(used) == len(set(used)) >= 18
    assert sum(isinstance(order, str) for order in orders) >= 10


def test_the_seed_decides_the_plan():
    rows = unit_rows(50, 64, 0)
    assert plan(rows, rows, seed=1).orders == plan(rows, rows, seed=1).orders != plan(rows, rows, seed=2).orders


def test_a_target_that_is_like_every_clip_meets_only_a_few_of_them():
    rows = np.ones((500, 1), np.float16)
    for order in plan(rows, rows, max_draws=16).orders:
        assert "among 15 " in order or "among 16 " in order
