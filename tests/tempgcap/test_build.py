import base64
import io
import json
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from divid.data import read_samples
from divid.tempgcap import build
from divid.tempgcap.pipeline import read
from divid.tempgcap.recipe import Sub1, Sub2, Sub3
from divid.training import train
from tests import tiny
from tests.data.command import run
from tests.tempgcap.inputs import ANY_DISTRACTOR, Built, film, source, write_recipe
from tests.video.clips import encode, numbers, steady

ROOT = Path(__file__).parents[2]
FILES = [
    "audit.html",
    "dropped.jsonl",
    "report.html",
    "report.json",
    "samples.jsonl",
    *(f"sub{n}.jsonl" for n in "123"),
]

pytestmark = pytest.mark.filterwarnings("ignore:sub[123]")


@pytest.fixture(scope="module")
def whole(tmp_path_factory, models):
    """A run of every step."""
    folder = tmp_path_factory.mktemp("whole")
    videos = [film(folder / f"{n}.mp4", [*range(9 * n, 9 * n + 9)] + [n] * (41 + 10 * n)) for n in range(6)]
    rows = [{"video": video, "spans": [2, 4], "caption": "word " * (n + 1)} for n, video in enumerate(videos)]
    segments = [{"video": video, "spans": [[0, 0.4], [0.4, 0.8], [1, 2]]} for video in videos]
    clips = source(folder, [*rows, rows[0] | {"video": "gone.mp4"}], "clips", domain="Noise")
    sub1 = {"frames": 2, "max_new_tokens": 12, "max_static_score": 4}
    return Built(
        folder,
        models=models,
        batch_size=2,
        audit_samples=2,
        sub1={"sources": [clips, source(folder, segments, "segments", recaption=True)], **sub1},
        sub2={"sources": clips},
        sub3={"sources": clips, **ANY_DISTRACTOR},
    )


def contents(folder):
    return {name: (folder / name).read_bytes() for name in FILES}


def test_two_workers_give_the_bytes_of_one(whole, tmp_path):
    assert all(row["samples"] for row in whole.report["table"])
    build(whole.folder.parent / "recipe.yaml", [f"output={tmp_path}", "workers=2"])
    assert contents(tmp_path) == contents(whole.folder)


def test_a_killed_run_resumes_to_the_same_bytes(whole, tmp_path):
    arguments = [str(whole.folder.parent / "recipe.yaml"), f"output={tmp_path}"]
    with subprocess.Popen([sys.executable, "-m", "divid", "data", "tempgcap", *arguments], cwd=ROOT) as process:
        while not list(tmp_path.glob("cache/captioning-*/*/*.entry")):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    done = {file: file.stat().st_ino for file in tmp_path.rglob("*.entry")}
    assert not list(tmp_path.glob("*.json*"))

    build(arguments[0], arguments[1:])

    assert contents(tmp_path) == contents(whole.folder)
    assert {file: file.stat().st_ino for file in done} == done
    assert len(done) < len(list(tmp_path.rglob("*.entry"))) == len(list(whole.folder.rglob("*.entry")))


def test_another_seed_or_threshold_runs_no_model_again(whole, tmp_path):
    shutil.copytree(whole.folder / "cache", tmp_path / "cache")
    build(whole.folder.parent / "recipe.yaml", [f"output={tmp_path}", "seed=1", "sub1.max_static_score=5"])
    assert len(list(tmp_path.rglob("*.entry"))) == len(list(whole.folder.rglob("*.entry")))
    changed = {name for name, data in contents(tmp_path).items() if data != contents(whole.folder)[name]}
    assert "sub3.jsonl" in changed
    assert "sub2.jsonl" not in changed


def test_the_output_trains_as_it_is(whole, tmp_path):
    recipe = {"output": str(tmp_path / "run"), "model": {"name": str(tiny.save(tmp_path / "model"))}}
    recipe["data"] = {"train": str(whole.folder / "samples.jsonl"), "cache": False}
    recipe["train"] = {"epochs": 1, "global_batch": 64, "device": "cpu", "workers": 0, "warmup": 0, "save_every": 0}
    (tmp_path / "train.yaml").write_text(json.dumps(recipe))
    assert 1 < train(tmp_path / "train.yaml")["loss"] < 20


def test_the_report_accounts_for_every_candidate(whole):
    rows = {(row["subset"], row["source"]): row for row in whole.report["table"]}
    expected = {"videos": 6, "samples": 6, "mean_duration_s": 7.5, "hours": 45 / 3600, "mean_words": 3.5, "dropped": 1}
    assert {key: rows["sub1", "clips"][key] for key in expected} == pytest.approx(expected)
    assert [rows[name, None]["samples"] + rows[name, None]["dropped"] for name in ("sub1", "sub2", "sub3")] == [
        25,
        7,
        7,
    ]
    assert sum(sum(counts.values()) for counts in whole.report["filters"].values()) == len(whole.rows)
    assert whole.report == json.loads((whole.folder / "report.json").read_text())
    assert all(sum(each["counts"]) == each["count"] for each in whole.report["thresholds"])
    assert sum(map(sum, whole.report["positions"].values())) == 6
    parts = [sample.id for n in "123" for sample in read_samples(whole.folder / f"sub{n}.jsonl")]
    assert parts == [sample.id for sample in whole.samples]


def test_a_threshold_that_rejects_nothing_or_nearly_all_is_warned_of(whole, tmp_path, capsys):
    shutil.copytree(whole.folder / "cache", tmp_path / "cache")
    recipe = whole.folder.parent / "recipe.yaml"
    result = run(capsys, "data", "tempgcap", recipe, f"output={tmp_path}", "sub3.max_text_similarity=-1", "--json")
    assert result.status == 0
    assert "warning: sub3.max_text_similarity=-1 rejects nearly all: 30 of 30 random pairs" in result.err
    assert "warning: sub3.max_visual_similarity=1 rejects nothing: 0 of 30 random pairs" in result.err
    assert json.loads(result.out)["filters"]["no_distractors"] == {"sub3": 6}
    assert "rejects nearly all" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "sub3.jsonl").exists()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_html_in_a_caption_a_name_or_a_path_stays_text(tmp_path):
    caption = '</p><script>alert("x")</script> <u onclick="y">&amp; {{ 7 * 7 }}'
    rows = [{"id": "<u>id", "video": film(tmp_path / "<u>.mp4", [0] * 20), "spans": [0, 1], "caption": caption}]
    built = Built(tmp_path, audit_samples=1, sub1={"sources": source(tmp_path, rows, "<u>name", domain="<u>")})
    audit, report = Page(built.folder / "audit.html"), Page(built.folder / "report.html")
    assert caption in audit.text
    assert "<u>name" in report.text
    assert not {"script", "u"} & {tag for tag, _ in audit.tags + report.tags}


def test_a_filmstrip_marks_the_frames_of_the_span(tmp_path):
    encode(tmp_path / "v.mp4", steady(100))
    rows = [{"video": "v.mp4", "spans": [1, 2], "caption": "c"}]
    tags = Page(Built(tmp_path, audit_samples=1, sub1={"sources": source(tmp_path, rows)}).folder / "audit.html").tags
    pictures = [base64.b64decode(each["src"].partition(",")[2]) for tag, each in tags if tag == "img"]
    shown = numbers(np.stack([Image.open(io.BytesIO(picture)) for picture in pictures])).tolist()
    assert shown == [0, 12, 24, 25, 31, 37, 43, 49, 50, 74, 99]
    assert [each["class"] == "inside" for tag, each in tags if tag == "figure"] == [25 <= n < 50 for n in shown]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sub3.max_text_similarty=0.3", "did you mean 'sub3.max_text_similarity'"),
        ("sub3.min_distractors=5", "min_distractors is 5"),
        ("sub1.sources=[]", "nothing to build"),
        ("sub1.sources.0.videos=nowhere", "nowhere does not exist"),
        ("sub1.sources.0.split=val", "every sample was dropped"),
        ("sub1.sources.0.recaption=true", "the captioner: ./none: no such model folder"),
        ("sub1.judge_prompt=Score it", "needs the blank {caption}"),
        ("sub2.sources={name: h, format: hacs, annotations: h.json}", "only sub1"),
        ("leakage.benchmarks.charades=.", "did you mean 'charades_sta'"),
        ("leakage.benchmarks.rextime=.", "holds no validation or test split"),
        ("output=.", "would be overwritten"),
        ("version=2", "newer Divid"),
    ],
)
def test_a_bad_recipe_ends_with_one_message(tmp_path, capsys, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    rows = [{"video": film(tmp_path / "v.mp4", [0] * 20), "spans": [0, 1], "caption": "c"}]
    recipe = write_recipe(
        tmp_path, models={"captioner": "./none"}, sub1={"sources": [source(tmp_path, rows, "samples")]}
    )
    result = run(capsys, "data", "tempgcap", recipe, override)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize("name", ["paper", "small"])
def test_the_shipped_recipes_have_all_three_subsets_and_the_papers_thresholds(name):
    recipe = read(name, ())
    assert list(recipe.subsets) == ["sub1", "sub2", "sub3"]
    for sub1, sub2, sub3 in [(recipe.sub1, recipe.sub2, recipe.sub3), (Sub1(), Sub2(), Sub3())]:
        assert (sub1.max_static_score, sub2.min_similarity, sub2.max_shift_s, sub2.min_video_s) == (3, 0.9, 1.5, 5)
        assert (sub3.min_distractors, sub3.max_distractors, sub3.frames) == (2, 4, 8)
        assert (sub3.max_text_similarity, sub3.max_visual_similarity) == (0.5, 0.4)


def test_the_papers_recipe_reads_tarsiers_folders_and_writes_where_stage_two_reads():
    recipe = read("paper", ())
    stage_two = yaml.safe_load((ROOT / "train/stage2_7b.yaml").read_text())
    assert str(recipe.output / "samples.jsonl") in stage_two["data"]["train"]
    sources = [*recipe.sub2.sources, *recipe.sub3.sources]
    assert {path.name for each in sources for path in each.annotations} == {
        *("ActivityNet", "Kinetics-700", "VATEX", "Oops", "SSV2", "TREC-VTT"),
        *(f"LSMDC_part-{n}" for n in "1234"),
        *(f"WebVid-10M_part-{n}" for n in "123"),
    }
