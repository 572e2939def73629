"""`divid data convert` on one's own labels."""

from pathlib import Path

import pytest

from divid.data import read_samples
from divid.searching import Hit
from divid.searching.exports import write
from divid.searching.findings import Findings
from tests.data.command import run
from tests.evaluation.runs import stand_in

DOOR = [("a.mp4", "the door opens", ((1, 2.5), (8, 9))), ("a.mp4", "he sits & waits", ((3, 12),))]
SRT = """1
00:00:01,000 --> 00:00:02,500
<i>the door</i>
opens

2
00:00:03,000 --> 00:01:00,000
{\\an8}he sits & waits
3
00:00:08,000 --> 00:00:09,000
the door opens
"""
VTT = """WEBVTT - labels
Kind: captions

STYLE
::cue { color: red }

first
00:01.000 --> 00:02.500 align:start
<v Ann>the door opens

NOTE check this one

second
00:00:03.000 --> 00:01:00.000
he sits &amp; <00:04.000>waits

00:08.000 --> 00:09.000
the door opens
"""


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_in(tmp_path / "a.mp4")

    def converted(name, text, *options):
        if text is not None:
            Path(name).write_text(text, encoding="utf-8")
        return run(capsys, "data", "convert", name[-3:], name, "--out", "out/s.jsonl", *options)

    return converted


def written():
    samples = read_samples("out/s.jsonl")
    return [(Path(one.video).relative_to(Path.cwd()).as_posix(), one.query, one.spans) for one in samples]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "l.csv",
            "video,start,end,query\na.mp4,1,2.5,the door opens\na.mp4,3,60,he sits & waits\na.mp4,8,9,the door opens",
        ),
        (
            "l.csv",
            "\ufeffMy labels\n\nLabel;File name;Start time (s);End_sec\r\nthe door opens;a.mp4;0:08;9\r\n;;;\r\n"
            "he sits & waits;a.mp4;3;1:00\r\nthe door opens;a.mp4;1;2,5\r\n",
        ),
        ("a.csv", "from\tto\ttext\n1\t2.5\tthe door opens\n8\t9\tthe door opens\n3\t60\the sits & waits\n"),
        ("a.srt", SRT),
        ("a.en.vtt", VTT),
        ("a.pt-BR.srt", SRT.replace("</i>\n", "</i><BR/>").replace("sits &", "sits\\N&")),
        ("a.eng.vtt", VTT.replace("\n\n", "\n \n")),
        ("a.vtt", VTT.replace("start\n<v Ann>the ", "start\n \nthe\n \n") + " \n\n00:09.000 --> 00:09.010\n \n \n"),
    ],
)
def test_labels_become_one_sample_a_text_inside_the_video(convert, name, text):
    result = convert(name, text)
    assert result == (0, "out/s.jsonl: 2 samples; 0 left out; 1 spans clipped\n", "")
    assert written() == DOOR


def test_the_video_may_be_named_or_found_and_a_folder_converts_whole(convert, capsys):
    Path("labels").mkdir()
    assert "give the video with --video" in convert("labels/a.srt", SRT).err
    for options in (["--video", "a.mp4"], ["--videos", "."]):
        assert (convert("labels/a.srt", None, *options).status, written()) == (0, DOOR)
    Path("labels/b.SRT").write_text(SRT)
    stand_in(Path("deep/b.mp4"))
    run(capsys, "data", "convert", "srt", "labels", "--videos", ".", "--out", "out/s.jsonl")
    assert written() == DOOR + [("deep/b.mp4", *rest) for _, *rest in DOOR]
    assert "gone.mp4 does not exist" in convert("l.csv", "video,start,end,query\ngone.mp4,1,2,x").err


def test_captions_and_questions(convert):
    convert("a.csv", "start,end,caption\n1,2,He sits.\n3,4,He sits.")
    assert [(one.task, one.spans) for one in read_samples("out/s.jsonl")] == [
        ("captioning", ((1, 2),)),
        ("captioning", ((3, 4),)),
    ]
    rows = "q1,Who?,a man,a dog,,b,1,2,\nq1,Who?,a man,a dog,,b,5,6,\nq2,Why?,,,,Rain.,,,ask Ann"
    result = convert("a.csv", f"ID,Question,Option A,Option B,Option C,Answer,start,end,notes\n{rows}")
    assert result.err == "warning: a.csv:1: these columns are not used: notes\n"
    assert [(one.id, one.options, one.answer, one.spans) for one in read_samples("out/s.jsonl")] == [
        ("q1", ("a man", "a dog"), "B", ((1, 2), (5, 6))),
        ("q2", (), "Rain.", ()),
    ]


@pytest.mark.parametrize("kind", ["csv", "srt", "vtt"])
@pytest.mark.parametrize(
    "videos",
    [
        ["a.mp4"],
        ["cams/1/x in y.mp4", "cams/2/x in y.mp4"],
        ["cams/9.05\u202fAM.mp4", "cams/9.05 AM.mp4", "cams/a  b.mp4"],
    ],
)
def test_what_search_writes_converts(convert, kind, videos):
    query = '=a <b>"red"</b> & {blue}, car (0.50) in town'
    hits = [
        Hit(query=query, video=video, start=a, end=b, score=0.9) for video in videos for a, b in [(1.125, 2), (5, 7)]
    ]
    for video in videos:
        stand_in(Path(video))
    write(Findings(queries=[query], hits=hits, profiles=dict.fromkeys(videos, ())), [f"hits.{kind}"], None)
    options = [] if kind == "csv" else ["--video", "a.mp4"] if len(videos) == 1 else ["--videos", "cams"]
    assert convert(f"hits.{kind}", None, *options).err == ""
    assert written() == [(video, query, ((1.125, 2), (5, 7))) for video in videos]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "start_ms,end_ms,query\n1,2,x", "a.csv:1: no header names the columns start, end and query"),
        ("a.csv", "start,end,label,text\n1,2,x,y", "a.csv:1: 'label' and 'text' mean the same"),
        ("a.csv", "start;end;query\n1;2;x\n1,500;2000;y", "a.csv:3: start: '1,500' is not a time"),
        ("a.csv", "video,start,end,query\na.mp4,1,2,x\n,1,2,y", "a.csv:3: its video is empty"),
        ("a.csv", "id,start,end,query\n7,1,2,x\n7,1,2,y", "a.csv:3: duplicate id '7', first used at a.csv:2"),
        ("a.csv", "start,end,query\n1,2,x\n,,y", 'a.csv:3: a sample with "query" needs "spans"'),
        ("a.csv", "question,a,c,answer\nq,x,y,A", "a.csv:1: the options a, c must be lettered from A"),
        ("a.srt", SRT.replace("03,000 -->", "03,000 ->"), "a.srt:7: '00:00:03,000 -> 00:01:00,000' are not a cue's"),
        ("a.srt", SRT.replace("\nopens", "\n\nopens"), "a.srt:5: 'opens' belongs to no cue"),
        ("a.vtt", "WEBVTT\n", "a.vtt: holds no labels"),
    ],
)
def test_a_bad_label_is_named_with_its_line(convert, name, text, message):
    result = convert(name, text)
    assert (result.status, message in result.err, Path("out/s.jsonl").exists()) == (2, True, False), result.err
    if ":1:" not in message and "no labels" not in message:
        assert "1 left out" in convert(name, text, "--skip-bad").out


@pytest.mark.parametrize("options", [[], ["--videos", "."]])
def test_subtitles_are_on_the_video_of_their_whole_name(convert, options):
    assert convert("a.top.srt", SRT, *options).status == 2
    for name in ("a.top", "a.de"):
        stand_in(Path(f"{name}.mp4")).rename(f"{name}.mxf")
        assert convert(f"{name}.srt", SRT, *options).status == 0
        assert {video for video, *_ in written()} == {f"{name}.mxf"}


def test_subtitles_among_the_videos_keep_to_their_own_folder(convert):
    for name in ("cam1/2.mp4", "cam2/1.mp4", "cam2/2.mp4"):
        stand_in(Path(name))
    assert "cam2/1.mp4 has its name" in convert("cam1/1.srt", SRT, "--videos", ".").err
    assert convert("cam1/2.srt", SRT, "--videos", ".").status == 0
    assert {video for video, *_ in written()} == {"cam1/2.mp4"}


@pytest.mark.parametrize("out", ["a.mp4", "link.jsonl", "notes.txt"])
def test_no_input_is_written_over(convert, capsys, out):
    Path("a.csv").write_text("start,end,query\n1,2,x")
    Path("notes.txt").write_text("mine")
    Path("link.jsonl").hardlink_to("a.csv")
    before = Path(out).read_bytes()
    result = run(capsys, "data", "convert", "csv", "a.csv", "--out", out)
    assert (result.status, "would be lost" in result.err, Path(out).read_bytes()) == (2, True, before)
