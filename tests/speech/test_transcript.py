import pytest

from divid.speech.subtitles import read_subtitles, subtitles_beside
from divid.speech.transcript import Cue, find_phrase, passages_for
from tests.speech.films import subrip

SAID = (
    Cue(0, 4, "Help me. Please call my"),
    Cue(4, 6, "daughter Mariah."),
    Cue(20, 24, "The meeting is on Thursday, by the light house."),
    Cue(30, 33, "We need 42 boxes. 我们明天见"),
    Cue(60, 62, "Help me!"),
)


@pytest.mark.parametrize(
    ("query", "starts"),
    [
        ("call my daughter Maria", [2.8]),
        ("HELP ME", [0, 60]),
        ('someone says "the meeting is on Thursday"', [20.3]),
        ("a lighthouse", [23]),
        ("forty-two boxes", [31.1]),
        ("明天", [32.6]),
        ("the meeting is on Tuesday", []),
        ("call my son", []),
        ("the meeting is not on Thursday", []),
        ("Maria the meeting", []),
        ("?!", []),
    ],
)
def test_a_phrase_is_found_where_it_is_said_and_nowhere_else(query, starts):
    assert [cue.start for cue, _ in find_phrase(SAID, query)] == pytest.approx(starts, abs=0.15)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It grew by 12%.", "twelve percent"),
        ("It costs $1,500 now.", "one thousand five hundred dollars"),
        ("On the 3rd floor", "third floor"),
        ("Add 2.5 litres", "two point five litres"),
        ("Ask Dr. Lee", "doctor Lee"),
    ],
)
def test_signs_and_figures_match_their_words(written, spoken):
    assert find_phrase([Cue(0, 1, written)], spoken)
    assert not find_phrase([Cue(0, 1, written)], "thirteen " + spoken)


def test_a_question_gets_the_passages_that_match_it_and_any_other_an_even_spread():
    said = tuple(
        Cue(n, n + 1, "The passwords are purple." if n == 700 else "And so the day went on.") for n in range(900)
    )
    asked, general = (
        passages_for(said, text, lambda cues: len(cues) <= 40) for text in ("What is the password?", "Why?")
    )
    assert len(asked) == len(general) == 40 and set(said[698:703]) <= set(asked) and asked == tuple(sorted(asked))
    assert {cue.start // 300 for cue in general} == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.SRT",
            "\ufeff1\r\n00:00:01,500 --> 00:00:03,000\r\n<i>Tom &</i>\r\nJerry\r\n\r\n2\r\n0:00:04,0 --> 0:00:05,0\r\n",
        ),
        ("a.vtt", "WEBVTT\n\nNOTE x\n\nfirst\n00:01.500 --> 00:03.000 line:0\n<v Ann>Tom &amp; <00:02.000>Jerry\n"),
        (
            "a.ass",
            "[Script Info]\n[V4+ Styles]\n[Events]\n"
            "Dialogue: 0,0:00:01.50,0:00:03.00,Default,,0,0,0,,{\\i1}Tom &\\NJerry\n",
        ),
    ],
)
def test_subtitles_read_the_same_in_every_format(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_subtitles(tmp_path / name) == (Cue(1.5, 3, "Tom & Jerry"),)


def test_a_mistyped_cue_is_named_by_its_line(tmp_path):
    (tmp_path / "a.srt").write_text(subrip([(1, 2, "One")]) + "2\n00:00:03,000 -> 00:00:04,000\nTwo\n")
    with pytest.raises(ValueError, match=r"a\.srt:6: .* are not a cue's times"):
        read_subtitles(tmp_path / "a.srt")


def test_only_a_videos_own_subtitles_lie_beside_it(tmp_path):
    for name in ("door.de.srt", "door.en.srt", "door.top.srt", "door2.srt", "door.notes.srt"):
        (tmp_path / name).write_text(subrip([(1, 2, "Hello")]))
    (tmp_path / "door.srt").write_text(subrip([(1, 2, "a cat (0.93)"), (3, 4, "hello (1.00, heard)")]))
    (tmp_path / "door.top.mp4").touch()
    assert [path.name for path in subtitles_beside(tmp_path / "door.mp4")] == ["door.en.srt", "door.de.srt"]
