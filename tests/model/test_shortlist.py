"""Which frames a question sees in full."""

import numpy as np
import pytest
import torch

from divid.model.block import frame_scores_by_head
from divid.model.shortlist import (
    LearnedVote,
    attended_frames,
    covering_shortlist,
    differences,
    likely_frames,
    spaced_shortlist,
)
from divid.ops import frame_scores
from tests.ops.cases import random_case

NEUTRAL = np.linspace(1, 9, 32, dtype=np.float32)[None]  # Later frames draw more, whatever is asked.


def test_a_frame_that_the_question_adds_to_is_singled_out_however_little_it_draws():
    votes = NEUTRAL + np.random.default_rng(0).normal(0, 0.3, NEUTRAL.shape).astype(np.float32)
    assert attended_frames(votes, NEUTRAL) == []
    votes[0, 2] += 3
    assert attended_frames(votes, NEUTRAL) == [2]


def test_a_trained_vote_listens_only_to_the_heads_that_it_weighs():
    neutral = torch.full((1, 2, 32), 0.01)
    attention = neutral.clone()
    attention[0, 0, 5] = attention[0, 1, 20] = 0.05
    vote = LearnedVote(1, 2)
    assert likely_frames(vote.chances(attention, neutral)) == []
    vote.weight[0, 0] = 2
    assert likely_frames(vote.chances(attention, neutral)) == [5]


@pytest.mark.parametrize("seed", range(4))
def test_the_mean_of_the_scores_by_head_is_the_operators(seed):
    case = random_case(seed, torch.float32)
    given = case.q, case.k, case.frame_of_row, case.layout
    torch.testing.assert_close(frame_scores_by_head(*given).mean(1), frame_scores(*given).clamp(min=0))


def test_with_nothing_singled_out_the_spaced_shortlist_spreads_out_and_avoids_repeats():
    chosen = spaced_shortlist([], range(32), 8)
    assert len(chosen) == 8 and max(min(abs(frame - near) for near in chosen) for frame in range(32)) <= 3
    same_as = [0] * 30 + [30, 31]
    assert spaced_shortlist([], same_as, 3)[1:] == [30, 31]
    assert len(spaced_shortlist([], same_as, 5)) == 5


def test_the_covering_shortlist_is_evenly_spaced_unless_a_scene_would_go_unseen():
    assert covering_shortlist([], differences(torch.zeros(32, 1, 1)), range(32), 7) == [2, 6, 11, 16, 20, 25, 29]
    scenes = np.repeat([0, 1, 0], [13, 2, 17])
    assert covering_shortlist([], differences(torch.eye(2)[scenes]), range(32), 7) == [2, 6, 13, 16, 20, 25, 29]


def test_a_singled_out_frame_does_not_displace_the_only_frame_of_a_scene():
    shots = torch.eye(4)[np.repeat([0, 1, 2, 3], [17, 5, 2, 8])] * torch.tensor([1, 1, 4, 1])
    assert covering_shortlist([22], differences(shots), range(32), 7) == [2, 6, 11, 16, 20, 22, 29]


def test_singled_out_frames_take_at_most_half_the_places_and_a_repeat_takes_none():
    unlike, same_as = differences(torch.zeros(32, 1, 1)), [0, 0, *range(2, 32)]
    assert covering_shortlist([0, 1, 2, 3, 4], unlike, same_as, 6) == [0, 2, 3, 18, 24, 29]
    assert covering_shortlist([1], unlike[:2, :2], [0, 1], 6) == [0, 1]
