"""Saved encoded videos, and the cache made of them."""

import pytest
import torch

from divid.hub.identity import hash_of
from divid.inference import VideoModel
from divid.inference.identity import model_digest
from divid.storage.disk_cache import cache_home
from divid.video.write import write_video
from tests import tiny


def ask(video):
    return video.ask("Who is there?", max_new_tokens=5)


def count_tower_runs(owner):
    runs = []
    owner.model.tower.register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize(
    "settings",
    [{}, {"selection": "debiased"}, {"fusion": "output"}, {"contextual_keyframes": True}, tiny.LAZY],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reopened_video_answers_the_same(tmp_path, settings, dtype):
    def owner():
        model, processor = tiny.build(**settings)
        return VideoModel(model.to(dtype), processor)

    video = owner().open(tiny.clip(), start=1, system="Be brief.")
    answer = ask(video)
    video.save(tmp_path / "video.divid")
    reopened = owner().reopen(tmp_path / "video.divid")
    assert ask(reopened) == answer
    assert (reopened.thumbnails == video.thumbnails).all()


def test_another_models_file_and_a_damaged_one_are_refused(tmp_path):
    owner, path = VideoModel(*tiny.build()), tmp_path / "video.divid"
    owner.open(tiny.clip()).save(path)
    for other in (tiny.build(seed=1), tiny.build(temporal_grid=1), tiny.build(text={"rms_norm_eps": 0.1})):
        with pytest.raises(ValueError, match=r"video\.divid: another model"):
            VideoModel(*other).reopen(path)
    sound = path.read_bytes()
    for content in (sound[:-9], sound[:-1] + bytes([sound[-1] ^ 1]), b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"video\.divid: .*damaged"):
            owner.reopen(path)


def test_the_cache_skips_the_tower_and_is_never_stale(tmp_path):
    owner, path = VideoModel(*tiny.build()), tmp_path / "a.mp4"
    runs = count_tower_runs(owner)
    write_video(path, tiny.clip(0, 12).frames, 2)
    assert ask(owner.open(path, cache=True)) == ask(owner.open(path, cache=True))
    assert len(runs) == 1
    owner.open(path, cache=True, frames=3)
    owner.open(path, cache=True, end=4)
    write_video(path, tiny.clip(1, 12).frames, 2)
    owner.open(path, cache=True)
    owner.model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    owner.open(path, cache=True)
    assert len(runs) == 5


def test_a_damaged_cache_entry_is_computed_again():
    owner = VideoModel(*tiny.build())
    answer = ask(owner.open(tiny.clip(), cache=True))
    (entry,) = cache_home().rglob("*.entry")
    entry.write_bytes(entry.read_bytes()[:100])
    with pytest.warns(UserWarning, match="damaged"):
        assert ask(owner.open(tiny.clip(), cache=True)) == answer
    runs = count_tower_runs(owner)
    assert ask(owner.open(tiny.clip(), cache=True)) == answer
    assert not runs


def test_the_cache_keeps_to_its_limit(monkeypatch):
    monkeypatch.setenv("DIVID_CACHE_GB", "0.0015")
    owner = VideoModel(*tiny.build())
    for seed in range(4):
        owner.open(tiny.clip(seed), cache=True)
    assert 750_000 < sum(entry.stat().st_size for entry in cache_home().rglob("*.entry")) <= 1_500_000


def test_switching_an_adapter_off_counts_as_another_model(tmp_path):
    peft = pytest.importorskip("peft")
    model, processor = tiny.build()
    owner = VideoModel(peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"])), processor)
    video, digest = owner.open(tiny.clip()), model_digest(owner.model, owner.processor)
    with owner.model.disable_adapter():
        assert model_digest(owner.model, owner.processor) != digest
        with pytest.raises(ValueError, match="the model has changed"):
            video.save(tmp_path / "video.divid")


def test_the_weights_hash_sees_swaps_and_paired_sign_flips():
    weight = torch.randn(200_001)
    swapped, flipped = weight.clone(), weight.clone()
    swapped[[0, 131_072]] = weight[[131_072, 0]]
    flipped[[1, 3]] *= -1
    assert len({hash_of(x) for x in (weight, swapped, flipped, -weight)}) == 4
    assert hash_of(weight[1:]) == hash_of(weight[1:].clone())
