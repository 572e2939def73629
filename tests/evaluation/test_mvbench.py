"""MVBench is read, asked and scored as its notebook does."""

import json
import shutil

import pytest
import torch
from PIL import Image

from divid.data import Prediction, read_predictions
from divid.data.datasets.video_folder import VideoFolder
from divid.evaluation import evaluate, load_benchmark, score
from divid.inference import VideoModel
from divid.video import read_frames
from tests import tiny
from tests.data.rows import write_rows
from tests.evaluation import releases
from tests.evaluation.runs import parrot, stand_in

SYSTEM = (
    "Carefully watch the video and pay attention to the cause and sequence of events, the detail and movement of "
    "objects, and the action and pose of persons. Based on your observations, select the best option that accurately "
    "addresses the question.\n"
)


@pytest.fixture
def release(tmp_path):
    return releases.mvbench(tmp_path / "MVBench")


def test_twenty_tasks_have_their_folders_and_five_their_bounds(release):
    samples = load_benchmark("mvbench", release).samples
    assert load_benchmark("mvbench", release / "json").samples == samples
    assert (len({sample.type for sample in samples}), {sample.answer for sample in samples}) == (20, {"B"})
    bounded = ["Action Sequence", "Action Prediction", "Object Interaction", "Action Localization"]
    assert [sample.type for sample in samples if sample.end] == [*bounded, "Episodic Reasoning"]
    assert (samples[0].video, samples[0].start, samples[0].end) == ("star/Charades_v1_480/v.mp4", 2, 6.1)
    assert samples[-1].where.endswith("counterfactual_inference.json:1")
    assert load_benchmark("mvbench", release / "json/action_sequence.json").samples == samples[:1]
    (release / "json/state_change.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks state_change\.json"):
        load_benchmark("mvbench", release)


def test_the_last_copy_of_the_answer_is_right_and_none_is_an_error(tmp_path):
    row = {"video": "v.mp4", "question": "How many?", "candidates": ["2", "1", "2"], "answer": "2"}
    assert load_benchmark("mvbench", write_rows(tmp_path / "moving_count.json", [row])).samples[0].answer == "C"
    with pytest.raises(ValueError, match=r"count\.json:1: the answer '3' is none of the candidates"):
        load_benchmark("mvbench", write_rows(tmp_path / "moving_count.json", [row | {"answer": "3"}]))


def test_tvqa_shows_the_numbered_frames_that_the_notebook_takes(release):
    (folder := release / "video/tvqa/frames_fps3_hq/show_clip_01").mkdir(parents=True)
    for number in range(1, 31):
        Image.new("L", (8, 8), 8 * number).save(folder / f"{number:05}.jpg")
    (sample,) = load_benchmark("mvbench", release, "episodic_reasoning").samples
    source = VideoFolder(release, "mvbench").locate(sample).source
    frames = read_frames(source, 4, start=sample.start, end=sample.end).frames
    assert [round(frame.mean() / 8) for frame in frames] == [7, 10, 13, 16]  # The middles of 6 to 18, in four parts.


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("text", "official", "strict"),
    [
        ("(B) Rain.", True, True),
        ("b.", True, True),
        ("option:(B)", True, True),
        ("(A) Sun.", False, False),
        ("It is (B).", False, False),
        ("(", True, False),
        ("", True, False),
    ],
)
def test_a_text_passes_as_it_does_the_official_check(release, text, official, strict):
    report = score(load_benchmark("mvbench", release, "state_change"), [Prediction("state_change_0", text=text)])
    assert report.metrics == {"Acc": 100 * official, "StrictAcc": 100 * strict}


@pytest.mark.filterwarnings("ignore:.*count as wrong")
def test_a_run_opens_each_answer_and_takes_no_namesake_from_another_folder(release):
    for path in ("video/star/Charades_v1_480/v.mp4", "video/data0613/clevrer/video_validation/v.mp4"):
        stand_in(release / path)
    shutil.copytree(release / "video/star", release / "video/data0613/star")
    model, benchmark, out = parrot("Best option:(B) Sun.\nBecause"), load_benchmark("mvbench", release), release / "out"
    with pytest.warns(UserWarning, match=r"perception/videos/v\.mp4 is not in"):
        report = evaluate(benchmark, out, model, videos=release, skip_missing=True, plots=False)
    predictions = read_predictions(out / "predictions.jsonl")
    assert [one.text for one in predictions] == ["(B) Sun."] * 8  # Three tasks on STAR and five on CLEVRER.
    assert (report.metrics["Acc"], report.by_type["Moving Count"]["Acc"]) == (40, 100)
    assert score(benchmark, predictions) == report
    videos = {video["results"][0]["id"]: video for video in (json.loads(file.read_text()) for file in out.glob("v*/*"))}
    assert all(2 <= time < 6.1 for time in videos["action_sequence_0"]["times"])
    assert videos["action_sequence_0"]["results"][0]["question"] == (
        f"{SYSTEM}Question: Why?\nOptions:\n(A) Rain.\n(B) Sun.\n(C) Wind.\nOnly give the best option."
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_answer_goes_on_from_the_opening_as_in_one_prompt(release):
    path, (model, processor) = stand_in(release / "vlnqa/v.mp4"), tiny.build()
    benchmark, out = load_benchmark("mvbench", release, "egocentric_navigation"), release / "out"
    evaluate(benchmark, out, VideoModel(model, processor), videos=release, max_new_tokens=6, plots=False)
    (result,) = json.loads(next(out.glob("videos/*")).read_text())["results"]

    content = [{"type": "video", "path": str(path)}, {"type": "text", "text": result["question"]}]
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": content}]
    inputs = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)
    opening = processor.tokenizer("Best option:(", return_tensors="pt")["input_ids"]
    for name, more in {"input_ids": opening, "attention_mask": opening * 0 + 1, "voter_mask": opening * 0}.items():
        inputs[name] = torch.cat([inputs[name], more.to(inputs[name].dtype)], dim=1)
    written = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    expected = processor.tokenizer.decode(written, skip_special_tokens=True).strip().partition("\n")[0]
    assert result["text"] == f"({expected}" != "("
