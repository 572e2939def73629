"""`divid eval`: what it asks, and what it writes."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from PIL import Image

import divid
from divid.data import Prompts, read_predictions
from divid.evaluation import evaluate, load_benchmark
from divid.evaluation.asking import Asker
from divid.evaluation.groups import group_by_video
from divid.evaluation.rules import RULES
from tests import tiny
from tests.data.command import run
from tests.data.rows import grounding, write_rows
from tests.evaluation import releases
from tests.evaluation.runs import MIXED, TURNS, parrot, stand_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def by_id(out):
    return {prediction.id: prediction for prediction in read_predictions(out / "predictions.jsonl")}


def stored(out):
    videos = [json.loads(path.read_text()) for path in (out / "videos").iterdir()]
    return {result["id"]: result | {"times": video["times"]} for video in videos for result in video["results"]}


def generated(model, messages):
    inputs = model.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    tokens = model.model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return model.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_each_prediction_is_what_the_model_says_when_asked_by_itself(run_eval, mixed, tiny_model, tmp_path):
    assert run_eval(mixed).status == 0
    found, evidence = by_id(tmp_path / "out"), stored(tmp_path / "out")
    assert list(found) == [row["id"] for row in MIXED]
    model, prompts = divid.load(tiny_model, device="cpu"), Prompts()
    a, b = model.open(tmp_path / "a.mp4"), model.open(tmp_path / "b.mp4")
    window = model.open(tmp_path / "a.mp4", start=3.3, end=9)
    parts = model.open([tmp_path / "c.mp4", {"path": tmp_path / "a.mp4", "end": 2}])
    for id, video, query in [
        ("door", a, "a man opens the door"),
        ("why", a, "Why?"),
        ("window", window, "he sits"),
        ("parts", parts, "it rains"),
    ]:
        alone = video.ground(query, best_guess=True)
        assert (list(found[id].spans), found[id].meta["source"]) == (alone.spans, "scores")
        assert (evidence[id]["times"], evidence[id]["scores"]) == (alone.times, pytest.approx(alone.scores, abs=1e-4))
    for id, video, question in [
        ("why", a, prompts.ask_question("Why?", ["rain", "sun"])),
        ("free", b, "What is it?"),
        ("caption", b, prompts.ask_caption([(1, 2)])),
    ]:
        alone, own = video.ask(question, max_new_tokens=4), evidence[id]
        assert (own["question"], own["text"]) == (question, alone.text)
        assert [[own["times"][frame] for frame in layer] for layer in own["keyframes"]] == alone.keyframes
    chat = [TURNS[0], *tiny.chat(str(tmp_path / "b.mp4"), *(turn["content"] for turn in TURNS[1:-1]))]
    assert evidence["chat"]["text"] == generated(model, chat)
    assert [word for word, _ in evidence["chat"]["gates"]] == ["And", "then?"]
    assert evidence["text"]["text"] == generated(model, tiny.chat(None, "Two and two?"))


def test_a_model_that_writes_timestamps_is_scored_on_its_text(mixed, tmp_path):
    benchmark = load_benchmark(write_rows(mixed, MIXED[0], MIXED[2]))
    report = evaluate(benchmark, tmp_path / "out", parrot("B\nFrom 2 to 4 s.", writes_timestamps=True), plots=False)
    half = {"R@0.3": 100, "R@0.5": 100, "R@0.7": 0, "mIoU": 50}
    assert report.metrics == half | {"mIoP": 100, "Acc": 100, "Acc@GQA": 100}
    why = by_id(tmp_path / "out")["why"]
    assert (why.spans, why.answer, why.meta) == (((2, 4),), "B", {"source": "text"})
    assert stored(tmp_path / "out")["why"]["question"].endswith(Prompts().evidence)


def test_a_letter_is_no_answer_where_the_model_saw_no_options(tmp_path):
    row = {"qid": "q", "vid": "a", "query": "Why?", "ans": "B", "duration": 12, "relevant_windows": [[2, 4]]}
    write_rows(tmp_path / "rextime_val.jsonl", row)
    stand_in(tmp_path / "a.mp4")
    model = parrot("B\nFrom 2 to 4 s.", writes_timestamps=True)
    with pytest.warns(UserWarning, match="has no options, so questions are only grounded"):
        report = evaluate(load_benchmark("rextime", tmp_path), tmp_path / "out", model, videos=tmp_path, plots=False)
    assert report.metrics == {"R@0.3": 100, "R@0.5": 100, "R@0.7": 100, "mIoU": 100}


def test_the_folder_holds_the_metrics_of_divid_score_and_all_settings(run_eval, capsys, mixed, tiny_model, tmp_path):
    options = ["--set", "selection=debiased", "--set", "writes_timestamps=False", "--set", "num_keyframes=3"]
    result, out = run_eval(mixed, "--frames", 5, "--json", *options), tmp_path / "out"
    scored = run(capsys, "score", mixed, "--predictions", out / "predictions.jsonl", "--json")
    assert json.loads(result.out) == json.loads(scored.out) == json.loads((out / "metrics.json").read_text())
    assert "answers were cut short by --max-new-tokens" in result.err
    record = json.loads((out / "settings.json").read_text())
    settings, model = record["settings"], record["settings"]["model"]
    assert (model["selection"], model["writes_timestamps"], model["num_keyframes"]) == ("debiased", False, 3)
    assert (settings["frames"], settings["prompts"]["timestamp"]) == (5, "{time:.1f}s")
    assert record["origin"]["model"] == str(tiny_model)
    free = stored(out)["free"]
    assert (len(free["times"]), len(free["keyframes"][0])) == (5, 3)


def test_a_still_that_began_before_the_window_is_seen(run_eval, tmp_path):
    (folder := tmp_path / "slides").mkdir()
    for number, frame in enumerate(tiny.clip(frames=7).frames):
        Image.fromarray(frame).save(folder / f"{number}.png")
    (folder / "times.json").write_text('{"times": [0, 5, 7.5, 8, 9, 10, 11]}')
    run_eval(write_rows(tmp_path / "samples.jsonl", grounding(video="slides", start=2)), "--frames", 3)
    assert stored(tmp_path / "out")["a"]["times"] == [0, 5, 10]


def test_a_video_is_encoded_once_for_all_its_questions(mixed, tmp_path):
    write_rows(mixed, *(grounding(id=n, video=f"{'ab'[n % 2]}.mp4") for n in range(6)))
    model, calls = parrot("A"), []
    model.model.tower.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    evaluate(load_benchmark(mixed), tmp_path / "out", model, batch_size=2, plots=False)
    assert calls == [6, 6]


def test_the_next_video_is_decoded_meanwhile_and_no_more(mixed):
    decoded = threading.Semaphore(0)

    class Counting(Asker):
        def _decode(self, sample):
            decoded.release()
            return super()._decode(sample)

    asker = Counting(candidate=parrot("A"), frames=2, max_new_tokens=1, batch_size=1)
    videos = asker.run(group_by_video(load_benchmark(mixed).samples))
    next(videos)
    assert [decoded.acquire(timeout=60), decoded.acquire(timeout=60)] == [True, True]
    videos.close()  # It waits for all that was begun.
    assert not decoded.acquire(blocking=False)


def published(shared, tmp_path, name):
    """The real files, and where none is at hand a file in the layout of the publisher's loader."""
    if name == "msrvtt_qa":
        rows = [{"id": n, "video_id": 7010 + n // 2, "question": "who sings?", "answer": "man"} for n in range(6)]
        return write_rows(tmp_path / "test_qa.json", rows)
    if name in ("videomme", "mvbench"):
        return getattr(releases, name)(tmp_path / name)
    if name != "rextime with options":
        return shared / "data/annotations" / name
    real = shutil.copy(shared / "data/annotations/rextime/rextime_val.jsonl", tmp_path)
    lines = Path(real).read_text().splitlines()
    rows = [{"qid": json.loads(line)["qid"], "options": list("wxyz"), "category": "cause_effect"} for line in lines]
    return write_rows(tmp_path / "rextime_val.json", rows).parent


@pytest.mark.parametrize("case", [*(name for name in RULES if name != "samples"), "rextime with options"])
def test_every_benchmark_runs_from_its_published_files(shared, run_eval, tmp_path, case):
    name, annotations = case.split()[0], published(shared, tmp_path, case)
    groups = group_by_video(load_benchmark(name, annotations).samples)[:2]
    for seed, group in enumerate(groups):
        stand_in((tmp_path / "videos" / group.first.video).with_suffix(".mp4"), seed)
    result = run_eval(name, "--annotations", annotations, "--videos", tmp_path / "videos", "--limit", 2)
    assert result.status == 0, result.err
    assert by_id(tmp_path / "out").keys() == {sample.id for group in groups for sample in group.samples}
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["missing"], metrics["videos"], metrics["split"]) == (0, 2, f"{RULES[name].split}, first 2 videos")
    needs_more = {"Acc", "Score"} if "Score" in RULES[name].metrics else {"Acc", "Acc@IoU"} if case == "rextime" else ()
    assert RULES[name].metrics.keys() - metrics.keys() == set(needs_more)
    assert ("(paper)" in result.out) == (
        name not in ("qvhighlights", "activitynet_captions", "nextgqa", "videomme", "mvbench")
    )
    assert ("--split test" in result.err) == (name == "nextgqa")


def test_the_papers_row_stands_beside_ours_and_a_clip_of_another_length_is_noticed(run_eval, mixed, tmp_path):
    write_rows(tmp_path / "charades_sta_test.txt", "a 1 5##a person sits.", "b 2 9##a person leaves.")
    write_rows(tmp_path / "Charades_v1_test.csv", "id,length", "a,12.2", "b,30")
    result = run_eval("charades_sta", "--annotations", tmp_path, "--videos", tmp_path)
    assert "Divid 7B (paper) - 59.50 31.30 51.30" in [" ".join(line.split()) for line in result.out.splitlines()]
    assert "charades_sta_test.txt:2: this video lasts 12.0 s, not 30.0 s (1 questions" in result.err


def test_missing_videos_are_all_listed_before_the_model_is_loaded(run_eval, mixed, tmp_path):
    write_rows(mixed, *(grounding(id=n, video=f"{name}.mp4") for n, name in enumerate("axxy")))
    for place in ([], ["--videos", tmp_path]):
        result = run_eval(mixed, "--model", tmp_path, *place)
        head, first, second = result.err.splitlines()
        assert (result.status, head.startswith("error: 2 of 3 videos are missing")) == (2, True)
        assert ("samples.jsonl:2" in first, "x.mp4" in first, "y.mp4" in second) == (True, True, True)
        assert not (tmp_path / "out").exists()
    result = run_eval(mixed, "--skip-missing", "--json")
    assert (json.loads(result.out)["missing"], "y.mp4" in result.err) == (3, True)


def test_an_unreadable_video_does_not_stop_the_others(run_eval, mixed, tmp_path):
    write_rows(mixed, *(grounding(id=name, video=f"{name}.mp4") for name in "abc"))
    (tmp_path / "a.mp4").write_text("<html>Not found</html>")
    result = run_eval(mixed)
    assert (result.status, "1 of 3 videos cannot be read" in result.err, "a.mp4" in result.err) == (2, True, True)
    assert stored(tmp_path / "out").keys() == {"b", "c"}
    assert json.loads(run_eval(mixed, "--skip-missing", "--json").out)["missing"] == 1
    stand_in(tmp_path / "a.mp4")
    result = run_eval(mixed, "--json")
    assert (json.loads(result.out)["missing"], "2 of 3 videos are done" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "selection"], "write it as name=value"),
        (["--set", "selecton=uniform"], "did you mean 'selection'"),
        (["--set", "selection=best"], "selection is 'best'; choose from"),
        (["--set", "spatial_gate=much"], "spatial_gate is 'much'; it must be of the type float"),
        (["--set", "image_mean=[0.5,"], "image_mean is '[0.5,'"),
        (["--dtype", "int3"], "dtype is 'int3'"),
        (["--set", "dtype=float16", "--dtype", "float32"], "dtype is given twice"),
        (["--subtitles", "."], "--subtitles is for videomme"),
        (["--videos", os.devnull], "is not a folder"),
        (["--out", os.devnull], "is a file; --out takes a folder"),
    ],
)
def test_bad_options(run_eval, mixed, tmp_path, options, message):
    result = run_eval(mixed, *options)
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err
    assert not (tmp_path / "out").exists()


def test_a_model_that_computes_nan_gets_no_score(mixed, tmp_path):
    model = parrot("A")
    model.model.connector.linear_1.weight.data.fill_(float("nan"))
    with pytest.raises(ValueError, match=r"samples.jsonl:1: the model computed NaN"):
        evaluate(load_benchmark(mixed), tmp_path / "out", model, max_new_tokens=2)


@pytest.mark.gpu
def test_on_a_gpu_a_rerun_gives_the_same_predictions(run_eval, mixed, tmp_path):
    for out in ("one", "two"):
        assert run_eval(mixed, "--device", "cuda", "--out", tmp_path / out).status == 0
    assert by_id(tmp_path / "one") == by_id(tmp_path / "two")
