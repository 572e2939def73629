import re
from pathlib import Path

import pytest

from divid.data import Prediction, read_predictions, write_predictions
from tests.data.rows import write_rows

STORED = Path(__file__).with_name("predictions_v1.jsonl")


def test_the_stored_format_reads_and_writes_unchanged(tmp_path):
    predictions = read_predictions(STORED)
    assert predictions[1] == Prediction("grounded_qa", (), "B", "B", {"keyframes": [1.5]})
    write_predictions(tmp_path / "p", predictions)
    assert (tmp_path / "p").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("spans", [[[65, 80]], [65, 80], ["1:05", "80"], [[65, 80, 0.9]]])
def test_other_tools_rows(tmp_path, spans):
    path = write_rows(tmp_path / "p", {"id": 14.0, "spans": spans, "answer": None, "model": "x"})
    assert read_predictions(path) == [Prediction("14", ((65, 80),), meta={"model": "x"})]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 0, "spans": []}, "duplicate id '0', first used on line 1"),
        ({"id": "1", "spans": [[float("nan"), 1]]}, "spans: NaN is not a time"),
        ({"id": "1", "spans": [["NaN", 1]]}, "spans: 'NaN' is not a time"),
        ({"id": "1", "spans": [[0, float("inf")]]}, "spans: inf is not a time"),
        ({"id": "1", "answer": float("nan")}, "answer: expected text, not NaN"),
        ({"id": "1", "span": [0, 1], "answer": "A"}, "unknown key 'span'; did you mean 'spans'?"),
        ({"id": "1", "output": "1 to 2 s"}, 'a prediction needs "spans", "answer" or "text"'),
        ({"spans": []}, 'a prediction needs an "id"'),
        ({"version": 2, "id": "1"}, "a prediction of version 2 needs a newer Divid"),
        ('{"id": "1", "spans": [[1', "the file is cut off"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=re.escape(f"p:2: {message}")):
        read_predictions(write_rows(tmp_path / "p", {"id": "0", "spans": []}, row))
