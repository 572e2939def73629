import json

import numpy as np
import pytest

from divid.data import Sample, read_samples
from divid.data.datasets.video_folder import VideoFolder
from divid.video.write import write_video
from tests.data.command import run
from tests.data.rows import grounding, write_rows


def make_video(path, seconds=10):
    path.parent.mkdir(exist_ok=True)
    write_video(path, np.random.default_rng(0).integers(0, 255, (seconds * 4, 32, 32, 3), np.uint8), 4)
    return path


def test_activitynet_captions_gives_the_papers_table_19(shared, tmp_path, capsys):
    published = shared / "data/annotations/activitynet_captions/train.json"
    done = run(capsys, "data", "convert", "activitynet_captions", published, "--out", tmp_path / "s.jsonl")
    assert "37,417 samples; 4 left out; 261 spans clipped" in done.out
    assert (done.err.count("is reversed; left out"), done.err.count("is empty; left out")) == (2, 2)
    figures = json.loads(run(capsys, "data", "stats", tmp_path / "s.jsonl", "--json").out)
    table = {"videos": 10_009, "samples": 37_421, "mean_duration_s": 117.2, "hours": 325.8, "mean_words": 13.5}
    assert {name: figures[name] for name in table} == pytest.approx(table, rel=0.002)


def test_convert_finds_videos_and_clips_to_their_true_length(tmp_path, capsys):
    video = make_video(tmp_path / "videos/A.mkv")
    published = write_rows(tmp_path / "c.txt", "A -1 12##one", "A 11 12##two", "B 1 2##three")
    out = tmp_path / "s.jsonl"
    command = ["data", "convert", "charades_sta", published, "--out", out, "--videos", tmp_path, "--task", "captioning"]
    refused = run(capsys, *command)
    assert (refused.status, out.exists()) == (2, False)
    assert "c.txt:3: the video B.mp4 is not in" in refused.err

    done = run(capsys, *command, "--skip-bad")
    assert "1 samples; 2 left out; 1 spans clipped" in done.out
    assert "c.txt:2: span [11.0, 12.0] of '1' lies outside the video" in done.err
    [sample] = read_samples(out)
    assert (sample.video, sample.caption, sample.spans) == (str(video), "one", ((0, 10),))


def test_convert_says_when_it_cannot_clip_and_never_overwrites_its_source(tmp_path, capsys):
    published = write_rows(tmp_path / "c.txt", "A 1 12##one")
    assert "no duration" in run(capsys, "data", "convert", "charades_sta", published, "--out", tmp_path / "s").err
    assert run(capsys, "data", "convert", "charades_sta", published, "--out", published).status == 2
    assert published.read_text() == "A 1 12##one\n"


@pytest.mark.parametrize(
    ("published", "on_disk"),
    [("v_a.mp4", "x/a.webm"), ("b.mov", "b.mov.mp4"), ("c.", "c.mp4"), ("1/d_2.0_3.0.mp4", "d_2.0_3.0.mkv")],
)
def test_videos_are_found_under_other_names(tmp_path, published, on_disk):
    (tmp_path / "x").mkdir()
    (tmp_path / "x/loop").symlink_to(tmp_path)
    for name in on_disk, "d_2.0_4.0.mp4", "a.json":
        (tmp_path / name).touch()
    assert VideoFolder(tmp_path).locate(Sample(**grounding(video=published))).video == str(tmp_path / on_disk)


def test_two_candidates_are_not_guessed_between(tmp_path):
    for name in "v.mkv", "v.avi":
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="could be"):
        VideoFolder(tmp_path).locate(Sample(**grounding()))


def test_check_finds_every_problem_with_its_line(tmp_path, capsys):
    make_video(tmp_path / "v.mp4")
    whole = make_video(tmp_path / "whole.mkv").read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) * 9 // 10])
    (tmp_path / "junk.mp4").write_text("not a video")
    rows = [
        (grounding(id="good"), None),
        (grounding(id="parts", video=["v.mp4", {"path": "v.mp4", "end": 4}], spans=[11, 14]), None),
        ('{"id": "broken", ', "not valid JSON"),
        (grounding(id="good"), "duplicate id 'good', first used on line 1"),
        (grounding(id="late", spans=[3, 11]), "ends after the video, which ends at 10.0 s"),
        (grounding(id="reversed", spans=[3, 1]), "ends before it starts"),
        (grounding(id="missing", video="gone.mp4"), "gone.mp4"),
        (grounding(id="missing too", video="gone.mp4"), "gone.mp4"),
        (grounding(id="junk", video="junk.mp4"), "junk.mp4"),
        (grounding(id="cut", video="cut.mkv"), "cut.mkv"),
        (grounding(id="misspelt", duraton=9), "did you mean 'duration'"),
    ]
    result = run(capsys, "data", "check", write_rows(tmp_path / "s.jsonl", *(row for row, _ in rows)), "--json")
    found = [json.loads(line) for line in result.out.splitlines()]
    assert result.status == 2
    assert [problem["line"] for problem in found] == list(range(3, 12))
    for problem in found:
        assert rows[problem["line"] - 1][1] in problem["cause"]


def test_check_passes_a_good_file_with_videos_elsewhere(tmp_path, capsys):
    make_video(tmp_path / "videos/v.mp4")
    result = run(capsys, "data", "check", write_rows(tmp_path / "s", grounding()), "--root", tmp_path / "videos")
    assert (result.status, result.out) == (0, f"{tmp_path / 's'}: 1 samples, no problems\n")


def test_stats_counts_each_video_once_and_says_what_it_lacks(tmp_path, capsys):
    parts = [{"path": "a.mp4", "start": 5, "end": 25}, {"path": "b.mp4", "end": 30}]
    rows = [grounding(id=1), grounding(id=2, duration=10), grounding(id=3, video=parts), grounding(id=4, video="w.mp4")]
    path = write_rows(tmp_path / "s", *rows)
    assert json.loads(run(capsys, "data", "stats", path, "--json").out) == {
        "videos": 3,
        "samples": 4,
        "mean_duration_s": 30,
        "hours": 60 / 3600,
        "mean_words": 5,
        "videos_without_duration": 1,
        "spans": 4,
        "mean_span_s": 4.5,
        "tasks": {"grounding": 4},
    }
    assert "30.0" in run(capsys, "data", "stats", path).out


def test_check_counts_tokens_as_the_model_does(tmp_path, capsys):
    from tests import tiny  # It loads torch, which the other tests here do without.

    video = make_video(tmp_path / "v.mp4")
    _, processor = tiny.build()
    tiny.save(tmp_path / "model")
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A man."}]
    length = tiny.training_batch(processor, tiny.chat(str(video), "Who?", "A man."))["input_ids"].shape[1]
    path = write_rows(tmp_path / "s", {"id": 1, "messages": chat}, {"id": 2, "video": "v.mp4", "messages": chat})
    command = ["data", "check", path, "--model", tmp_path / "model", "--max-length"]
    assert run(capsys, *command, length).status == 0
    assert run(capsys, *command, length - 1).out.startswith(f"{path}:2: {length} tokens are over the limit")
