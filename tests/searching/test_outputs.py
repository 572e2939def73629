import csv
import re
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote

import av
import numpy as np
import pysubs2
import pytest

import divid
from divid.searching import Hit
from divid.searching.exports import write
from divid.searching.files import video_files
from divid.searching.findings import Findings, Profile
from divid.searching.text_formats import table
from divid.video import probe, read_frames
from divid.video.write import write_video
from tests.data.command import run
from tests.searching import colours

QUERY = '=1+1 "<script>{\\an8}x</script>" & 猫\n\n00:00:01,000 --> ../../\x1b[2J'


@pytest.fixture
def findings(tmp_path):
    video = str(colours.film(tmp_path / "<img src=x>,&.mp4", 10, [("red", 2, 6)]))
    hit = Hit(query=QUERY, video=video, start=2, end=6, score=0.9)
    profile = Profile(np.linspace(-14, 3, 16, dtype=np.float32), 0, 10)
    hits = [hit, replace(hit, start=0.25, end=1.5, score=0.6)]
    return Findings(queries=[QUERY, "absent"], hits=hits, profiles={video: [profile] * 2}, failures=["<b>.mp4: bad"])


def test_a_spreadsheet_gets_text_and_numbers(findings, tmp_path):
    write(findings, [out := tmp_path / "hits.CSV"], None)
    first, second = csv.DictReader(out.read_text().splitlines())
    assert first["query"].startswith("'=1+1 \"<script>")
    assert (first["video"], second["start"], second["score"]) == (findings.hits[0].video, "0.25", "0.6")


@pytest.mark.parametrize("name", ["hits.srt", "hits.vtt"])
def test_subtitles_have_one_cue_a_hit_in_time_order_and_no_markup(findings, tmp_path, name):
    write(findings, [tmp_path / name], None)
    cues = pysubs2.load(tmp_path / name)
    assert [(cue.start, cue.end) for cue in cues] == [(250, 1500), (2000, 6000)]
    assert all("猫" in cue.text and "script" in cue.text for cue in cues)
    assert not re.search("<|\x1b", text := (tmp_path / name).read_text())
    assert text.count("-->") == 2


def test_a_cue_tells_videos_of_one_name_apart(findings, tmp_path):
    hits = [replace(findings.hits[0], video=f"cams/{camera}/0001.mp4") for camera in (1, 2)]
    write(replace(findings, hits=hits, profiles={hit.video: [] for hit in hits}), [tmp_path / "hits.srt"], None)
    assert [cue.text.split()[-1] for cue in pysubs2.load(tmp_path / "hits.srt")] == ["1/0001.mp4", "2/0001.mp4"]


def test_the_page_holds_its_own_pictures_and_users_text_as_text(findings, tmp_path):
    write(findings, [out := tmp_path / "hits.html"], None)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(out.read_text())
    assert [own["src"][:23] for _, own in tags if "src" in own] == ["data:image/jpeg;base64,"] * 6
    assert [tag for tag, _ in tags if tag in ("script", "rect", "polygon")] == ["polygon", "rect", "rect"]
    assert all(part in "".join(texts) for part in ("<script>", "<img src=x>", "<b>.mp4: bad", "not found"))


def test_the_page_still_leads_to_its_clips_when_both_are_moved(findings, tmp_path):
    write(findings, [tmp_path / "out/hits.html"], tmp_path / "out/my #clips")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    links = re.findall(r'href="([^#"][^"]*)"', (moved / "hits.html").read_text())
    assert len(links) == 2 and all((moved / unquote(link)).is_file() for link in links)


def test_the_table_has_one_line_a_hit_and_no_control_code(findings):
    lines = table(findings).splitlines()
    assert (len(lines), lines[-1]) == (4, "not found: absent")
    assert lines[1].startswith("0.90   00:00:02.0  00:00:06.0  =1+1")
    assert "\x1b" not in "".join(lines)


def test_clips_hold_the_hit_and_stay_in_their_folder(findings, tmp_path):
    write(findings, [], tmp_path / "clips")
    first, second = (read_frames(path, 50) for path in sorted((tmp_path / "clips").iterdir()))
    assert (first.duration, second.duration) == pytest.approx((4, 1.25), abs=0.01)
    assert np.abs(first.frames - np.array(colours.COLOURS["red"])).max() < 12


def test_a_search_does_not_find_its_own_clips(tmp_path, options):
    colours.film(tmp_path / "a.mp4", 10, [("red", 2, 6)])
    first, again = (divid.search(tmp_path, "red", clips=tmp_path / "clips", **options) for _ in range(2))
    assert len(first) == len(list((tmp_path / "clips").iterdir())) == 1
    assert again == first


def test_a_clip_plays_anywhere_and_is_named_in_any_script(findings, tmp_path):
    write_video(odd := tmp_path / "ड्योढ़ी.mp4", np.zeros((4, 33, 47, 3), np.uint8), 1)
    write(
        Findings(queries=[], hits=[Hit(query="काली बिल्ली", video=str(odd), start=1, end=3, score=1)]),
        [],
        tmp_path / "c",
    )
    (clip,) = (tmp_path / "c").iterdir()
    assert clip.name == "001_काली-बिल्ली_ड्योढ़ी_1.0s.mp4"
    with av.open(str(clip)) as file:
        assert (file.streams.video[0].pix_fmt, probe(clip).height, probe(clip).width) == ("yuv420p", 34, 48)


def test_each_out_is_written_and_a_tilde_leads_home(tmp_path, options, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    video, words = colours.film(tmp_path / "a.mp4", 10, [("red", 2, 6)]), [f"--{k}={v}" for k, v in options.items()]
    assert (
        run(capsys, "search", video, "--query", "red", "--out=~/a.csv", "--out=~/a.srt", "--clips=~/c", *words).status
        == 0
    )
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["a.csv", "a.srt", "c"]
    assert not (tmp_path / "~").exists()


def test_a_folder_is_searched_if_any_visible_name_leads_to_it(tmp_path):
    for name in (".store/a.mp4", "2026/june/b.mxf", ".other/c.mp4"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "2026/all").symlink_to("../.store")
    (tmp_path / ".latest").symlink_to("2026/june")
    assert video_files([tmp_path], []) == [str(tmp_path / "2026/all/a.mp4"), str(tmp_path / "2026/june/b.mxf")]
