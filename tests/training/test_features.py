import shutil

import pytest
import torch

from divid.data import Sample
from divid.storage.disk_cache import DiskCache
from divid.training.features import FeatureCache
from divid.video.write import write_video
from tests import tiny
from tests.training import runs


def sample(video, **window):
    return Sample(id="a", video=video, question="?", answer="!", **window)


def test_an_entry_is_found_by_content_tower_and_sampling_alone(workspace, tmp_path):
    model, processor = tiny.build()
    video, disk = shutil.copy(workspace / "2.mp4", tmp_path / "v.mp4"), DiskCache(tmp_path / "cache")
    cache = FeatureCache(disk, model.tower, on_cpu=True)
    pixels = cache.read(sample(video), processor)
    cache.features(pixels, model.tower)

    def found(video=video, seed=0, window=None, **settings):
        other, its_processor = tiny.build(seed, **settings)
        if seed == 0:
            other.tower.load_state_dict(model.tower.state_dict())
        return (
            FeatureCache(disk, other.tower, on_cpu=True).read(sample(video, **window or {}), its_processor).are_features
        )

    stored = cache.read(sample(video), processor)
    assert (stored.times, stored.duration) == (pixels.times, 9.0)
    assert torch.equal(stored.values, model.tower(pixels.values))
    assert found(workspace / "2.mp4") and found(num_keyframes=1, temporal_grid=1, router="add")
    assert not any([found(seed=1), found(num_frames=5), found(keyframe_grid=2), found(image_mean=[0.1] * 3)])
    assert not any([found(window={"start": 1}), found(window={"end": 8})])
    shutil.copy(workspace / "1.mp4", video)
    assert not found()


def tower_frames(run, *overrides, **options):
    seen = []

    def count(module, inputs, output):
        if type(module).__name__ == "Tower":
            seen.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(count):
        run(*overrides, **options)
    return sum(seen)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_tower_sees_each_frame_once_and_the_weights_are_the_same(run, reference, tmp_path, workers):
    assert tower_frames(run, f"train.workers={workers}") == 6 + 4 + 6 + 1
    assert tower_frames(run, f"train.workers={workers}", name="again") == 0
    runs.assert_same_weights(tmp_path / "out", tmp_path / "again")
    runs.assert_same_weights(tmp_path / "out", reference, atol=1e-5)


def test_a_damaged_or_unwritable_cache_costs_only_time(run, reference, tmp_path):
    run(f"data.cache={tmp_path}/cache", name="first")
    for entry in (tmp_path / "cache").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    with pytest.warns(UserWarning, match="damaged"):
        run(f"data.cache={tmp_path}/cache", name="damaged")
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="nothing was cached"):
        run(f"data.cache={tmp_path}/file/cache", name="unwritable")
    for name in ("damaged", "unwritable"):
        runs.assert_same_weights(tmp_path / name, reference, atol=1e-5)


def test_int8_features_from_a_cpu_do_not_serve_a_run_on_a_gpu(tmp_path):
    (model, processor), disk = tiny.build(int8_tower=True), DiskCache(tmp_path / "cache")
    write_video(tmp_path / "clip.mp4", tiny.clip().frames, 2)
    here, there = (FeatureCache(disk, model.tower, on_cpu=on_cpu) for on_cpu in (True, False))
    here.features(here.read(asked := sample(tmp_path / "clip.mp4"), processor), model.tower)
    assert here.read(asked, processor).are_features and not there.read(asked, processor).are_features
