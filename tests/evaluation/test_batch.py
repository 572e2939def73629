import json
import signal
import subprocess
import sys

import pytest

import divid
from divid.data import read_predictions
from divid.video.write import write_video
from tests import tiny
from tests.data.command import run

ROWS = [
    {"id": "a", "video": "0.mp4", "question": "Who?"},
    {"id": "b", "video": "1.mp4", "question": "Which?", "options": ["x", "y"]},
    {"id": "c", "video": "0.mp4", "query": "a cat"},
    {"id": "d", "video": "2.mp4", "messages": [{"role": r, "content": r} for r in ("user", "assistant", "user")]},
]
KILLED_AFTER_ONE_VIDEO = """
import os, signal
from divid.cli import main
from divid.evaluation.results import OutputFolder
write = OutputFolder.write
OutputFolder.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
main()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        write_video(f"{seed}.mp4", tiny.clip(seed).frames, 1)
    write(ROWS)
    return ["batch", "q.jsonl", "--out", "a.jsonl", "--max-new-tokens", "4", "--model", str(tiny.save(tmp_path / "m"))]


def write(rows):
    with open("q.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def test_rows_with_no_answers_get_those_of_ask_and_ground_in_their_order(command, tmp_path, capsys):
    assert run(capsys, *command).status == 0
    a, b, c, d = read_predictions("a.jsonl")
    owner = divid.load("m")
    assert (a.id, b.id, a.text) == ("a", "b", owner.open("0.mp4").ask("Who?", max_new_tokens=4).text)
    assert list(c.spans) == owner.open("0.mp4").ground("a cat").spans
    assert d.text == owner.open("2.mp4").chat([("user", "assistant")]).ask("user", max_new_tokens=4).text
    assert not (tmp_path / "a.jsonl.partial").exists()


def test_bad_rows_are_named_the_rest_are_answered_and_only_mended_ones_run_again(command, tmp_path, capsys):
    (tmp_path / "bad.mp4").write_text("no video")
    bad = ["{broken", {"video": "gone.mp4", "question": "?"}, {"video": "bad.mp4", "question": "?"}]
    write([*ROWS, *bad, {"id": "long", "video": "1.mp4", "question": "x" * 9000}, {"question": "No video?"}])
    result = run(capsys, *command)
    named = sorted(line.split(":")[2] for line in result.err.splitlines() if line.startswith("not answered"))
    assert (result.status, named, [one.id for one in read_predictions("a.jsonl")]) == (1, list("56789"), list("abcd"))
    write([*ROWS, {"id": "long", "video": "1.mp4", "question": "Shorter?"}])
    result = run(capsys, *command)
    assert (result.status, len(read_predictions("a.jsonl"))) == (0, 5) and "2 of 3 videos are done" in result.err


def test_a_killed_run_resumes_and_two_ranks_give_the_same_file(command, tmp_path, capsys):
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_ONE_VIDEO, *command], check=False)
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "a.jsonl").exists()
    assert "1 of 3 videos are done" in run(capsys, *command).err
    alone = (tmp_path / "a.jsonl").read_text()
    (tmp_path / "a.jsonl").unlink()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", "-m", "divid", *command], check=True)
    assert (tmp_path / "a.jsonl").read_text() == alone


def test_the_output_replaces_nothing_but_predictions(command, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0] | {"answer": "A label"}))
    assert "would be lost" in run(capsys, *command).err
