"""The table must hold just what `read_samples` gives, though most rows go into it by a quicker check."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divid.data import read_samples, sample_table
from divid.data.plain_samples import plain_task
from divid.data.sample_table import TASKS, SampleTable
from divid.storage.disk_cache import cache_home
from tests.data.rows import grounding, write_rows

CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "He."}]
GOOD = [
    {"video": "v.mp4", "query": "q", "spans": [[1, 2.5]], "duration": 9},
    {"video": [{"path": "v.mp4", "end": 4}], "caption": "c", "detailed": True, "spans": [[1, 2]]},
    {"video": "a/v.mp4", "question": "q", "options": ["x", "2"], "answer": "B", "spans": [[1, 2]], "end": 4},
    {"question": "q", "answer": "2", "id": 1},
    {"video": "v.mp4", "messages": CHAT, "version": 1},
]
TEXTS = ["x", "", " ", "\x1c", "\u3000", "\ud83d", "2", "A", "C", " B", 2, True, None]
TIMES = [0, 0.0, 1, 1.05, 2, 2.45, 4, 4.0, -1, "2", True, None, 1e12, float("nan")]
PATHS = ["v.mp4", "./v.mp4", " v.mp4", "a//v.mp4", "a/./v.mp4", "a/v.mp4/", "../v.mp4", "/v.mp4", ".v", "", 3, None]
PARTS = [
    [],
    ["v.mp4"],
    [{"path": "./v.mp4", "end": 4.0}],
    [{"path": "v", "start": 4, "end": 4}],
    [{"path": "v", "fps": 0}],
]
VALUES = {
    **dict.fromkeys(["query", "caption", "question", "answer", "type"], TEXTS),
    **dict.fromkeys(["start", "end", "duration"], TIMES),
    "id": ["0", "1", " 1", 1, 1.0, True, None, ""],
    "video": PATHS + PARTS,
    "spans": [[], [1, 2], [[2, 1]], [[2, 2]], [[1, 4.05]], [[1, 4.2]], [[1, 2, 3]], [[-1, 2]], [[1, True]], None],
    "options": [[], ["x"], ["x", " "], ["1", "2"], [1, 2], ["x"] * 27, "xy", None],
    "messages": [[], CHAT, CHAT[::-1], CHAT + CHAT[:1], [{"role": "system", "content": "s"}, *CHAT], None],
    "detailed": [True, False, "yes", None],
    "version": [1, 2, 0, True, "1", None],
    "meta": [{}, {"a": "\ud83d"}, {"a": 10**30}, [], None],
    "line": [1, None],
    "other": [1, None],
}
CHANGES = st.sampled_from([(key, value) for key, values in VALUES.items() for value in values])
ROWS = st.builds(lambda row, changes: row | dict(changes), st.sampled_from(GOOD), st.lists(CHANGES, max_size=2))


def assert_as_read(path):
    told, expected_errors = [], []
    expected = read_samples(path, on_error=expected_errors.append)
    table = SampleTable(path, None, told.append)
    good = [number for number in range(len(table)) if table.tasks[number] >= 0]
    assert list(map(str, told)) == list(map(str, expected_errors))
    assert [table[number] for number in good] == expected
    assert [TASKS[table.tasks[number]] for number in good] == [sample.task for sample in expected]
    pairs = {(frames, s.video_key) for frames, s in zip(table.frames()[good], expected, strict=True) if s.video}
    assert len(pairs) == len(dict(pairs)) == len({key for _, key in pairs})
    files = [[s.source] if isinstance(s.source, str) else [part["path"] for part in s.source or ()] for s in expected]
    absent = [(s.line, file) for s, own in zip(expected, files, strict=True) for file in own if not Path(file).exists()]
    assert [(line, os.fsdecode(file)) for line, file in table.absent(table.tasks >= 0)] == absent


def test_rows_as_divid_writes_them_take_the_quick_way():
    assert [plain_task(row) for row in GOOD] == ["grounding", "captioning", "grounded_qa", "qa", "chat"]


def test_every_change_of_one_value_reads_as_in_read_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_table, "_BATCH_ROWS", 50)
    rows = [row | {key: value} for key, values in VALUES.items() for value in values for row in GOOD]
    rows = [
        row if row.get("id") != 1 or index % 50 == 3 else row | {"id": f"n{index}"} for index, row in enumerate(rows)
    ]
    (tmp_path / "s.jsonl").write_text("{broken\n" + "".join(json.dumps(row) + "\n" for row in rows))
    assert_as_read(tmp_path / "s.jsonl")
    assert_as_read(tmp_path / "s.jsonl")  # Now from the cache.


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=20, max_size=40))
def test_changes_of_two_values_do_too(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "s.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_as_read(path)


def test_a_table_is_built_once_for_each_content_and_again_if_damaged(tmp_path):
    def entries():
        return {entry: entry.stat().st_ino for entry in cache_home().glob("samples/*/*.entry")}

    path = write_rows(tmp_path / "s.jsonl", grounding(query="one"))
    SampleTable(path, None, None)
    built = entries()
    assert (SampleTable(path, None, None)[0].query, entries()) == ("one", built)
    next(iter(built)).write_bytes(b"ARROW1")
    with pytest.warns(UserWarning, match="damaged"):
        assert SampleTable(path, None, None)[0].query == "one"
    assert SampleTable(write_rows(path, grounding(query="two")), None, None)[0].query == "two"


def test_with_no_cache_the_table_stays_in_memory(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "s.jsonl", grounding(), grounding(id="b", spans=[2, 1]))
    monkeypatch.setenv("DIVID_CACHE", str(path))
    with pytest.warns(UserWarning, match="nothing was cached"):
        assert_as_read(path)


def test_a_repeated_id_costs_only_its_own_row_in_any_block(tmp_path):
    ids = [{5: 2, 70: 3, 199: 150}.get(number, number) for number in range(200)]
    (tmp_path / "s.jsonl").write_text("".join(json.dumps(GOOD[0] | {"id": str(name)}) + "\n" for name in ids))
    assert_as_read(tmp_path / "s.jsonl")
    assert (SampleTable(tmp_path / "s.jsonl", None, str).tasks < 0).nonzero()[0].tolist() == [5, 70, 199]
