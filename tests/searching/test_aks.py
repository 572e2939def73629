"""AKS, whose frames the index's encoder chooses."""

from dataclasses import replace

import numpy as np
import pytest

import divid
from divid import evaluation
from divid.data import Sample, write_samples
from divid.inference import VideoModel
from divid.model import from_vlm
from divid.video import Clip, read_frames
from tests import tiny
from tests.model import qwen
from tests.searching import colours

SETTINGS = {"num_frames": 16, "change_threshold": 12.0}


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return colours.film(tmp_path_factory.mktemp("aks") / "film.mp4", 16, [("red", 2, 4), ("blue", 11, 13)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("aks") / "model", framework="aks", budget=1 / 8, **SETTINGS)


def test_each_question_gets_fulls_answer_on_its_own_frames_and_no_frame_is_encoded_twice(saved, film, encoder):
    loaded, full = divid.load(saved, device="cpu"), VideoModel(*tiny.build(framework="full", **SETTINGS))
    seen, clip = [], read_frames(film, 16, size=(16, 16))
    loaded.model.tower.register_forward_hook(lambda _, __, features: seen.append(len(features)))
    video = loaded.open(film, encoder=encoder)
    answers = [*video.ask_many(["red", "blue"], max_new_tokens=6), video.ask("red", max_new_tokens=6)]
    for answer, own in zip(answers, ([2, 3], [11, 12], [2, 3]), strict=True):
        assert answer.times == clip.times.tolist() and answer.keyframes == [clip.times[own].tolist()] * 2
        alone = full.open(replace(clip, frames=clip.frames[own], times=clip.times[own]))
        assert answer.text == alone.ask(answer.question, max_new_tokens=6).text
    assert seen == [1, 1]  # Each colour's second frame has not changed.
    assert (len(video.thumbnails), video.window) == (16, (0, 16))
    with pytest.raises(ValueError, match="none to save"):
        video.save(film.with_suffix(".divid"))


def test_an_evaluation_runs_on_the_chosen_frames(saved, film, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("divid.searching.encoder.DEFAULT_ENCODER", encoder)
    write_samples(tmp_path / "s.jsonl", [Sample(id="a", video=film, query="blue", spans=[(11, 13)])])
    evaluation.evaluate(evaluation.load_benchmark(tmp_path / "s.jsonl"), tmp_path / "out", saved, plots=False)
    (results,) = (tmp_path / "out" / "videos").glob("*.json")
    assert '"keyframes":[[11,12],[11,12]]' in "".join(results.read_text().split())


def test_where_a_frame_is_two_pictures_both_are_kept(encoder, tmp_path):
    qwen.save("qwen2_5_vl", tmp_path)
    pictures = np.full((11, 16, 28, 3), colours.GREY, np.uint8)
    pictures[7] = colours.COLOURS["red"]
    loaded = VideoModel(*from_vlm(tmp_path, framework="aks", budget=1 / 6, **qwen.SMALL))
    answer = loaded.open(Clip(pictures, np.arange(11.0), 11), encoder=encoder).ask("red", max_new_tokens=1)
    assert answer.keyframes[0] == [6.5] and len(answer.times) == 6
