import json
import shutil

import av
import pytest
import torch

import divid
from divid.data import Sample, write_samples
from divid.inference import VideoModel
from tests import tiny
from tests.data.command import run
from tests.searching import colours


def spans(hits):
    return sorted(time for hit in hits for time in (hit.start, hit.end))


def words(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


@pytest.mark.parametrize("check", [True, False])
def test_every_occurrence_or_none(long, options, check):
    hits = divid.search(long, ["red", "yellow", "green"], check=check, **options)
    assert spans(hit for hit in hits if hit.query == "red") == pytest.approx([31.4, 36.2, 250.6, 255], abs=0.3)
    assert spans(hit for hit in hits if hit.query != "red") == pytest.approx([395, 400], abs=0.3)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert all(0.5 <= hit.score <= 1 and hit.video == str(long) for hit in hits)


def test_a_glimpse_does_not_take_the_event_after_it_along(tmp_path, options):
    video = colours.film(tmp_path / "v.mp4", 120, [("red", 30.8, 31.2), ("red", 34, 54)])
    assert spans(divid.search(video, "red", check=False, **options))[-2:] == pytest.approx([34, 54], abs=0.3)


def test_ends_are_sharp_in_a_videos_first_and_last_step(tmp_path, options):
    video = colours.film(tmp_path / "v.mp4", 40, [("red", 0.8, 6), ("red", 30, 39.2)])
    assert spans(divid.search(video, "red", check=False, **options)) == pytest.approx([0.8, 6, 30, 39.2], abs=0.3)


def test_a_cut_file_and_a_second_stream_are_named_on_the_page_and_in_the_status(tmp_path, options, capsys):
    whole = colours.film(tmp_path / "whole.mkv", 200)
    (tmp_path / "cut.mkv").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    with av.open(str(whole)) as source, av.open(str(tmp_path / "two.mkv"), "w") as target:
        streams = [target.add_stream_from_template(source.streams.video[0]) for _ in "ab"]
        for packet in (packet for packet in source.demux() if packet.size):
            for stream in streams:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
                copy.stream, copy.is_keyframe = stream, packet.is_keyframe
                target.mux(copy)
    for name, note in 2 * [("cut.mkv", "is cut off"), ("two.mkv", "has 2 video streams")]:  # Then from the cache.
        given = "--query", "red", "--no-check", "--encoder", options["encoder"], "--out", tmp_path / "hits.html"
        result = run(capsys, "search", tmp_path / name, *given)
        assert result.status == 1 and note in result.err and note in (tmp_path / "hits.html").read_text()


def test_top_counts_for_each_query(long, options):
    assert sorted(hit.query for hit in divid.search([long], ["red", "blue", "red"], top=1, **options)) == [
        "blue",
        "red",
    ]


def test_the_models_verdict_moves_the_score(long, encoder):
    model, processor = tiny.build(scramble=False)
    yes = processor.tokenizer("Yy")["input_ids"]
    scores = []
    for lean in (-3.0, 3.0):
        push = torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor(yes), lean)
        with model.lm_head.register_forward_hook(lambda _, inputs, output, push=push: output + push):
            scores += [
                hit.score for hit in divid.search(long, "blue", model=VideoModel(model, processor), encoder=encoder)
            ]
    assert scores[0] < scores[1]


def test_a_bad_file_in_a_folder_is_named_the_rest_are_searched_and_the_status_says_so(tmp_path, options, capsys):
    (deep := tmp_path / "day 1" / "cam").mkdir(parents=True)
    good = colours.film(deep / "A.MP4", 10, [("red", 2, 6)])
    (tmp_path / "again.mp4").symlink_to(good)
    for name in ("notes.txt", "._A.MP4", "bad.mov"):
        (tmp_path / name).write_text("no video")
    result = run(capsys, "search", tmp_path, "--query", "red", "--json", *words(options))
    (hit,) = map(json.loads, result.out.splitlines())
    assert list(hit) == ["query", "video", "start", "end", "score", "source", "words"]
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert f"warning: not searched: {tmp_path / 'bad.mov'}" in result.err
    assert run(capsys, "search", tmp_path / "bad.mov", "--query", "red", *words(options)).status == 2


def test_no_file_that_may_be_a_video_is_passed_over_in_silence(tmp_path, options):
    video = colours.film(tmp_path / "a.mp4", 4, [("red", 0, 4)])
    shutil.copy(video, tmp_path / "b.F4V")
    shutil.copy(video, tmp_path / "c.rec")
    with pytest.warns(UserWarning, match=r"passed over the files with \.rec;"):
        assert len(divid.search(tmp_path, "red", check=False, **options)) == 2


def test_finding_nothing_is_a_result(long, options, capsys):
    assert run(capsys, "search", long, "--query", "yellow", *words(options)) == (0, "not found: yellow\n", "")
    assert run(capsys, "search", long, "--query", "yellow", "--json", *words(options)) == (0, "", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--query", " "], "a query is empty"),
        (["--out", "hits.xlsx"], "hits.xlsx: cannot write this kind of file"),
        (["--clips", "a.mp4/clips"], "a.mp4: is a file"),
        (["--min-score", "nan"], "min_score is nan"),
        (["--every", "0"], "every is 0.0"),
        (["gone.mp4"], "gone.mp4: no such file"),
        ([".", "--clips", "."], "a folder of their own"),
        (["empty"], "empty: holds no file with a video's ending"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(arguments, message, long, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(long, "a.mp4")
    (tmp_path / "empty").mkdir()
    result = run(capsys, "search", "a.mp4", "--query", "red", "--encoder", "./none", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_eval_scores_a_search_and_keeps_it_apart_from_the_models_own_run(long, options, tmp_path, capsys):
    samples = [
        Sample(id="a", video=str(long), query="blue", spans=[(126, 133)]),
        Sample(id="b", video=str(long), query="red", spans=[(250.6, 255)], start=100, end=300),
        Sample(id="c", video=str(long), query="yellow", spans=[(1, 2)]),
    ]
    write_samples(tmp_path / "s.jsonl", samples)
    command = ["eval", tmp_path / "s.jsonl", "--json", "--failures", 1, "--out", tmp_path / "out"]
    assert json.loads(run(capsys, *command, "--search", *words(options)).out)["R@0.7"] == pytest.approx(
        200 / 3, abs=0.1
    )
    assert all(json.loads(line)["spans"] for line in (tmp_path / "out/predictions.jsonl").read_text().splitlines())
    own = run(capsys, *command, "--model", options["model"])
    assert own.status == 2
    assert "search" in own.err
    write_samples(tmp_path / "s.jsonl", [Sample(id="a", video=str(long), query="red", spans=[(501, 502)], start=500)])
    late = run(capsys, *command[:-1], tmp_path / "late", "--search", *words(options))
    assert (late.status, "s.jsonl:1" in late.err, "ends at 400 s" in late.err) == (2, True, True)
