"""The LLM in int8, and the prepared model that a CPU loads by default."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import divid
from divid.hub.mapped import untouched_hashes
from divid.inference import VideoModel
from divid.model import loading
from divid.model.fused_modules import INT8_WEIGHTS
from divid.model.generation.decode import decode
from divid.video.write import write_video
from tests import tiny
from tests.model.test_shared_steps import STEPS, prefilled

METHODS = [{}, tiny.DISTILLED, {"llm": "qwen3"}, {"llm": "llama", "framework": "full"}, {"router": "scalar"}]
WIDE = {"text": {"hidden_size": 128, "intermediate_size": 640}}  # so that its matrices are worth mapping


def logits_of(model, processor, mode=torch.inference_mode):
    with mode():
        return model(**processor("Who is it?", tiny.clip()), logits_to_keep=1).logits


def answer_of(loaded):
    return loaded.open(tiny.clip()).ask("Who?", max_new_tokens=6)


@pytest.mark.parametrize("settings", [{"num_keyframes": 6}, {"framework": "full"}], ids=str)
def test_int8_is_close_to_float_and_leaves_other_modes_as_they_were(settings):
    model, processor = tiny.build(**settings)
    true = logits_of(model, processor)
    assert 0 < (logits_of(model.use_int8(), processor) - true).norm() < 0.1 * true.norm()
    assert torch.equal(logits_of(model, processor, torch.no_grad), true)


@pytest.mark.parametrize("settings", METHODS, ids=str)
@torch.inference_mode()
def test_a_shared_native_step_has_the_bits_of_each_sequence_alone_through_the_layers(settings):
    (native, processor), (hooked, _) = tiny.build(**settings), tiny.build(**settings)
    hooked.model.register_forward_hook(lambda *_: None)  # A hook rules out the native step.
    together, alone = prefilled(native.use_int8(), processor), prefilled(hooked.use_int8(), processor)
    for members in STEPS:
        tokens = [torch.randint(6, tiny.VOCABULARY, (len(alone[member].sequences),)) for member in members]
        each = [decode(hooked, [alone[member]], own) for member, own in zip(members, tokens, strict=True)]
        assert torch.equal(decode(native, [together[member] for member in members], torch.cat(tokens)), torch.cat(each))
    assert (together[0].decode_plan.native_keys is None) == ("router" in settings)


def test_an_answer_and_its_evidence_do_not_depend_on_the_batch():
    model, processor = tiny.build(**tiny.DISTILLED)
    video, questions = VideoModel(model.use_int8(), processor).open(tiny.clip()), ["Who?", "What is that there?", "Why"]
    assert video.ask_many(questions, max_new_tokens=8) == [video.ask(text, max_new_tokens=8) for text in questions]


def test_the_copies_follow_an_optimizer_an_adapter_and_its_merge(tmp_path):
    loaded = divid.load(tiny.save(tmp_path / "model", framework="full", **WIDE))
    model, processor = loaded.model, loaded.processor

    def assert_follows(model):
        true = logits_of(model, processor, torch.no_grad)
        assert (logits_of(model, processor) - true).norm() < 0.1 * true.norm() < (seen[-1] - true).norm()
        seen.append(true)

    seen, optimizer = [logits_of(model, processor)], torch.optim.AdamW(model.model.parameters(), 0.05, fused=True)
    model(**tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "A man."))).loss.backward()
    optimizer.step()
    assert_follows(model)
    tuned = get_peft_model(model, LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=64))
    assert_follows(tuned)
    seen.pop()
    assert_follows(tuned.merge_and_unload())
    assert torch.equal(logits_of(divid.load(tmp_path / "model").model, processor), seen[0])


def test_a_model_is_converted_once_and_again_when_its_source_changes(tmp_path, monkeypatch):
    calls, load = [], loading.load_pretrained
    monkeypatch.setattr(loading, "load_pretrained", lambda *a, **k: calls.append(1) or load(*a, **k))
    first = answer_of(divid.load(folder := tiny.save(tmp_path / "model", **WIDE)))
    again = divid.load(folder)
    assert answer_of(again) == first and len(calls) == 1 and again.model.in_int8
    assert None not in untouched_hashes([linear.weight for linear in again.model.model.layers[0].linears()])
    shutil.copy(tiny.save(tmp_path / "other", 1, **WIDE) / "model.safetensors", folder)
    assert answer_of(divid.load(folder)) == answer_of(divid.load(tmp_path / "other")) != first
    assert not divid.load(folder, dtype="float32").model.in_int8


@pytest.mark.parametrize("kind", ["int8", "models"])
def test_a_damaged_cache_file_is_noticed_and_made_again(tmp_path, kind):
    first = answer_of(divid.load(folder := tiny.save(tmp_path / "model", **WIDE)))
    (entry,) = Path(os.environ["DIVID_CACHE"], kind).glob("*/*.entry")
    status, data = entry.stat(), bytearray(entry.read_bytes())
    data[-100] ^= 0x40
    entry.write_bytes(data)
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))  # as by a failing disk
    with pytest.warns(UserWarning, match="damaged"):
        assert answer_of(divid.load(folder)) == first


def test_the_answer_comes_before_the_cache_is_written(tmp_path):
    loaded, videos = divid.load(tiny.save(tmp_path / "model", **tiny.JOINT)), Path(os.environ["DIVID_CACHE"], "videos")
    write_video(tmp_path / "clip.mp4", tiny.clip().frames, 1)
    with loaded.caching_last():
        first = loaded.open(tmp_path / "clip.mp4", cache=True).ask("Who?", max_new_tokens=4)
        assert not videos.exists()
    loaded.model.tower.register_forward_hook(lambda *_: pytest.fail("the tower ran again"))
    assert loaded.open(tmp_path / "clip.mp4", cache=True).ask("Who?", max_new_tokens=4) == first


def test_the_copies_are_made_once_for_as_long_as_the_weights_stay(tmp_path):
    owner = divid.load(tiny.save(tmp_path / "model", **tiny.JOINT), device="cpu")
    video = owner.open(tiny.clip())
    made = INT8_WEIGHTS[owner.model.lm_head]
    video.ask("Who?", max_new_tokens=2)
    assert INT8_WEIGHTS[owner.model.lm_head] is made
