import json
import math

import pytest

from divid.tempgcap.candidates import FilterLog
from divid.tempgcap.recipe import Source
from divid.tempgcap.sources import read_source
from tests.tempgcap.inputs import Built, film, source, tarsier_row


def read(tmp_path, rows, subset="sub3", log=None, **settings):
    return read_source(subset, Source(**source(tmp_path, rows, **settings)), log or FilterLog())


def test_tarsier_rows_are_detailed_captions_of_a_file_or_a_stretch_of_it(tmp_path):
    rows = [
        tarsier_row("a.mp4", " Whole. "),
        tarsier_row("b.mp4", start_time="1:05", end_time=70),
        tarsier_row("c.mp4", start_time=2, end_time=-1),
        tarsier_row("d.mp4", start_frame=0, end_frame=100),
        tarsier_row("e.mp4", ""),
    ]
    found = read(tmp_path, rows, log=(log := FilterLog()), format="tarsier")
    assert [(each.video, each.span) for each in found] == [
        ("a.mp4", None),
        ("b.mp4", (65, 70)),
        ("c.mp4", (2, math.inf)),
    ]
    assert (found[0].caption, found[0].detailed, found[0].dataset) == ("Whole.", True, "VATEX")
    assert [(row["video"], row["filter"]) for row in log.dropped] == [
        ("d.mp4", "bad_record"),
        ("e.mp4", "bad_record"),
    ]


def test_own_rows_give_one_candidate_a_span(tmp_path):
    rows = [
        {"id": "a", "video": "v.mp4", "query": "q", "spans": [[1, 2], [3, 4]]},
        {"id": "b", "video": "v.mp4", "caption": "c", "detailed": True},
        {"id": "c", "video": "v.mp4", "caption": "c", "start": 1, "end": 3},
    ]
    assert [(each.id, each.span, each.caption, each.detailed) for each in read(tmp_path, rows)] == [
        ("sub3/own/a#0", (1, 2), "q", False),
        ("sub3/own/a#1", (3, 4), "q", False),
        ("sub3/own/b", None, "c", True),
        ("sub3/own/c", (1, 3), "c", False),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"video": "v.mp4", "spans": [1, 2]}, "set recaption"),
        ({"video": "v.mp4", "caption": "c"}, 'needs "spans"'),
        ({"video": ["v.mp4"], "caption": "c", "spans": [1, 2]}, "one file"),
        ({"video": "v.mp4", "caption": "c", "spans": [1, 2], "end": 5}, "either"),
        ({"video": "v.mp4", "caption": "c", "spans": [1, 2], "id": 0}, "comes twice"),
        ({"video": "v.mp4", "caption": "c", "spans": [1, 2], "version": 2}, "newer Divid"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"own.jsonl:2: .*{message}"):
        read(tmp_path, [{"video": "v.mp4", "caption": "c", "spans": [1, 2]}, row], "sub1")


@pytest.mark.parametrize("rows", [[], [{"video": "v.mp4"}], [{"messages": 3}], [{"messages": []}]])
def test_a_file_in_another_layout_is_refused(tmp_path, rows):
    with pytest.raises(ValueError, match=r"own\.jsonl"):
        read(tmp_path, rows, format="tarsier")


def test_didemo_and_activitynet_become_timestamp_guided_captions(tmp_path):
    film(tmp_path / "owner@N01_123_abc.mp4", [0] * 80)
    film(tmp_path / "abcdefghijk.mkv", [1] * 80)
    row = {"video": "owner@N01_123_abc.mov", "description": "a dog barks", "times": [[1, 1], [0, 0], [1, 1]]}
    didemo = [row | {"annotation_id": 7}, row | {"annotation_id": 8, "description": " "}]
    (tmp_path / "train_data.json").write_text(json.dumps(didemo))
    entry = {"duration": 8, "timestamps": [[1, 2.5], [6, 3]], "sentences": [" A man waves. ", "Reversed."]}
    (tmp_path / "train.json").write_text(json.dumps({"v_abcdefghijk": entry}))
    sources = [
        {"name": name, "format": name, "annotations": str(tmp_path)} for name in ("didemo", "activitynet_captions")
    ]

    built = Built(tmp_path, sub1={"sources": sources})

    assert [(each.task, each.caption, each.spans, each.detailed) for each in built.samples] == [
        ("captioning", "a dog barks", ((5.0, 8.0),), False),
        ("captioning", "A man waves.", ((1.0, 2.5),), False),
    ]
    assert built.kept["7"].meta["annotated"] == [5, 10]
    assert [each.end for each in built.samples] == [30, None]
    assert [row["filter"] for row in built.rows] == ["bad_record", "bad_span"]
