import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open

from divid.searching.encoder import Matcher
from divid.searching.index import Index
from divid.storage.disk_cache import cache_home
from tests import tiny
from tests.searching import colours

KILLED_AFTER_TWO_PARTS = """
import os, signal, sys, torch
from divid.searching.encoder import Matcher
from divid.searching.index import Index
matcher, done = Matcher(sys.argv[1], torch.device("cpu")), []
def advance(share):
    done.append(share)
    if len(done) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
Index(matcher, sys.argv[2]).embeddings(advance)
"""


@pytest.fixture
def matcher(encoder):
    """It counts the frames that reach its tower."""
    matcher = Matcher(encoder, torch.device("cpu"))
    matcher.seen = []
    matcher._network.vision_model.embeddings.register_forward_hook(lambda _, x, y: matcher.seen.append(len(y)))
    return matcher


def red(matcher, video, **options):
    matcher.seen.clear()
    return matcher.logits(matcher.embed_texts(["red"]), Index(matcher, video, **options).embeddings()[1])[0]


@torch.no_grad()
def test_logits_are_the_encoders_own(matcher):
    frames = np.array([*colours.COLOURS.values()], np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    ids = tiny.tokenizer()(["red", "blue"], padding="max_length", max_length=12, return_tensors="pt").input_ids
    pixels = torch.tensor(frames).permute(0, 3, 1, 2) / 127.5 - 1
    true = colours.trained()(ids, pixels, interpolate_pos_encoding=True).logits_per_text
    ours = matcher.logits(matcher.embed_texts([" Red", "BLUE"]), matcher.embed_frames(frames))
    np.testing.assert_allclose(ours, true, atol=0.3)


def test_the_end_of_a_long_text_counts_and_special_tokens_are_text(matcher):
    first, second = matcher.embed_texts(["x" * 12 + "red", "x" * 12 + "blue"])
    assert not np.allclose(first, second, atol=1e-3)
    assert 2 not in matcher._tokenizer.encode("<|im_end|>")


def test_unchanged_frames_are_encoded_once_a_part(matcher, long):
    assert len(red(matcher, long)) == 200
    assert sum(matcher.seen) <= 4 + 2 * 4


def test_it_is_built_once_even_under_another_name_and_a_whole_index_does_not_open_the_video(matcher, long, tmp_path):
    first = red(matcher, long)
    again = Index(matcher, shutil.copy(long, tmp_path / "copy.mp4"))
    matcher.seen.clear()
    np.testing.assert_array_equal(matcher.logits(matcher.embed_texts(["red"]), again.embeddings()[1])[0], first)
    assert not matcher.seen
    assert "reel" not in vars(again)


def test_a_changed_file_is_noticed_though_it_keeps_its_size_and_date(matcher, tmp_path, monkeypatch):
    monkeypatch.setattr("divid.video.fingerprint._SETTLED_S", 0)
    video, other = (colours.film(tmp_path / f"{name}.mkv", 8, [(name, 0, 8)]) for name in ("red", "blue"))
    size = max(video.stat().st_size, other.stat().st_size)
    video.write_bytes(video.read_bytes().ljust(size, b"\0"))
    before = video.stat()
    assert red(matcher, video).min() > 0
    video.write_bytes(other.read_bytes().ljust(size, b"\0"))
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert red(matcher, video).max() < -8


def test_a_killed_index_resumes_to_the_same_logits(matcher, encoder, long):
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_TWO_PARTS, encoder, long], check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed, encoded = red(matcher, long), len(matcher.seen)
    np.testing.assert_array_equal(resumed, red(matcher, long, cache=False))
    assert (encoded, len(matcher.seen)) == (2, 4)


def test_a_part_carries_its_version_and_a_damaged_one_is_made_again(matcher, long):
    whole = red(matcher, long)
    part = max(cache_home().glob("index/*/*"), key=lambda path: path.stat().st_size)
    with safe_open(part, "numpy") as file:
        assert '"version": 1' in file.metadata()["divid_index"]
    part.write_bytes(part.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(red(matcher, long), whole)
    assert len(matcher.seen) == 1


def test_a_cut_file_warns_once_and_again_from_the_cache(matcher, tmp_path):
    video = colours.film(tmp_path / "cut.mkv", 400)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    for name in ("cut.mkv", "renamed.mkv"):
        video = video.rename(tmp_path / name)
        with pytest.warns(UserWarning, match=f"{name}: is cut off") as told:
            red(matcher, video)
        assert len(told) == 1


def test_without_a_cache_nothing_is_written(matcher, long):
    red(matcher, long, cache=False)
    assert not list(cache_home().iterdir())


def test_a_model_of_another_kind_is_refused(model):
    with pytest.raises(ValueError, match="a 'divid' model cannot index videos"):
        Matcher(model, torch.device("cpu"))


def test_a_window_makes_only_its_own_parts(matcher, long):
    edges, rows = Index(matcher, long).embeddings(window=(201, 300))
    assert (edges[0], edges[1], edges[-1], len(matcher.seen)) == (201, 202, 300, 2)
    np.testing.assert_array_equal(rows, Index(matcher, long).embeddings()[1][100:150])


def test_a_short_video_gets_the_frames_between_too_and_no_time_before_its_first(matcher):
    frames = np.full((32, 16, 16, 3), colours.GREY, np.uint8)
    frames[16] = colours.COLOURS["red"]
    edges, rows = Index(matcher, frames, times=range(20, 52)).embeddings()
    (at,) = np.flatnonzero(matcher.logits(matcher.embed_texts(["red"]), rows)[0] > 0)
    assert (len(rows), edges[0], edges[at], edges[at + 1], edges[-1]) == (31, 20, 35.5, 36.5, 52)
