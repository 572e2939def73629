"""A kill, a full disk, a read-only folder and other processes lose nothing and leave nothing half-written in use."""

import math
import os
import resource
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from divid.storage.disk_cache import DiskCache, cache_home
from divid.storage.files import atomic_folder, write_rows, write_text
from divid.storage.run_folder import RunFolder


@contextmanager
def disk_that_fills_at(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def start(code, *arguments):
    imports = "import os, sys; from pathlib import Path; from divid.storage.disk_cache import DiskCache"
    return subprocess.Popen([sys.executable, "-W", "error", "-c", f"{imports}\n{code}", *map(str, arguments)])


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(OSError, match=r"a\.txt"), disk_that_fills_at(1000):
        write_text(tmp_path / "a.txt", "new" * 1000)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out") as partial:
        (partial / "a").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_full_disk_only_costs_the_cache_its_entry(tmp_path):
    cache = DiskCache(tmp_path)
    with pytest.warns(UserWarning, match="nothing was cached"), disk_that_fills_at(1000):
        cache.put("key", lambda path: path.write_bytes(bytes(5000)))
    assert cache.get("key", Path.read_bytes) is None
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_still_serves(tmp_path):
    DiskCache(tmp_path).put("old", lambda path: path.write_text("kept"))
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o555)
    code = """
import warnings
os.chdir(sys.argv[1])
if os.geteuid() == 0:
    os.setuid(65534)  # Permissions do not bind root.
with warnings.catch_warnings(record=True, action="always") as said:
    DiskCache(".", 999).put("new", lambda path: path.write_text("lost"))
assert "nothing was cached" in str(said[0].message)
assert DiskCache(".").get("old", Path.read_text) == "kept"
"""
    assert start(code, tmp_path).wait() == 0


def test_a_kill_in_mid_write_leaves_no_entry_and_its_remains_are_cleared(tmp_path):
    code = "DiskCache(sys.argv[1]).put('key', lambda path: (path.write_text('half'), os.kill(os.getpid(), 9)))"
    assert start(code, tmp_path).wait() == -9
    cache, (remains,) = DiskCache(tmp_path, 1000), tmp_path.iterdir()
    assert cache.get("key", Path.read_text) is None
    os.utime(remains, (0, 0))
    cache.put("key", lambda path: path.write_text("whole"))
    assert cache.get("key", Path.read_text) == "whole"
    assert not remains.exists()


def test_processes_that_share_a_small_cache_read_only_whole_entries(tmp_path):
    code = """
cache, hits = DiskCache(sys.argv[1], 30_000), 0
for turn in range(200):
    key = str(turn * int(sys.argv[2]) % 7)
    cache.put(key, lambda path: path.write_text(key * 9000))
    found = cache.get(key, Path.read_text)
    assert found in (None, key * 9000)
    hits += found is not None
assert hits
"""
    assert [process.wait() for process in [start(code, tmp_path, step) for step in (1, 3)]] == [0, 0]


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = DiskCache(tmp_path, 250)
    for age, key in enumerate("ab"):
        cache.put(key, lambda path: path.write_bytes(bytes(100)))
        os.utime(next((tmp_path / key).iterdir()), (age, age))
    cache.get("a", Path.read_bytes)
    cache.put("c", lambda path: path.write_bytes(bytes(100)))
    assert [cache.get(key, Path.read_bytes) is not None for key in "abc"] == [True, False, True]


def test_json_holds_null_for_what_is_not_finite(tmp_path):
    write_rows(tmp_path / "log.jsonl", [{"loss": math.nan, "norms": [math.inf, 0.5], "note": "NaN"}])
    assert (tmp_path / "log.jsonl").read_text() == '{"loss": null, "norms": [null, 0.5], "note": "NaN"}\n'
    (folder := tmp_path / "run").mkdir()
    (folder / "run.json").write_text('{"version": 1, "identity": {"limit": Infinity}}')
    with RunFolder(folder).claim({"limit": math.inf}):
        assert '"limit": null' in (folder / "run.json").read_text()


def test_a_library_that_fills_the_disk_or_loses_its_file_costs_only_the_entry(tmp_path):
    cache, tensors = DiskCache(tmp_path), {"features": np.zeros(1000)}
    with pytest.warns(UserWarning, match="nothing was cached"), disk_that_fills_at(1000):
        cache.put("key", partial(save_file, tensors))
    cache.put("key", partial(save_file, tensors))

    def evicted_while_it_is_read(path):
        path.unlink()
        raise RuntimeError(f"unable to open file <{path}> in read-only mode")  # As PyTorch's mapping does.

    with warnings.catch_warnings(action="error"):
        assert cache.get("key", evicted_while_it_is_read) is None


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.rglob("*")}


def test_only_its_owner_reads_the_cache_also_what_was_there_before(usual_umask):
    (folder := cache_home() / "videos").mkdir(0o755)
    DiskCache(folder).put("key", lambda path: path.write_text("pixels"))
    assert modes(cache_home()) == {0o700, 0o600}


def test_a_setgid_cache_is_shared_with_its_group_alone(tmp_path, usual_umask):
    tmp_path.chmod(0o2775)
    DiskCache(tmp_path).put("key", partial(save_file, {"features": np.zeros(1)}))
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("key/*")] == [0o660]


def test_a_folders_files_have_one_mode_and_a_replaced_file_keeps_its_own(tmp_path, usual_umask):
    with atomic_folder(tmp_path / "model") as staged:
        save_file({"weight": np.zeros(1)}, staged / "model.safetensors")
    assert modes(tmp_path / "model") == {0o644}
    (tmp_path / "private.csv").touch(0o600)
    write_text(tmp_path / "private.csv", "new")
    assert (tmp_path / "private.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["clip.MP4", "photo.jpg"])
def test_no_other_kind_of_file_replaces_a_video_or_an_image(tmp_path, name):
    (tmp_path / name).write_text("pixels")
    with pytest.raises(FileExistsError, match="would be lost"):
        write_rows(tmp_path / name, [{}])
    assert (tmp_path / name).read_text() == "pixels"
