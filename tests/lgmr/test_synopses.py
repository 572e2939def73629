import pytest

from divid.lgmr.synopses import read_paragraphs, read_synopses, with_durations, without_empty_spans
from divid.video.write import write_video
from tests.data.rows import grounding, write_rows
from tests.lgmr.small import colour_frames, paragraph


def test_synopground_rows_are_grouped_by_video_and_ordered_by_number(tmp_path):
    rows = [
        paragraph(paragraph_number="10", relevant_windows=["0:20", 25], query=" The end. "),
        paragraph(qid="8-1", duration=50),
        paragraph(paragraph_number=2),
    ]
    first, second = read_synopses(write_rows(tmp_path / "a.jsonl", *rows), "synopground")
    assert (first.name, first.duration, second.name, second.duration) == ("7_0", 30, "8_1", 50)
    assert [(p.id, p.text, p.spans) for p in first.paragraphs] == [
        ("7-0_2", None, ((3, 9),)),
        ("7-0_10", "The end.", ((20, 25),)),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (paragraph(), "paragraph 0 of '7-0' comes twice"),
        (paragraph(paragraph_number=1, query=" "), "the paragraph is empty"),
        (paragraph(paragraph_number=1, duration=31), "the duration is 31.0, but 30.0"),
        (paragraph(paragraph_number=1.5), "paragraph_number is '1.5'"),
        (paragraph(qid="b", relevant_windows=[]), "relevant_windows is empty"),
        (paragraph(qid="b", duration=0), "duration is 0"),
        (paragraph(qid="a/b"), "qid is 'a/b'"),
        (grounding(), "the key 'qid' is missing"),
    ],
)
def test_a_bad_synopground_row_is_named(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"a.jsonl:2: {message}"):
        read_synopses(write_rows(tmp_path / "a.jsonl", paragraph(), row), "synopground")


def test_samples_keep_the_files_order_and_not_their_spans(tmp_path):
    rows = [
        grounding(id="late", spans=[20, 30]),
        grounding(id="other", video="w.mp4"),
        grounding(id="early", query=None, caption="It begins."),
        grounding(id="window", start=2, end=9),
    ]
    synopses = read_synopses(write_rows(tmp_path / "a.jsonl", *rows))
    assert [[p.id for p in synopsis.paragraphs] for synopsis in synopses] == [["late", "early"], ["other"], ["window"]]
    assert (synopses[0].name, synopses[0].source) == ("v", str(tmp_path / "v.mp4"))
    assert (synopses[2].start, synopses[2].end) == (2, 9)


def test_a_question_is_no_paragraph(tmp_path):
    with pytest.raises(ValueError, match=r"a\.jsonl:1: a paragraph is a sample with"):
        read_synopses(write_rows(tmp_path / "a.jsonl", grounding(query=None, question="Who?", answer="He")))


def test_spans_outside_the_video_are_reported_and_not_trained_on(tmp_path):
    rows = [paragraph(relevant_windows=[[40, 50], [25, 35]]), paragraph(qid="b", relevant_windows=[9, 3])]
    file = write_rows(tmp_path / "a.jsonl", *rows)
    with pytest.warns(UserWarning, match=r"a\.jsonl:1: a span reaches outside its video \(1 of 2\)"):
        synopses = with_durations(read_synopses(file, "synopground"), measure_all=False)
    with pytest.warns(UserWarning, match="left out") as caught:
        (kept,) = without_empty_spans(synopses)
    assert (len(caught), kept.paragraphs[0].spans) == (2, ((25, 35),))


def test_a_video_that_is_shorter_than_stated_loses_the_spans_past_its_end(tmp_path):
    write_video(tmp_path / "v.mp4", colour_frames(("red", 8)), 1)
    file = write_rows(tmp_path / "a.jsonl", grounding(duration=20), grounding(id="b", spans=[9, 12]))
    with pytest.warns(UserWarning) as caught:
        (kept,) = without_empty_spans(with_durations(read_synopses(file), measure_all=True))
    assert (kept.duration, [paragraph.id for paragraph in kept.paragraphs]) == (8, ["a"])
    assert "a.jsonl:1: the duration is given as 20.0, but the video lasts 8.00 s" in str(caught[0].message)


def test_activitynet_captions_gives_one_synopsis_a_video(shared):
    synopses = read_synopses(shared / "data/annotations/activitynet_captions/train.json", "activitynet_captions")
    assert (len(synopses), sum(len(synopsis.paragraphs) for synopsis in synopses)) == (10_009, 37_421)
    assert (synopses[0].name, synopses[0].duration) == ("v_QOlSCBRmfWY", 82.73)
    with pytest.warns(UserWarning, match="left out"):
        assert sum(len(synopsis.paragraphs) for synopsis in without_empty_spans(synopses)) == 37_421 - 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Zoë runs.\nShe sits.\n", "\nZoë\r\n runs.\r\n \r\n\r\nShe sits.\r\n\r\n"])
def test_a_synopsis_is_divided_by_blank_lines_or_else_by_lines(tmp_path, text, encoding):
    (tmp_path / "s.txt").write_bytes(text.encode(encoding))
    assert read_paragraphs(tmp_path / "s.txt") == ["Zoë runs.", "She sits."]


@pytest.mark.parametrize(("text", "count"), [(" \n\n", 0), ("a\n" * 257, 257)])
def test_a_synopsis_with_no_paragraph_or_too_many_is_refused(tmp_path, text, count):
    (tmp_path / "s.txt").write_text(text)
    with pytest.raises(ValueError, match=f"s.txt: has {count} paragraphs; a video takes 1 to 256"):
        read_paragraphs(tmp_path / "s.txt")
