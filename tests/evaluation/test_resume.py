"""However a run is split or broken off, its predictions are those of one unbroken process."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from divid.data import Prediction, Sample, read_samples
from divid.evaluation.groups import Group, group_by_video
from divid.evaluation.results import OutputFolder
from tests import tiny
from tests.data.rows import grounding, write_rows
from tests.evaluation.runs import MIXED, stand_in

# One setting draws at random, and the other adds weights that the checkpoint lacks.
SETTINGS = ["--set", "selection=importance", "--set", "branch_lora=2"]


def outputs(out):
    files = [out / "predictions.jsonl", out / "metrics.json", out / "analysis.json", *out.glob("videos/*")]
    return {path.name: path.read_bytes() for path in files}


@pytest.fixture
def command(mixed, tiny_model):
    options = ["--model", tiny_model, "--max-new-tokens", "4", "--no-plots", "--device", "cpu", *SETTINGS]
    return ["-m", "divid", "eval", mixed, *options, "--out"]


@pytest.fixture
def one_thread(monkeypatch):
    """The last bits of the evidence may depend on the number of threads."""
    import torch

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_ranks_give_the_files_of_one_process(run_eval, mixed, command, tmp_path, one_thread):
    alone = run_eval(mixed, *SETTINGS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    two = subprocess.run([*launch, *command, tmp_path / "two"], env=loopback, capture_output=True, text=True)
    assert (two.returncode, two.stdout) == (0, alone.out), two.stderr
    assert outputs(tmp_path / "two") == outputs(tmp_path / "out")


def test_a_killed_run_resumes_to_the_same_files(run_eval, mixed, command, tmp_path, one_thread):
    write_rows(mixed, *MIXED, *(grounding(id=n, video="c.mp4", start=n / 10) for n in range(24)))
    out = tmp_path / "killed"
    with subprocess.Popen([sys.executable, *command, out]) as process:
        while process.poll() is None and not any(out.glob("videos/[!.]*")):
            time.sleep(0.005)
        process.kill()
    done = {path: path.stat().st_mtime_ns for path in out.glob("videos/[!.]*")}
    assert 0 < len(done) < 30
    (out / "videos/.partial-0.json").write_text('{"version": 1, "sta')
    resumed = run_eval(mixed, *SETTINGS, "--out", out)
    assert f"resuming: {len(done)} of 30 videos are done" in resumed.err
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert resumed.out == run_eval(mixed, *SETTINGS).out
    assert outputs(out) == outputs(tmp_path / "out")


def test_a_trial_grows_into_the_whole_run_after_everything_moved(run_eval, mixed, tiny_model, tmp_path):
    run_eval(mixed, "--out", tmp_path / "whole")
    assert "first 2 videos" in run_eval(mixed, "--limit", 2).out
    moved = tmp_path / "moved"
    shutil.copytree(tiny_model, moved / "model")
    for video in tmp_path.glob("*.mp4"):
        video.rename(moved / video.name)
    mixed.write_bytes(mixed.read_text().replace("\n", "\r\n\r\n").encode("utf-16"))
    assert "2 of 6 videos are done" in run_eval(mixed, "--videos", moved, "--model", moved / "model").err
    assert outputs(tmp_path / "out") == outputs(tmp_path / "whole")


def test_a_damaged_result_is_computed_again(run_eval, mixed, tmp_path):
    run_eval(mixed, "--limit", 1)
    before, (file,) = outputs(tmp_path / "out"), (tmp_path / "out/videos").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert f"{file}: is damaged" in run_eval(mixed, "--limit", 1).err
    assert outputs(tmp_path / "out") == before


def test_other_settings_are_refused_by_name_and_change_nothing(run_eval, mixed, tiny_model, tmp_path):
    out = tmp_path / "out"
    run_eval(mixed, "--limit", 1)
    before = outputs(out), (out / "settings.json").read_text()

    def refused(message, *options):
        result = run_eval(mixed, *options)
        assert (result.status, message in result.err) == (2, True), result.err
        assert (outputs(out), (out / "settings.json").read_text()) == before

    refused("made with frames = 6, not 4", "--frames", 4)
    refused("max_new_tokens = 4, not 5", "--max-new-tokens", 5)
    refused("batch_size = 16, not 1", "--batch-size", 1)
    refused("dtype = 'int8', not 'bfloat16'", "--dtype", "bfloat16")
    refused("dtype = 'int8', not 'bfloat16'", "--set", "dtype=bfloat16")
    refused("frames = 6, not 5", "--set", "num_frames=5")
    refused("model.selection = 'top_k', not 'uniform'", "--set", "selection=uniform")
    refused("model_hash", "--model", tiny.save(tmp_path / "retrained", seed=1))
    file = shutil.copytree(tiny_model, tmp_path / "reworded") / "processor_config.json"
    file.write_text(file.read_text().replace("Answer with", "Reply with"))
    refused("prompts.choice", "--model", file.parent)
    with FileLock(out / ".lock"):
        refused("another evaluation is writing here")
    stand_in(tmp_path / "a.mp4", seed=9)
    refused("a.mp4: is not the video that gave")
    write_rows(mixed, MIXED[0] | {"query": "another door"}, *MIXED[1:])
    refused("questions_hash")


def test_a_folder_of_other_files_or_of_a_newer_version_is_left_alone(run_eval, mixed, tmp_path):
    assert "holds files that no evaluation wrote" in run_eval(mixed, "--out", tmp_path).err
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    assert "holds files that no evaluation wrote" in run_eval(mixed, "--out", tmp_path).err
    (tmp_path / "settings.json").write_text(json.dumps({"version": 2, "settings": {}, "origin": {}}))
    assert "settings.json: a run of version 2 needs a newer Divid" in run_eval(mixed, "--out", tmp_path).err


def test_a_folder_of_version_1_is_still_read():
    folder, sample = OutputFolder(Path(__file__).with_name("run_v1")), Sample(**grounding())
    folder.check_ours()
    video = folder.read(Group([sample]))
    (result,) = video.results
    assert (video.times, result.keyframes, result.gates) == ([3, 9], [[0], [1]], [("door", 0.25)])
    assert result.prediction(sample) == Prediction("a", ((0, 6),), text="From 0 to 6.", meta={"source": "scores"})


@pytest.mark.parametrize("name", ["frames/times.json", "frames/1.bmp", "long.bmp"])
def test_any_change_to_a_video_is_noticed_also_one_that_keeps_its_size(run_eval, tmp_path, monkeypatch, name):
    monkeypatch.setattr("divid.video.fingerprint._SETTLED_S", -1)  # So that hashes are cached at once.
    (tmp_path / "frames").mkdir()
    for file in ("frames/1.bmp", "frames/2.bmp", "long.bmp"):
        Image.new("RGB", (256, 256)).save(tmp_path / file)
    (tmp_path / "frames/times.json").write_text('{"fps": 1}')
    samples = write_rows(tmp_path / "s.jsonl", grounding(video=["frames", "long.bmp"], spans=[0, 1]))
    assert [run_eval(samples).status for _ in range(2)] == [0, 0]
    old = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(old[:-2] + b"4" + old[-1:])
    assert "is not the video that gave" in run_eval(samples).err


def test_the_videos_of_a_run_of_release_0_1_are_still_recognised():
    stored = Path(__file__).parents[1] / "stability/formats/v1"
    groups, folder = group_by_video(read_samples(stored / "samples.jsonl")), OutputFolder(stored / "evaluation")
    assert [folder.is_done(group) for group in groups] == [True]
