import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from divid.data import read_predictions
from divid.lgmr.training import LGMRRecipe
from divid.recipes.reading import read_recipe
from divid.video.write import write_video
from tests.data.command import run
from tests.data.rows import write_rows
from tests.lgmr.small import SIZES, build, colour_frames, save_text_encoder, save_video_encoder, write_feature_set

RECIPES = Path(__file__).parents[2] / "train/lgmr"
SMALL = [*(f"model.{key}={value}" for key, value in SIZES.items()), "train.workers=0", "train.device=cpu"]
FOLDERS = ["--video-features", "fast", "--video-features", "slow", "--text-features", "text"]
EVAL = ["lgmr", "eval", "train.jsonl", "--format", "synopground", *FOLDERS, "--json", "--model", "model"]
TRAIN = ["lgmr", "train", "recipe.yaml", *SMALL, "--json"]
RECIPE = """
output: run
data: {format: synopground, train: train.jsonl, video_features: [fast, slow], text_features: text}
train: {steps: 4, global_batch: 4, device_batch: 4, learning_rate: 1e-2, save_every: 2}
"""


@pytest.fixture
def features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_feature_set(tmp_path)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    build().save_pretrained("model")


def results(capsys, *arguments):
    status, out, err = run(capsys, *arguments)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.usefixtures("features")
def test_eval_scores_the_predictions_that_it_writes(capsys):
    (figures,) = results(capsys, *EVAL, "--out", "found.jsonl")
    ious = []
    for prediction in read_predictions("found.jsonl"):
        (start, end), first = prediction.spans[0], 9 * int(prediction.id[-1])
        ious.append(max(0, min(end, first + 8) - max(start, first)) / (max(end, first + 8) - min(start, first)))
    recalls = {f"R@{t}": 100 * np.mean(np.array(ious) >= t) for t in (0.1, 0.3, 0.5, 0.7)}
    assert figures == pytest.approx({"paragraphs": 10, **recalls, "mIoU": 100 * np.mean(ious)})
    (alone,) = results(capsys, *EVAL, "--alone")
    assert alone["paragraphs"] == 10 and alone["mIoU"] != figures["mIoU"]


@pytest.mark.usefixtures("features")
def test_validation_equals_eval_and_a_stopped_run_resumes_exactly(capsys):
    (trained,) = results(capsys, *TRAIN, "data.validation=train.jsonl")
    assert results(capsys, *EVAL[:-1], "run")[0]["mIoU"] == pytest.approx(trained["eval_mIoU"])
    whole = load_file("run/model.safetensors")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"result": None}))
    Path("run/model.safetensors").unlink()
    shutil.rmtree("run/checkpoint-4")
    assert "resuming from" in run(capsys, *TRAIN, "data.validation=train.jsonl").err
    torch.testing.assert_close(load_file("run/model.safetensors"), whole, atol=0, rtol=0)


@pytest.mark.usefixtures("features")
def test_accumulation_workers_and_checkpointing_change_no_weight(capsys):
    common = [*TRAIN, "model.dropout=0", "train.adam_epsilon=1e-3", "train.save_every=0"]
    results(capsys, *common)
    results(capsys, *common, "output=b", "train.device_batch=1", "train.workers=1", "train.gradient_checkpointing=true")
    torch.testing.assert_close(load_file("b/model.safetensors"), load_file("run/model.safetensors"), atol=1e-4, rtol=0)


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-20])


@pytest.mark.usefixtures("features")
@pytest.mark.parametrize("command", [TRAIN, EVAL], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: np.save("fast/7_1.npy", np.ones((9, 5))),
            "fast/7_1.npy: the features are 5 wide, but the model takes 6",
        ),
        (lambda: np.save("fast/7_1.npy", np.full((9, 6), np.nan)), "fast/7_1.npy: step 0 holds NaN"),
        (lambda: np.savez("text/7_1.npz", **{"7-1_0": np.ones((0, 8))}), "text/7_1.npz: paragraph '7-1_0': is empty"),
        (lambda: np.savez("text/7_1.npz", np.ones((2, 8))), "text/7_1.npz: has no array for the paragraph '7-1_0'"),
        (lambda: Path("slow/7_1.npz").unlink(), "slow/7_1.npy: no such file"),
        (lambda: Path("text/7_1.npz").rename("text/7_1.pkl"), "text/7_1.pkl: a pickle can run code"),
        (
            lambda: np.save("fast/7_1.npy", np.array([{}])),
            "fast/7_1.npy: not a whole NumPy file of numbers (it holds Py",
        ),
        (lambda: cut("fast/7_1.npy"), "fast/7_1.npy: not a whole NumPy file"),
        (lambda: cut("slow/7_1.npz"), "slow/7_1.npz: not a whole NumPy file"),
    ],
)
def test_a_bad_feature_file_is_named_with_its_line(capsys, command, damage, message):
    damage()
    status, out, err = run(capsys, *command)
    assert (status, out) == (2, "")
    assert f"error: train.jsonl:3: {message}" in err
    assert "step 1/" not in err and not Path("run/model.safetensors").exists()


@pytest.mark.usefixtures("features")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*TRAIN, "model.video_widths=[6, 4, 4]"], "the model takes 3 streams"),
        ([*TRAIN, "model.text_width=768"], "the features are 8 wide, but the model takes 768"),
        ([*TRAIN, "model.head=4"], "did you mean 'model.heads'?"),
        ([*TRAIN, "model.heads=5"], "multiple of heads"),
        ([*TRAIN, "model.text_encoder=bert"], "give model.text_encoder or data.text_features, not both"),
        ([*TRAIN, "data.train=gone.jsonl"], "gone.jsonl: cannot be read"),
        ([*EVAL, "--out", "train.jsonl"], "train.jsonl: is an input"),
        ([*EVAL[:-1], "./gone/model/here"], "no such model folder"),
        ([*EVAL[:5], *EVAL[-2:]], "trained on files of video features"),
        (["lgmr", "ground", "gone.mp4", "recipe.yaml", "--model", "model"], "gone.mp4"),
        (["lgmr", "ground", "gone.mp4", "gone.txt", "--model", "model"], "gone.txt: cannot be read"),
    ],
)
def test_bad_arguments_end_with_one_message(capsys, command, message):
    status, _, err = run(capsys, *command)
    assert status == 2 and message in err


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_are_valid(recipe):
    settings = read_recipe(recipe, LGMRRecipe, ["data.train=a.jsonl"])
    assert (settings.model.hidden_size, settings.train.accumulation()) == (512, 4)


def test_it_learns_from_raw_videos_and_grounds_an_unseen_one(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_video_encoder(tmp_path / "eyes")
    save_text_encoder(tmp_path / "words")
    rows = []
    for video, colours in enumerate(itertools.permutations(["red", "green", "blue"])):
        lengths = np.roll([3, 4, 6], video // 2)
        write_video(tmp_path / f"{video}.mp4", colour_frames(*zip(colours, lengths, strict=True)), 1)
        spans = dict(zip(colours, itertools.pairwise([0, *np.cumsum(lengths).tolist()]), strict=True))
        # The paragraphs' order says nothing here, so the model has to match words with pictures.
        rows += [{"video": f"{video}.mp4", "query": colour, "spans": spans[colour]} for colour in sorted(colours)]
    write_rows(tmp_path / "train.jsonl", *rows)
    settings = ["model.video_encoder=eyes", "model.text_encoder=words", "model.dropout=0", "model.decoder_layers=1"]
    schedule = ["train.steps=60", "train.global_batch=6", "train.device_batch=6", "train.learning_rate=1e-2"]
    results(
        capsys,
        "lgmr",
        "train",
        "videos",
        "data.train=train.jsonl",
        *SMALL,
        *settings,
        *schedule,
        "--json",
    )

    write_video(tmp_path / "new.mp4", colour_frames(("green", 10), ("red", 8), ("blue", 12)), 2)
    (tmp_path / "new.txt").write_text("blue\n\ngreen\n\nred\n")
    monkeypatch.chdir(tmp_path / "runs")
    found = results(
        capsys, "lgmr", "ground", "../new.mp4", "../new.txt", "--model", "lgmr", "--json", "--plot", "a.svg"
    )
    assert [row["query"] for row in found] == ["blue", "green", "red"]
    np.testing.assert_allclose([row["spans"][0] for row in found], [(9, 15), (0, 5), (5, 9)], atol=1.5)
    assert ">green<" in Path("a.svg").read_text()

    write_rows(tmp_path / "one.jsonl", *rows[:3])
    (figures,) = results(capsys, "lgmr", "eval", "../one.jsonl", "--model", "lgmr", "--plots", "plots", "--json")
    assert figures["mIoU"] > 80 and [path.name for path in Path("plots").iterdir()] == ["0001-0.png"]
