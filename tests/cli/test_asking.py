import json
import os
import pty
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from PIL import Image

import divid
from divid.storage.disk_cache import cache_home
from divid.video.write import write_video
from tests import tiny
from tests.data.command import run
from tests.searching import colours


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asking")
    write_video(folder / "clip.mp4", tiny.clip(frames=60).frames, 5)
    tiny.save(folder / "model")
    return folder


def command(files, name, *arguments):
    return name, files / "clip.mp4", *arguments, "--model", files / "model"


def test_ask_streams_the_text_that_json_holds(files, capsys):
    arguments = command(files, "ask", "Who?", "--max-new-tokens", 9)
    plain, data = run(capsys, *arguments), run(capsys, *arguments, "--json")
    assert (plain.status, plain.out) == (0, json.loads(data.out)["text"] + "\n")
    assert plain.err == "warning: an answer was cut short at its limit of new tokens\n"


def test_ground_prints_one_object_a_query_with_times_of_the_whole_video(files, capsys):
    result = run(
        capsys, *command(files, "ground", "a cat", "a dog", "--json", "--start", "0:04", "--end", 9, "--frames", 5)
    )
    answers = [json.loads(line) for line in result.out.splitlines()]
    assert [(answer["question"], answer["source"]) for answer in answers] == [("a cat", "scores"), ("a dog", "scores")]
    for answer in answers:
        ((start, end),) = answer["spans"]
        assert 4 <= start < end <= 9
        assert len(answer["times"]) == len(answer["scores"]) == 5
        assert 4 <= min(answer["times"]) < max(answer["times"]) < 9


@pytest.mark.parametrize("name", ["ask", "ground"])
def test_set_changes_the_model_and_no_cached_video_hides_it(files, capsys, name):
    def answer(*settings):
        short = ["--max-new-tokens", 1] * (name == "ask")
        options = [word for setting in settings for word in ("--set", setting)]
        return json.loads(run(capsys, *command(files, name, "a cat", "--json", *short, *options)).out)

    usual, changed = answer(), answer("num_frames = 5", "num_keyframes=3", "device=cpu")
    assert [len(each["times"]) for each in (usual, changed)] == [6, 5]
    assert name == "ground" or [len(each["keyframes"][0]) for each in (usual, changed)] == [2, 3]
    assert answer("dtype=bfloat16")["scores"] != usual["scores"]


def test_search_checks_its_hits_with_the_model_that_set_describes(files, capsys, tmp_path):
    video, encoder = colours.film(tmp_path / "v.mp4", 12, [("red", 4, 8)]), colours.save(tmp_path / "encoder")
    model = divid.load(files / "model", device="cpu", framework="full")
    expected = divid.search(video, "red", model=model, encoder=encoder, top=1, min_score=0)
    options = ["--query", "red", "--encoder", encoder, "--model", files / "model", "--top", 1, "--min-score", 0]
    result = run(capsys, "search", video, *options, "--json", "--set", "framework=full", "--set", "device=cpu")
    assert [divid.searching.Hit(**json.loads(result.out))] == expected
    assert "weights of the checkpoint are not used" in result.err  # The rival has no router.


@pytest.mark.parametrize(
    ("words", "labels"),
    [
        (["ground", "--best-guess"], {"predicted", "log-odds", "checked"}),
        (["ask", "--max-new-tokens=1"], {"frame score", "keyframes by layer", "spatial gate", "costs"}),
    ],
)
def test_plots_come_as_png_and_svg(files, capsys, tmp_path, words, labels):
    for name in ("plot.png", "plot.svg"):
        line = command(files, words[0], "it costs $5 <or> $6", words[1], "--plot", tmp_path / name)
        assert run(capsys, *line).status == 0
    assert Image.open(tmp_path / "plot.png").size == (1100, 594)
    texts = {
        "".join(node.itertext())
        for node in ElementTree.parse(tmp_path / "plot.svg").iter()
        if node.tag.endswith("text")
    }
    assert {"it costs $5 <or> $6", *labels} <= texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "missing.mp4", "Who?"], "missing.mp4"),
        (["ask", "empty.mp4", "Who?"], "empty.mp4"),
        (["ground", "notes.mp4", "a cat"], "notes.mp4"),
        (["ask", "clip.mp4", " "], "is empty"),
        (["ask", "clip.mp4", "Who?", "--start", "99"], "the video ends at 12"),
        (["ask", "clip.mp4", "Who?", "--start", "soon"], "--start"),
        (["ask", "clip.mp4", "Who?", "--plot", "plot.bmp"], "must end in .png or .svg"),
        (["ask", "clip.mp4", "Who?", "--model", "./no/such/model"], "./no/such/model: no such model folder"),
        (["ask", "clip.mp4", "Who?", "--model", "clip.mp4"], "clip.mp4: is a file"),
        (["ask", "clip.mp4", "Who?", "--model", "model", "--device", "gpu"], "device is 'gpu'"),
        (["ask", "clip.mp4", "Who?", "--set", "num_keyframes"], "write it as name=value"),
        (["ask", "clip.mp4", "Who?", "--set", "keyframes=2"], "did you mean 'num_keyframes'"),
        (["ground", "clip.mp4", "a cat", "--set", "int8_tower=maybe"], "it must be of the type bool"),
        (["ground", "clip.mp4", "a cat", "--model", "model", "--set", "num_keyframes=0"], "of at least 1"),
        (["search", "clip.mp4", "--query", "a", "--model", "model", "--set", "router=hard"], "router is 'hard'"),
        (["search", "clip.mp4", "--query", "a", "--no-check", "--set", "shortlist=0"], "--no-check loads none"),
        (["init", "out", "--llm", "x"], "either --vlm, or both"),
        (["init", "model", "--vlm", "x"], "model: already exists"),
    ],
)
def test_bad_input_ends_with_one_message(files, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(files)
    (files / "empty.mp4").touch()
    (files / "notes.mp4").write_text("not a video")
    status, out, err = run(capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_init_makes_a_model_that_ask_loads(files, capsys, tmp_path):
    from tests.model.test_conversion import make_llm, make_tower, saved

    saved(make_llm("qwen2"), tmp_path / "llm")
    saved(make_tower("siglip")[0], tmp_path / "tower")
    made = run(capsys, "init", tmp_path / "out", "--llm", tmp_path / "llm", "--vision", tmp_path / "tower")
    assert made.status == 0
    assert "start at random" in made.err
    options = ["--model", tmp_path / "out", "--frames", 3, "--max-new-tokens", 2, "--json"]
    assert len(json.loads(run(capsys, "ask", files / "clip.mp4", "Who?", *options).out)["keyframes"]) == 2


def test_doctor_checks_the_native_back_end(capsys):
    result = run(capsys, "doctor", "--json")
    report = json.loads(result.out)
    assert (result.status, report["ok"]) == (0, True)
    assert [check["status"] for check in report["checks"] if check["backend"] == "cpu"] == ["passed"] * 4
    assert report["packages"]["torch"] in run(capsys, "doctor").out


def process(files, *arguments, **streams):
    words = [sys.executable, "-m", "divid", *map(str, command(files, "ask", "Who?", *arguments))]
    return subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}, **streams)


def test_a_terminal_sees_progress_and_ctrl_c_breaks_nothing_and_a_pipe_stays_quiet(files):
    screen, terminal = pty.openpty()
    asking = process(
        files, "--max-new-tokens", 8000, stderr=terminal, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    os.close(terminal)
    shown, deadline = b"", time.monotonic() + 300
    while b"Encoding" not in shown and time.monotonic() < deadline:
        shown += os.read(screen, 4096)
    asking.send_signal(signal.SIGINT)
    with pytest.raises(OSError, match="Input/output"):  # How a terminal says that its program has ended.
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    asking.communicate()
    assert b"Loading the model" in shown
    assert b"Traceback" not in shown
    assert asking.returncode == 130
    assert not list(cache_home().rglob(".partial*"))

    out, err = process(files, "--max-new-tokens", 2, "--json", stderr=subprocess.PIPE).communicate()
    assert json.loads(out)["question"] == "Who?"
    assert err == b"warning: an answer was cut short at its limit of new tokens\n"
