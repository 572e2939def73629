import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divid import parse_spans
from divid.data import Prompts


def test_every_recorded_answer(shared):
    rows = [json.loads(line) for line in (shared / "data/answers/spans.jsonl").read_text().splitlines()]
    assert len(rows) >= 47
    for row in rows:
        assert parse_spans(row["text"], row["duration"]) == [tuple(span) for span in row["spans"]], row["text"]


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("from the 3rd to the 5th second", [(3, 5)]),
        ("from second 3 to second 9", [(3, 9)]),
        ("from minute 2 to minute 3", [(120, 180)]),
        ("from the 5-second mark to the 10-second mark", [(5, 10)]),
        ("from about 4 s to around 9 s", [(4, 9)]),
        ("between the 12th and 20th seconds", [(12, 20)]),
        ("from 1,200 to 1,250.5 seconds", [(1200, 1250.5)]),
        ("from 12,5 to 20,5 seconds", [(12.5, 20.5)]),
        ("[1,200]", [(1, 200)]),
        ("[[2,6],[40,52]]", [(2, 6), (40, 52)]),
        ("[[2.0, 6.0, 0.93]]", [(2, 6)]),
        ("[\n  [\n    2,\n    6\n  ]\n]", [(2, 6)]),
        ('["00:10", "00:25"]', [(10, 25)]),
        ("(3.5, 8)", [(3.5, 8)]),
        ("3.5, 8", [(3.5, 8)]),
        ("3-5,8-10", [(3, 5), (8, 10)]),
        ("It shows at 3-5, 8-10 and 20-22 seconds.", [(3, 5), (8, 10), (20, 22)]),
        ("from 3 to 5 and from 8 to 10 seconds", [(3, 5), (8, 10)]),
        ("It happens from 3 to 5.", [(3, 5)]),
        ("The event happens in 24.3 - 30.4", [(24.3, 30.4)]),
        ("B. 12 to 20", [(12, 20)]),
        ("- 3 to 5 s\n- 8 to 9 s", [(3, 5), (8, 9)]),
        ("Step 1 - 5 to 9 seconds", [(5, 9)]),
        ("Clip 2 - 0:05 - 0:12", [(5, 12)]),
        ("<12.5> to <20.0>", [(12.5, 20)]),
        ("<time>4.5 - 9 seconds</time>", [(4.5, 9)]),
        ("<start>4</start><end>9</end>", [(4, 9)]),
        ("{4} to {9} seconds", [(4, 9)]),
        ('{"end": 9, "start": 4}', [(4, 9)]),
        ('[{"start": 1, "end": 2}, {"start": 5, "end": 8}]', [(1, 2), (5, 8)]),
        ('{"start_ms": 1500, "end_ms": 2500}', [(1.5, 2.5)]),
        ("start=4.0, end=9.5", [(4, 9.5)]),
        ("It begins at 0:10 and continues until 0:25.", [(10, 25)]),
        ("It starts at 10 seconds and lasts for 5 seconds.", [(10, 15)]),
        ("It starts at 4 s, when 2 men enter, and ends at 9 s.", [(4, 9)]),
        ("He stirs for 3 to 4 seconds, from 10 to 14 seconds.", [(10, 14)]),
        ("1h2m3s to 1h5m", [(3723, 3900)]),
        ("from 1 hour, 2 minutes to 1.5 hours", [(3720, 5400)]),
        ("between 1 minute and 90 seconds", [(60, 90)]),
        ("500 ms to 1500 ms", [(0.5, 1.5)]),
        ("from .5 to 2 s", [(0.5, 2)]),
        ("1:05.1 to 1:05.7", [(65.1, 65.7)]),
        ("75:10 - 80:00", [(4510, 4800)]),
        ("从3秒到1分5秒", [(3, 65)]),
        ("12\u00a0s \u2014 20\u00a0s", [(12, 20)]),
        ("<think>Maybe 1 to 2 seconds.</think> From 5 to 8 seconds.", [(5, 8)]),
        ("First 1 to 2 s, but <answer>5 to 8</answer>", [(5, 8)]),
        ("<answer>B</answer> From 5 to 8 seconds.", [(5, 8)]),
        ("<think>Maybe 1 to 2 seconds", []),
        ("<5><9.5>", [(5, 9.5)]),
        ("| 1 | 0:05 | 0:12 | eggs |", [(5, 12)]),
        ("from the beginning of the video until 9 seconds", [(0, 9)]),
        ("The score is 2-1.", []),
        ("It was filmed on 2021-03-04.", []),
        ("2021-03-04", []),
        ("The shop is open from 9:00 to 5:00 pm.", []),
        ("from 10 to 20 percent", []),
        ("frames 3 to 5", []),
        ("The box is [10, 20, 30, 40].", []),
        ("At 5 seconds.", []),
    ],
)
def test_spellings(text, spans):
    assert parse_spans(text) == spans


def test_the_end_needs_a_duration():
    assert parse_spans("From 5 seconds to the end of the video.", 30.25) == [(5, 30.25)]
    assert parse_spans("From 5 seconds to the end of the video.") == []
    assert parse_spans("From 5 seconds to the end of the song.", 30) == []


tenths = st.integers(0, 10**6).map(lambda n: n / 10)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(tenths, tenths).map(lambda span: tuple(sorted(span))), min_size=1, max_size=5),
    st.sampled_from(["B", "2", "It starts at 3", "4 to 6 people", "for a second"]),
)
def test_what_we_write_we_read(spans, answer):
    prompts = Prompts()
    for text in prompts.answer_grounding(spans), prompts.answer_question(answer, spans), prompts.ask_caption(spans):
        assert parse_spans(text) == spans


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"0159.,:-[] \nsm\u0663\u00b2", " to ", "start ", "end ", "from "])).map("".join))
def test_any_text_gives_spans_inside_the_video(text):
    assert all(0 <= start <= end <= 30 for start, end in parse_spans(text, 30))


@pytest.mark.parametrize("piece", ["1", "1:", "[", " ", "1,", "start ", "<think>", "<answer>", "-"])
def test_a_model_stuck_in_a_loop_names_no_span(piece):
    assert parse_spans(piece * 20_000) == []


@pytest.mark.parametrize("duration", [-1, math.nan])
def test_bad_duration(duration):
    with pytest.raises(ValueError, match="duration"):
        parse_spans("1 to 2 s", duration)
