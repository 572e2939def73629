import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import divid
from divid.inference.long_video import focused
from divid.plots import plot_evidence
from divid.searching.calibration import Weights
from divid.searching.engine import Footage, find
from divid.searching.searcher import Result
from divid.video import read_frames
from tests.data.command import run


@pytest.fixture
def video(long, model, encoder):
    with pytest.warns(UserWarning, match=r"long.mp4: 16 frames would fall 25 s apart.*--no-focus"):
        return divid.load(model, device="cpu").open(long, encoder=encoder)


def inside(answer, start, end):
    return sum(start <= time < end for time in answer.times)


def test_each_question_sees_its_own_passages_and_an_even_spread(video, tmp_path):
    red, blue = video.ask_many(["red", "blue"], max_new_tokens=2)
    assert min(inside(red, 31.4, 36.2), inside(red, 250.6, 255), inside(blue, 126, 133) // 2) >= 2
    assert inside(blue, 250.6, 255) == 0
    assert all(len(answer.times) <= 16 and np.diff([0, *answer.times, 400]).max() <= 50.2 for answer in (red, blue))
    assert video.ask("blue", max_new_tokens=2) == blue
    assert "_encoded" not in vars(video)
    middle = next(index for index, time in enumerate(blue.times) if time > 128)
    assert video.thumbnails_of(blue)[middle].mean((0, 1)).argmax() == 2
    plot_evidence(video, [red, blue], tmp_path / "plot.svg")


def test_each_turn_of_a_chat_sees_its_own_passage_and_that_of_the_turn_before(video):
    chat = video.chat()
    first, second = (chat.ask(question, max_new_tokens=2) for question in ("green", "blue"))
    assert inside(first, 126, 133) == 0 and min(inside(second, 126, 133), inside(second, 395, 400)) >= 2
    assert chat.history == [first, second]
    assert video.chat([("green", first.text)]).ask("blue", max_new_tokens=2) == second


@pytest.mark.filterwarnings("ignore:.*apart")
def test_a_file_that_is_replaced_is_never_indexed_as_the_one_before(long, model, encoder, tmp_path):
    video = divid.load(model).open(path := shutil.copy(long, tmp_path / "a.mp4"), encoder=encoder, cache=True)
    shutil.copy(long, tmp_path / "b.mp4")
    (tmp_path / "b.mp4").replace(path)
    with pytest.warns(UserWarning, match="has changed since it was opened"):
        video.ask("red", max_new_tokens=1)
    assert not list(Path(os.environ["DIVID_CACHE"]).glob("index/*/*"))


def test_what_belongs_to_no_question_is_the_even_spread(video, long, model, tmp_path):
    even = read_frames(long, 16).times.tolist()
    with pytest.warns(UserWarning, match="holds only an even spread"):
        video.save(tmp_path / "long.divid")
    assert video.times == divid.load(model, device="cpu").reopen(tmp_path / "long.divid").times == even
    assert (video.duration, video.window) == (400, (0, 400))


@pytest.mark.filterwarnings("ignore:.*apart")
def test_a_file_that_is_gone_still_answers_from_the_even_spread_and_says_so(long, model, encoder, tmp_path):
    video = divid.load(model, device="cpu").open(copy := shutil.copy(long, tmp_path / "a.mp4"), encoder=encoder)
    copy.unlink()
    with pytest.warns(UserWarning, match="sees only an even spread"):
        assert video.ask("red", max_new_tokens=1).times == read_frames(long, 16).times.tolist()


def test_so_does_a_machine_without_the_default_encoder(long, model, monkeypatch):
    monkeypatch.setattr("divid.searching.encoder.DEFAULT_ENCODER", "./absent")
    with pytest.warns(UserWarning, match="cannot be indexed: ./absent"):
        video = divid.load(model, device="cpu").open(long)
    assert video.ask("red", max_new_tokens=1).times == read_frames(long, 16).times.tolist()


def test_the_commands_say_so_keep_to_the_window_and_can_turn_it_off(long, model, encoder, capsys):
    command = ["ground", long, "red", "--model", model, "--encoder", encoder, "--json"]
    window, off, short = (run(capsys, *command, *more) for more in (["--start", 60], ["--no-focus"], ["--end", 200]))
    times = json.loads(window.out)["times"]
    assert "each question sees the passages that it finds" in window.err
    assert min(times) >= 60
    assert sum(250.6 <= time < 255 for time in times) >= 4
    assert json.loads(off.out)["times"] == read_frames(long, 16).times.tolist()
    assert off.err == short.err == ""


@pytest.mark.parametrize("count", [1, 2, 3, 7, 32])
def test_the_best_moment_is_among_any_number_of_frames(count):
    logits, footage = (
        np.random.default_rng(count).normal(-9, 2, 500),
        Footage(np.arange(0.0, 1001, 2), np.zeros((500, 1))),
    )
    moments = focused(
        Result(footage, find("a", footage, logits, None, Weights(logit=1), best_guess=True), []), 0, 1000, count
    )
    assert len(moments) <= count and footage.times[logits.argmax()] in moments


def test_ground_searches_the_whole_index(video, tmp_path):
    red, yellow = video.ground_many(["red", "yellow"])
    assert sorted(np.ravel(red.spans)) == pytest.approx([31.4, 36.2, 250.6, 255], abs=0.3) and not yellow.spans
    assert len(red.scores) == len(red.times) and "_encoded" not in vars(video)
    plot_evidence(video, [red, yellow], tmp_path / "plot.svg")
