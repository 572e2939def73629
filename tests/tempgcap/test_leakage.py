import json
import re

import pytest

from divid.data.datasets.catalogue import read_dataset
from divid.tempgcap.candidates import FilterLog
from divid.tempgcap.leakage import HeldOut
from divid.tempgcap.recipe import Leakage, Source
from divid.tempgcap.sources import read_source
from tests.tempgcap.inputs import ANY_DISTRACTOR, Built, candidate, film, source, tarsier_row, write_rows

HELD = "-aB_cd3Fg_h"
SPELLINGS = [
    HELD,
    f"v_{HELD}.mp4",
    f"Making_tea/v_{HELD}.MKV",
    f"videos\\{HELD}.mp4.webm",
    f"{HELD}_000074_000084.mp4",
    f"{HELD}_210.0_360.0",
    f"A title [{HELD}].mp4",
    f"https://www.youtube.com/watch?v={HELD}&t=3s",
    f"https://youtu.be/{HELD}",
]


def verdict(leakage, sources=(), **fields):
    log = FilterLog()
    kept = HeldOut(Leakage(**leakage), sources).keep_out([candidate(**fields)], log)
    return "kept" if kept else log.dropped[0]["filter"]


@pytest.mark.parametrize("listed", SPELLINGS)
def test_an_id_is_held_out_from_any_spelling_to_any_other(tmp_path, listed):
    (tmp_path / "ids.txt").write_text(f"{listed}\n")
    leakage = {"id_lists": tmp_path / "ids.txt"}
    for video in [*SPELLINGS, f"v_{HELD}_3.mp4", f"{HELD}-Scene-001.mp4", f"tea_{HELD}.mp4"]:
        assert verdict(leakage, video=video) == "benchmark_video", video
        assert verdict(leakage, video=video.replace("cd3", "cd4")) == "kept", video


@pytest.mark.parametrize(
    ("listed", "same", "other"),
    [
        ("0101/2909445186.mp4", "35034348999@N01_2909445186_dc1a90b8ef.", "35034348999@N01_2909445187_dc1a90b8ef."),
        ("35034348999@N01_2909445186_dc1a90b8ef.mov", "2909445186.mp4", "35034348999@N01_2909445187_dc1a90b8ef.mov"),
        ("AO8RW.mp4", "AO8RW_0.0_6.9.mp4", "AO8RX_0.0_6.9.mp4"),
        ("v_abcdefghi", "v_v_abcdefghi.mp4", "v_v_abcdefghj.mp4"),
        ("video7010.mp4", "video7010.avi", "video701.mp4"),
        ("scene_01_02.mp4", "scene_01_02.mp4", "scene_03_04.mp4"),
    ],
)
def test_other_kinds_of_id(tmp_path, listed, same, other):
    (tmp_path / "ids.txt").write_text(listed)
    assert verdict({"id_lists": tmp_path / "ids.txt"}, video=same) == "benchmark_video"
    assert verdict({"id_lists": tmp_path / "ids.txt"}, video=other) == "kept"


def test_ids_come_from_tables_and_from_samples(tmp_path):
    (tmp_path / "val.csv").write_text(f'\ufeffid;"YouTube ID";time_start\r\nabseiling;{HELD};3\r\n')
    write_rows(tmp_path / "test.jsonl", [{"video": ["first.mp4", "second.mp4"], "query": "q", "spans": [1, 2]}])
    leakage = {"id_lists": [tmp_path / "val.csv", tmp_path / "test.jsonl"]}
    verdicts = [verdict(leakage, video=video) for video in (f"v_{HELD}.mp4", "second.mkv", "abseiling.mp4")]
    assert verdicts == ["benchmark_video", "benchmark_video", "kept"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "label,name\nx,y\n", "no header names one of the columns"),
        ("a.csv", "label,youtube_id\n", "lists no videos"),
        ("a.csv", "label,youtube_id\nrun,#NAME?\n", "a.csv:2: .* is not one id"),
        ("a.txt", "\n\n", "lists no videos"),
        ("a.txt", f"{HELD} 0.0 6.9##a person sits\n", "a.txt:1: .* is not one id"),
    ],
)
def test_a_list_that_would_hold_nothing_out_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        verdict({"id_lists": tmp_path / name})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"source": "charades_ego"}, "excluded_source"),
        ({"dataset": "Ego4D"}, "excluded_source"),
        ({"video": "TGIF/videos/a.gif"}, "excluded_source"),
        ({"video": "Charades_v1_480/a.mp4"}, "excluded_source"),
        ({"video": "Playing_charades/charades.mp4", "dataset": "Oops"}, "kept"),
        ({"split": "val_1"}, "held_out_split"),
        ({"video": "k700/test/a.mp4"}, "held_out_split"),
        ({"video": "v1-3/train_val/a.mp4", "split": "Training"}, "kept"),
        ({"video": "/home/test/a.mp4"}, "kept"),
    ],
)
def test_sources_and_splits(fields, expected):
    assert verdict({}, **fields) == expected


def test_the_other_splits_of_a_source_are_held_out_from_every_source(tmp_path):
    entry = {"duration": 9, "timestamps": [[1, 2]], "sentences": ["a"]}
    (tmp_path / "train.json").write_text(json.dumps({"v_trainvideo1": entry}))
    (tmp_path / "val_2.json").write_text(json.dumps({f"v_{HELD}": entry}))
    hacs = {"testvideo01": {"subset": "testing"}, "trainvideo1": {"subset": "training"}}
    (tmp_path / "renamed.json").write_text(json.dumps({"database": hacs}))
    sources = [
        Source(name="a", format="activitynet_captions", annotations=tmp_path / "train.json"),
        Source(name="b", format="hacs", annotations=tmp_path / "renamed.json"),
    ]
    videos = [f"{HELD}_000010_000020.mp4", "v_testvideo01.mp4", "v_trainvideo1.mp4"]
    assert [verdict({}, sources, video=video) for video in videos] == ["held_out_split", "held_out_split", "kept"]


def test_no_held_out_video_survives_in_any_subset_or_as_a_distractor(tmp_path, models):
    names = [HELD, "validation1", "ego4dvideo1", *(f"goodvideo0{n}" for n in range(4))]
    for number, name in enumerate(names):
        film(tmp_path / f"v_{name}.mp4", [number] * 60)
        film(tmp_path / f"{name}_000001_000003.mp4", [number] * 20)
    (tmp_path / "ids.txt").write_text(f"{HELD}_60.0_210.0\n")
    meta = {"validation1": {"split": "val"}, "ego4dvideo1": {"source": "Ego4D"}}
    moments = [{"video": f"v_{name}.mp4", "query": name, "spans": [1, 2], "meta": meta.get(name, {})} for name in names]
    rows = [tarsier_row(f"{n}_000001_000003.mp4", n, "Ego4D" if "ego" in n else "VATEX") for n in names]
    clips = [source(tmp_path, rows, "clips", format="tarsier")]
    subsets = {"sub1": {"sources": source(tmp_path, moments)}, "sub2": {"sources": clips}}
    subsets["sub3"] = {"sources": clips, **ANY_DISTRACTOR}

    built = Built(tmp_path, models=models, leakage={"id_lists": str(tmp_path / "ids.txt")}, **subsets)

    assert len(built.samples) == 3 * 4
    assert not re.search("|".join(names[:3]), (built.folder / "samples.jsonl").read_text())
    for name in ("excluded_source", "held_out_split", "benchmark_video"):
        assert built.report["filters"][name] == {"sub1": 1, "sub2": 1, "sub3": 1}


def test_real_benchmarks_hold_out_the_videos_that_they_share_with_didemo(shared):
    """NExT-GQA and DiDeMo both draw on Flickr, and spell a video's name differently."""
    folder = shared / "data" / "annotations"
    held_out = HeldOut(Leakage(benchmarks={"nextgqa": folder / "nextgqa", "rextime": folder / "rextime"}), [])
    rows = read_source(
        "sub1", Source(name="d", format="didemo", annotations=folder / "didemo/val_data.json"), FilterLog()
    )
    assert held_out.keep_out(rows, FilterLog()) == []

    samples = [each for split in ("val", "test") for each in read_dataset("nextgqa", folder / "nextgqa", split)]
    flickr = {sample.id.partition("_")[0] for sample in samples}
    videos = sorted({row.video for row in rows})
    kept = held_out.keep_out([candidate(video=video) for video in videos], FilterLog())
    assert [each.video for each in kept] == [video for video in videos if video.split("_")[1] not in flickr]
    assert 0 < len(kept) < len(videos)
