import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divid.evaluation import grounding_metrics, iop, iou
from divid.evaluation.metrics import set_iou

span = st.tuples(st.integers(0, 12), st.integers(0, 12))


def seconds(*spans):
    return {second for start, end in spans for second in range(start, end)}


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(span, min_size=1, max_size=4), st.lists(span, min_size=1, max_size=4))
def test_metrics_equal_a_count_of_whole_seconds(predicted, true):
    def share(part, whole):
        return len(part) / len(whole) if part else 0

    ours, theirs = seconds(*predicted), seconds(*true)
    assert set_iou(predicted, true) == share(ours & theirs, ours | theirs)
    ours, theirs = seconds(predicted[0]), seconds(true[0])
    assert iou(predicted[0], true[0]) == share(ours & theirs, ours | theirs)
    if predicted[0][0] != predicted[0][1]:
        assert iop(predicted[0], true[0]) == share(ours & theirs, ours)


def test_an_instant_is_inside_or_not():
    assert [iop((time, time), (2, 4)) for time in (1, 2, 3, 4, 5)] == [0, 1, 1, 1, 0]


def test_the_first_prediction_meets_the_best_true_span():
    predicted = [[(0, 5), (20, 30)], [], [(0, 4)], [(1, 2)]]
    true = [[(20, 30), (0, 10)], [(0, 1)], [(0, 4)], [(0, 4)]]
    assert grounding_metrics(predicted, true) == {"R@0.3": 50, "R@0.5": 50, "R@0.7": 25, "mIoU": 43.75}
    with pytest.raises(ValueError, match="got 1 for 4"):
        grounding_metrics(predicted[:1], true)
