import json
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import divid
from divid.data import Sample, write_samples
from divid.evaluation.compare.cases import PLAIN_QUESTIONS, Question, with_sign
from divid.evaluation.compare.feature_cache import FeatureCache
from divid.evaluation.compare.latency import nearest_count
from divid.evaluation.compare.methods import Workload
from divid.evaluation.compare.summary import percentage, wilson
from divid.inference import VideoModel
from divid.video.write import write_video
from tests import tiny
from tests.data.command import run
from tests.searching import colours


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    write_video(folder / "clip.mp4", tiny.clip(frames=12).frames, 2)
    tiny.save(folder / "model", num_frames=8, int8_tower=True, **tiny.LAZY | {"shortlist": 2})
    colours.save(folder / "encoder", colours.untrained())
    return folder


def command(files, out, *arguments):
    models = "--model", files / "model", "--encoder", files / "encoder", "--device", "cpu"
    return "compare", *arguments, "--out", out, *models, "--max-new-tokens", "3"


def rows_of(result):
    assert result.status == 0, result.err
    return {row["method"]: row for row in map(json.loads, result.out.splitlines())}


def test_every_method_is_scored_and_drawn_and_a_killed_run_resumes(files, tmp_path, capsys):
    arguments = *command(files, tmp_path, files / "clip.mp4", "--json"), "--signs"
    threads = f"import torch; torch.set_num_threads({torch.get_num_threads()}); from divid.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", threads, *map(str, arguments), "900"]) as job:
        while len(list(tmp_path.glob("outcomes/[!.]*"))) < 9 and job.poll() is None:
            time.sleep(0.05)
        job.kill()
    kept = {file: file.stat().st_ino for file in tmp_path.glob("outcomes/[!.]*")}
    assert len(kept) >= 9 and not (tmp_path / "results.json").exists()

    rows = rows_of(run(capsys, *arguments, len(kept) // 9 + 1))
    assert {file: file.stat().st_ino for file in kept} == kept
    timed = ["Source on fewer frames, at the same latency", "AKS, at the same latency"]
    assert list(rows) == ["Source", "Full", "Divid", *timed, "Slow-Fast", "AKS", "ToMe", "AIM"]
    assert json.loads((tmp_path / "results.json").read_text())["rows"] == list(rows.values())
    assert all(name in (tmp_path / "chart.svg").read_text() for name in rows)
    assert rows["Source"]["same_answer"][0] == rows["Source"]["same_token"][0] == 100 > rows["AIM"]["same_token"][0]
    assert all(row["settings"]["int8_tower"] for name, row in rows.items() if name not in ("Source", "Divid"))
    assert (rows["Slow-Fast"]["settings"]["shortlist"], rows["AIM"]["questions"]) == (2, len(kept) // 9 + 1)
    refused = run(capsys, *arguments, 1, "--frames", 4)
    assert refused.status == 2 and "made with frames = 8, not 4" in refused.err


def test_own_samples_are_scored_as_each_setting_answers_them_alone(files, tmp_path, capsys):
    with pytest.warns(UserWarning, match="not used"):
        full = divid.load(files / "model", device="cpu", framework="full")
    videos = {"Source": full, "Divid, temporal_grid=1": divid.load(files / "model", device="cpu", temporal_grid=1)}
    videos = {name: loaded.open(files / "clip.mp4", start=1) for name, loaded in videos.items()}
    questions = ["Who?", "Why is it so?", "When?", "What now?", "And where?"]
    said = {name: [video.ask(one, max_new_tokens=3).text for one in questions] for name, video in videos.items()}
    answers = [*said["Source"][:2], *["nothing like it"] * 3]
    samples = [
        Sample(id=question, video=files / "clip.mp4", start=1, question=question, answer=answer)
        for question, answer in zip(questions, answers, strict=True)
    ]
    write_samples(tmp_path / "s.jsonl", samples)
    options = "--method", "divid", "--method", "aim", "--vary", "temporal_grid=1,2", "--vary", "prune_layers=[2,3]"
    rows = rows_of(run(capsys, *command(files, tmp_path / "out", tmp_path / "s.jsonl", "--json", *options)))
    assert list(rows)[1:3] == ["Divid, temporal_grid=1", "AIM, temporal_grid=1, prune_layers=[2, 3]"] and len(rows) == 5
    assert rows["Source"]["right"][0] == 40
    ours = rows["Divid, temporal_grid=1"]
    assert ours["same_answer"][0] == 20 * np.equal(*said.values()).sum() < 100
    plain = videos["Source"].ask_many(PLAIN_QUESTIONS, max_new_tokens=32)
    asked = [(one.question, full.processor.builder.answer(one.text)) for one in plain]
    shares = [np.equal(*(video.likeliest_tokens(*one) for video in videos.values())).mean() for one in asked]
    assert ours["same_token"][0] == pytest.approx(100 * np.mean(shares))


@pytest.mark.parametrize("framework", ["aks", "tome", "aim"])
def test_a_rivals_budget_is_the_one_whose_real_run_comes_nearest(framework):
    work, source = Workload(tiny.clip(), "Who?"), VideoModel(*tiny.build(framework="full"))
    target, steps = work.flops(VideoModel(*tiny.build())) * 0.8, 6 if framework == "aks" else 16
    real = [work.flops(VideoModel(*tiny.build(framework=framework, budget=(n + 1) / steps))) for n in range(steps)]
    best = int(np.abs(np.array(real) - target).argmin())
    assert 0 < best < steps - 1
    assert work.fit(source, {"framework": framework}, target) == ((best + 1) / steps, real[best])


@pytest.mark.parametrize(
    ("latency", "count"),
    [
        (lambda frames: 1 + 0.5 * frames, 12),
        (lambda frames: 4 + 0.5 * frames, 6),
        (lambda frames: 3 + 0.1 * frames + max(frames - 10, 0), 13),
        (lambda frames: 0.1 * frames, 32),
        (lambda frames: 60 + frames, 1),
    ],
    ids=["straight", "a fixed cost", "few frames are skipped as unchanged", "always quicker", "always slower"],
)
def test_a_rival_gets_the_frames_that_come_nearest_to_divids_latency(latency, count):
    assert nearest_count(latency, 7.1, 32) == count


def test_the_next_tokens_of_a_greedy_answer_are_that_answer():
    model, processor = tiny.build(**tiny.LAZY)
    inputs = processor("Who?", tiny.clip())
    answer = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :].tolist()
    assert VideoModel(model, processor).open(tiny.clip()).likeliest_tokens("Who?", answer) == answer


@torch.no_grad()
def test_the_memory_spares_a_tower_its_work_except_on_the_clock():
    (tower, other), memory, seen = (tiny.build(int8_tower=on)[0].tower for on in (False, True)), FeatureCache(), []
    pixels = torch.tensor(tiny.clip().frames).permute(0, 3, 1, 2)
    true = tower(pixels, 16)
    for one in (tower, other):
        memory.serve(one)
        one.vision.embeddings.register_forward_hook(lambda _, __, rows: seen.append(len(rows)))
    with memory.set_aside():
        tower(pixels[:4], 16), tower(pixels[:4], 16)
    torch.testing.assert_close(tower(pixels, 16), true)
    tower(pixels, 16), tower(pixels, 8), other(pixels, 16)
    assert seen == [4, 4, 2, 6, 6]


def test_a_sign_stands_in_two_frames_in_a_row_of_a_copy():
    frames = np.zeros((6, 90, 160, 3), np.uint8)
    shown = np.flatnonzero(with_sign(frames, "cat", 12, random.Random(0)).any((1, 2, 3)))
    assert np.diff(shown).tolist() == [1] and not frames.any()


def test_an_answer_counts_as_whole_words_or_as_the_option_that_it_picks():
    word, choice = Question("What?", "sugar"), Question("Who?", "B", ("a man", "a dog"))
    assert [word.is_right(reply) for reply in ('It says "SUGAR".', "sugary", "")] == [True, False, False]
    assert [choice.is_right(reply) for reply in ("(B)", "A dog.", "A")] == [True, True, False]
    assert choice.reading("(B)") == choice.reading("A dog.")


def test_wilsons_interval_equals_the_published_ones():
    """Newcombe (1998), Two-sided confidence intervals for the single proportion."""
    assert wilson(81, 263)[1:] == pytest.approx([25.53, 36.62], abs=0.01)
    assert wilson(0, 20) == pytest.approx([0, 0, 16.11], abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "tomé"], "unknown method 'tomé'"),
        (["--vary", "num_keyframes"], "--vary num_keyframes: write it as name=value"),
        (["--vary", "num_keyframes=2,many"], "num_keyframes is 'many'"),
        (["--vary", "budget=0.5"], "set by Divid's FLOPs"),
        (["--vary", "prune_layers=[1,2]", "--method", "aks"], "a setting of AIM"),
        (["missing.mp4"], "missing.mp4"),
        (["s.jsonl"], 's.jsonl:1: a sample to compare on needs a "video", a "question"'),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(files, tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_samples("s.jsonl", [Sample(id="a", video=files / "clip.mp4", query="noise", spans=[(1, 2)])])
    result = run(capsys, *command(files, "out", files / "clip.mp4", *arguments))
    assert result.status == 2 and message in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "5",
            ["5.", "It is 5, I think", "5.0", "(5)", "有5个"],
            ["2.5", "5.2", ".5", "-5", "1,5", "5,000", "1/5", "5:30", "3-5"],
        ),
        ("2.5", ["about 2.5 m"], ["2", "12.5", "2.55"]),
        ("five", ["five dogs"], ["twenty-five", "twenty five"]),
        ("can", ["a can"], ["I can't tell"]),
        ("red car", ["A Red  car's door"], ["red, car", "a red cart"]),
        ("猫", ["是一只猫。"], ["是狗"]),
        ("कम", ["बहुत कम है"], ["कमी"]),
    ],
)
def test_a_part_of_a_number_or_of_a_word_is_not_the_answer(answer, right, wrong):
    assert [reply for reply in right + wrong if Question("What?", answer).is_right(reply)] == right


def test_questions_that_go_with_their_video_give_a_wider_interval():
    hits = [True] * 10 + [False] * 10
    assert percentage(hits, list("ab" * 10)) == percentage(hits, ["a"] * 20) == pytest.approx(wilson(10, 20))
    assert percentage(hits, sorted("abcd" * 5)) == pytest.approx(wilson(1.5, 3))
