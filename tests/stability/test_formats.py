"""Files that version 1 of each format wrote. They are never written again: a change must keep them opening."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import divid
from divid import evaluation
from divid.data import read_predictions
from divid.training import train
from tests import tiny

STORED = Path(__file__).parent / "formats" / "v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


@torch.no_grad()
def test_a_model_and_its_processor_give_the_same_logits():
    loaded = divid.load("model", device="cpu")
    logits = loaded.model(**loaded.processor("What?", tiny.clip(frames=3))).logits
    assert logits[0, -1, :8].tolist() == pytest.approx(EXPECTED["logits"], abs=1e-4)


def test_an_encoded_video_gives_the_same_answer():
    answer = divid.load("model", device="cpu").reopen("clip.divid").ask("What?", max_new_tokens=4)
    assert answer.text == EXPECTED["text"]
    assert answer.scores == pytest.approx(EXPECTED["scores"], abs=1e-5)


def test_a_recipe_resumes_its_checkpoint_to_the_same_loss(capsys):
    assert train("recipe.yaml")["loss"] == pytest.approx(EXPECTED["last_loss"], abs=5e-3)
    assert "resuming from run/checkpoint-2" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_evaluations_predictions_score_as_they_did():
    report = evaluation.score(
        evaluation.load_benchmark("samples.jsonl"), read_predictions("evaluation/predictions.jsonl")
    )
    stored = json.loads(Path("evaluation/metrics.json").read_text())
    assert report.metrics
    assert report.metrics == {name: stored[name] for name in report.metrics}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_evaluation_resumes_in_the_dtype_that_it_began_with(capsys):
    benchmark = evaluation.load_benchmark("samples.jsonl")
    evaluation.evaluate(benchmark, "evaluation", "model", frames=3, max_new_tokens=4, device="cpu", plots=False)
    assert "resuming: 1 of 1 videos are done" in capsys.readouterr().err


def test_a_video_of_a_converted_vlm_answers_as_it_did_though_conversion_has_changed():
    folder = STORED.with_name("v1-converted")
    expected, loaded = json.loads((folder / "expected.json").read_text()), divid.load(folder / "vlm", device="cpu")
    assert loaded.model.config.contextual_keyframes
    video = loaded.reopen(folder / "clip.divid")
    answer = video.ask("What?", max_new_tokens=4)
    assert (answer.text, answer.keyframes) == (expected["text"], expected["keyframes"])
    assert answer.scores == pytest.approx(expected["scores"], abs=1e-5)
    assert video.ground("a cat").scores == pytest.approx(expected["grounding"], abs=1e-4)
    with torch.no_grad():
        loaded.model.model.norm.weight += 1
    with pytest.raises(ValueError, match="another model"):
        loaded.reopen(folder / "clip.divid")


@pytest.mark.parametrize("stored", ["video", "adapter"])
def test_what_was_stored_with_keyframes_that_passed_alone_answers_as_it_did(stored, monkeypatch):
    monkeypatch.chdir(STORED.with_name("v2-converted"))
    if stored == "video":
        video = divid.load("../v1-converted/vlm", device="cpu", int8_tower=False).reopen("clip.divid")
    else:
        pytest.importorskip("peft")
        video = divid.load("adapter", device="cpu", dtype="float32").open(tiny.clip())
    answer, expected = video.ask("What?", max_new_tokens=4), json.loads(Path("expected.json").read_text())[stored]
    assert (answer.text, answer.keyframes) == (expected["text"], expected["keyframes"])
    assert answer.scores == pytest.approx(expected["scores"], abs=1e-5)


def test_the_default_model_reopens_a_video_of_the_earlier_default(tmp_path, monkeypatch):
    monkeypatch.setattr("divid.model.loading.DEFAULT_MODEL", tiny.save(tmp_path / "another"))
    monkeypatch.setattr("divid.inference.model.EARLIER_DEFAULT", STORED.with_name("v1-converted") / "vlm")
    monkeypatch.setattr("divid.inference.model.EARLIER_DEFAULT_WIDTH", 32)
    folder = STORED.with_name("v2-converted")
    answer = divid.load(device="cpu", int8_tower=False).reopen(folder / "clip.divid").ask("What?", max_new_tokens=4)
    assert answer.text == json.loads((folder / "expected.json").read_text())["video"]["text"]
