import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divid.video.sampling import spread_evenly


def test_each_sample_is_in_the_middle_of_its_slot():
    assert spread_evenly(np.arange(100) / 10, 5, 0, 10).tolist() == [10, 30, 50, 70, 90]


def test_a_long_still_is_given_once():
    times = np.array([0, 0.1, 0.2, 9.8, 9.9])
    assert spread_evenly(times, 4, 0, 10).tolist() == [2, 3]


def test_a_window_leaves_out_a_frame_that_began_before_it_unless_it_is_a_still():
    assert spread_evenly(np.arange(10) / 10, 99, 0.21, 0.6).tolist() == [3, 4, 5]
    assert spread_evenly(np.arange(10) / 10, 99, 0.21, 0.22).tolist() == [2]
    assert spread_evenly(np.array([0, 5, 5.1]), 99, 2, 5.2).tolist() == [0, 1, 2]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([23.976, 25, 30, 60]))
def test_a_steady_video_gives_as_many_frames_as_it_can(frames, count, fps):
    edges = np.round(np.arange(frames + 1) / fps, 3)  # As Matroska stores them.
    assert len(spread_evenly(edges[:-1], count, 0, edges[-1])) == min(frames, count)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=80), st.integers(1, 40))
def test_every_slot_shows_a_chosen_frame_and_none_is_chosen_twice(milliseconds, count):
    edges = np.cumsum([0, *milliseconds]) / 1000
    chosen = spread_evenly(edges[:-1], count, 0, edges[-1])
    assert len(chosen) <= count
    assert (np.diff(chosen) > 0).all()
    slots = np.linspace(0, edges[-1], count + 1)
    assert ((edges[chosen] < slots[1:, None]) & (edges[chosen + 1] > slots[:-1, None])).any(axis=1).all()


@pytest.mark.parametrize("presampled", [False, True])
@pytest.mark.parametrize(
    ("times", "start", "end", "frames"),
    [
        ([0, 10, 30, 31], 2, 30, [0, 1]),
        ([0, 10, 30, 31], 9.8, 30, [0, 1]),
        ([0, 10, 20, 30], 12, 40, [1, 2, 3]),
        ([0, 10, 30, 31], 9.9996, 30, [1]),  # A start that was meant to be 10.
    ],
)
def test_a_window_that_begins_in_a_still_keeps_it(times, start, end, frames, presampled):
    assert spread_evenly(np.array(times, float), 8, start, end, presampled=presampled).tolist() == frames
