"""Frames in full on demand, unchanged frames, and int8."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from divid.model import Evidence
from divid.model.batch import Sequence
from divid.model.keyframes import _timestamps
from divid.model.tower import same_as
from divid.video import Clip
from tests import tiny
from tests.model import promises


def frames_seen(model):
    """A list that receives the size of each frame that the vision encoder gets."""
    sizes = []
    model.tower.vision.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.extend([kwargs["pixel_values"].shape[-1]] * len(kwargs["pixel_values"])),
        with_kwargs=True,
    )
    return sizes


@torch.no_grad()
def test_only_the_shortlist_is_seen_in_full_and_every_layer_chooses_from_it():
    model, processor = tiny.build(**tiny.LAZY, text={"num_hidden_layers": 6})
    sizes = frames_seen(model)
    model(**processor("Who?", tiny.clip(frames=6)), evidence=(evidence := Evidence()))
    assert sizes == [8] * 6 + [16] * 3
    choices = {tuple(turns[0].tolist()) for turns in evidence.keyframes.values()}
    assert len(choices) > 1
    assert len(set().union(*choices)) == 3


@torch.no_grad()
def test_the_towers_features_stand_for_the_pixels():
    model, processor = tiny.build(**tiny.LAZY)
    clip = tiny.clip()
    clip.frames[2:4] = clip.frames[1] ^ 1
    inputs = tiny.training_batch(processor, tiny.chat(clip, "Who?", "A cat.", "When?", "Now."))
    from_pixels = model(**inputs).loss
    inputs["tower_features"] = model.tower(inputs.pop("pixel_values"))
    torch.testing.assert_close(model(**inputs).loss, from_pixels)


@torch.no_grad()
def test_a_sequence_does_not_depend_on_its_batch_even_on_the_same_frames_after_another_lead():
    model, processor = tiny.build(**tiny.LAZY)
    chat = tiny.chat(tiny.clip(), "Who?")
    chats = [
        chat,
        [{"role": "system", "content": "Be brief."}, *chat],
        tiny.chat(None, "Hi."),
        tiny.chat(tiny.clip(1, 2), "Why?"),
    ]

    def logits(chats):
        inputs = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=True)
        return model(**inputs, use_cache=True, logits_to_keep=1).logits

    torch.testing.assert_close(logits(chats), torch.cat([logits([chat]) for chat in chats]), atol=1e-4, rtol=0)


def test_lora_learns_through_the_keyframes_own_pass_also_under_autocast():
    peft = pytest.importorskip("peft")
    model, processor = tiny.build(**tiny.LAZY, int8_tower=True)
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=2, target_modules=r"model\.layers\..*_proj", init_lora_weights=False)
    tuned, batch = peft.get_peft_model(model, config).train(), tiny.training_batch(processor, promises.two_turns())
    weights = [weight for weight in tuned.parameters() if weight.requires_grad]
    with torch.autocast("cpu", torch.bfloat16):
        loss = tuned(**batch).loss
    assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(loss, weights))
    assert tuned.model.training
    with torch.no_grad():
        torch.testing.assert_close(tuned(**batch).loss, tuned.merge_and_unload()(**batch).loss, atol=1e-4, rtol=0)


def test_a_frames_context_is_its_own_timestamp_without_the_end_of_the_frame_before():
    model, processor = tiny.build()
    processor.frame_template = "at {timestamp}<global-img>{frame}<fake_token_around_image>"
    tokens = processor.builder.video([0, 9.5, 10])
    video = Sequence.video_of(tokens.ids, tokens.lead_tokens, 3, tokens.framing)
    timestamps = [processor.tokenizer.decode(ids) for ids in _timestamps(model.config, video)]
    assert timestamps == ["at 0.0s<global-img>", "at 9.5s<global-img>", "at 10.0s<global-img>"]


def still_scene(frames=6):
    noise = np.random.default_rng(0).normal(0, 2, (frames, 16, 16, 3))
    pixels = (tiny.clip(frames=1).frames // 2 + noise).clip(0, 255).astype(np.uint8)
    return Clip(pixels, np.arange(frames, dtype=np.float64), float(frames))


@pytest.mark.parametrize("normalised", [False, True])
@torch.no_grad()
def test_an_unchanged_frame_is_not_encoded_again_but_a_small_new_thing_is(normalised):
    model, processor = tiny.build(change_threshold=12.0)
    clip, sizes = still_scene(), frames_seen(model)
    clip.frames[4:, 7:10, 7:10] = 255  # Three pixels a side, across four blocks.
    pixels = processor("Who?", clip)["pixel_values"]
    mean, std = (torch.tensor(x)[:, None, None] for x in (model.config.image_mean, model.config.image_std))
    features = model.tower((pixels / 255 - mean) / std if normalised else pixels)
    assert len(sizes) == 2
    torch.testing.assert_close(features, model.tower(pixels[[0, 4]])[[0, 0, 0, 0, 1, 1]])


@torch.no_grad()
def test_a_slow_change_adds_up():
    model, processor = tiny.build(change_threshold=12.0)
    clip, sizes = still_scene(), frames_seen(model)
    clip.frames[:] = clip.frames[0] + 5 * np.arange(6, dtype=np.uint8)[:, None, None, None]
    model.tower(processor("Who?", clip)["pixel_values"])
    assert len(sizes) == 2


@pytest.mark.parametrize("kind", ["siglip_vision_model", "clip_vision_model", "blip_2_vision_model", "smolvlm_vision"])
def test_an_int8_tower_is_close_to_float_at_both_sizes_follows_its_weights_and_learns_in_float(kind):
    model, processor = tiny.build(vision=kind, shortlist=2)
    pixels, tower = processor("Who?", tiny.clip())["pixel_values"], model.tower
    for _ in range(2):
        with torch.no_grad():
            tower.vision.encoder.layers[0].mlp.fc2.weight.mul_(-2)
            model.tower.int8 = False
            exact = tower(pixels)
            model.tower.int8 = True
            quick = tower(pixels)
            assert torch.equal(tower(pixels[2:3])[:, :16], quick[2:3, :16])
        assert not torch.equal(quick, exact)
        assert torch.cosine_similarity(quick, exact, dim=-1).min() > 0.995
    torch.testing.assert_close(tower(pixels), exact)


@torch.no_grad()
def test_text_may_follow_its_video_in_a_later_call():
    model, processor = tiny.build(**tiny.LAZY)
    inputs = processor(["Who?", "Why?"], [tiny.clip(), tiny.clip(1)])
    whole, video = model(**inputs).logits[:, -1], int(inputs["video_layout"][0, :2].sum())
    first = {**inputs, "attention_mask": inputs["attention_mask"].clone()}
    first["attention_mask"][0, video:] = 0  # Only the second sequence asks in the first call.
    output = model(**first, use_cache=True)
    torch.testing.assert_close(output.logits[1, -1], whole[1], atol=1e-4, rtol=0)
    text = {name: inputs[name][:, video:] for name in ("input_ids", "voter_mask")}
    later = model(**{name: x[:1] for name, x in text.items()}, cache=output.past_key_values.fork([0]))
    torch.testing.assert_close(later.logits[0, -1], whole[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, tiny.LAZY, tiny.JOINT], ids=str)
def test_what_is_kept_in_inference_mode_can_be_added_to_outside_it(settings, monkeypatch):
    monkeypatch.setattr("divid.model.shortlist._STANDS_OUT", 0)
    model, processor = tiny.build(**settings)
    cache = model.encode_video(**processor("Who?", tiny.clip()))
    for mode, question in (
        (torch.inference_mode, "Who?"),
        (torch.no_grad, "1234567890"),
        (torch.no_grad, "Why, oh why?"),
    ):
        inputs = processor(question, tiny.clip())
        with mode():
            promises.assert_same_generation(
                promises.generate(model, inputs, 2, cache=cache.fork()), promises.generate(model, inputs, 2)
            )


@pytest.mark.parametrize("offloaded", ["model.layers.1", "tower.vision.encoder"])
@torch.no_grad()
def test_under_a_device_map_int8_runs_or_says_why_not(tmp_path, offloaded):
    model, processor = tiny.build(**tiny.LAZY, int8_tower=True)
    model.save_pretrained(tmp_path / "model")
    parts = [
        name
        for name, _ in model.named_modules()
        if name.rpartition(".")[0] in ("", "model", "model.layers", "tower.vision")
    ]
    places = {
        name: "disk" if name == offloaded else "cpu"
        for name in parts
        if name not in ("", "model", "model.layers", "tower")
    }
    mapped = type(model).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "disk")
    inputs, model.tower.int8 = processor("Who?", tiny.clip()), offloaded.startswith("model")
    with nullcontext() if model.tower.int8 else pytest.warns(UserWarning, match="its weights are offloaded"):
        torch.testing.assert_close(mapped(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("floor", [0, 200], ids=["dark", "foggy"])
def test_another_scene_counts_however_little_contrast_both_have(floor):
    frames = floor + torch.randint(12, (2, 3, 64, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    assert same_as(list(frames[[0, 0, 1]]), torch.tensor(12.0)) == [0, 0, 2]


def test_on_a_screen_the_faintest_change_counts():
    frames = torch.full((3, 3, 64, 64), 255, dtype=torch.uint8)
    frames[2, :, 30:32, 30] -= 20  # A digit of a large screen, at the tower's size.
    assert same_as(list(frames), torch.tensor(12.0)) == [0, 0, 2]


@pytest.mark.parametrize("change", ["fused AdamW", "one row", "one column"])
def test_the_int8_tower_follows_a_change_that_pytorch_does_not_count(change):
    model, processor = tiny.build(int8_tower=True)
    pixels, weight = processor("Who?", tiny.clip())["pixel_values"], model.tower.vision.encoder.layers[0].mlp.fc1.weight
    with torch.no_grad():
        before = model.tower(pixels)
        if change == "fused AdamW":
            weight.grad = torch.randn_like(weight)
            torch.optim.AdamW([weight], 0.1, fused=True).step()
        else:
            weight.data[(5, slice(None)) if change == "one row" else (slice(None), 5)] += 1
        after = model.tower(pixels)
        assert torch.equal(after, copy.deepcopy(model).tower(pixels)) and not torch.equal(after, before)
