"""What users of transformers expect of any model."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from divid import DividConfig, DividForConditionalGeneration, DividProcessor
from divid.model.block import with_flash_attn, with_sdpa
from divid.model.loading import load_pretrained
from tests import tiny
from tests.model.promises import assert_same_generation, generate, two_turns


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_saving_and_loading_through_the_auto_classes_changes_nothing(tmp_path, tied):
    model, processor = tiny.build(text={"tie_word_embeddings": tied}, spatial_gate=0.2)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded, reloaded = AutoModelForImageTextToText.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    assert isinstance(AutoConfig.from_pretrained(tmp_path), DividConfig)
    assert isinstance(reloaded, DividProcessor)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    before, after = (dict(tiny.training_batch(p, two_turns())) for p in (processor, reloaded))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert torch.equal(loaded(**after).loss, model(**before).loss)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_device_map_with_an_offloaded_layer_generates_the_same(tmp_path):
    pytest.importorskip("accelerate")
    model, processor = tiny.build()
    model.save_pretrained(tmp_path)
    resident = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(resident, "cpu") | dict.fromkeys(("tower", "connector", "model.layers.1"), "disk")
    spread = DividForConditionalGeneration.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    assert spread.model.layers[1].router.weight.is_meta
    inputs = processor("Who?", tiny.clip())
    assert_same_generation(generate(spread, inputs), generate(model, inputs))


def test_lora_reaches_every_use_of_a_projection_and_merges():
    peft = pytest.importorskip("peft")
    model, processor = tiny.build()
    inputs = processor("Who?", tiny.clip())
    plain = generate(model, inputs)
    targets = r"model\.layers\..*\.([qkvo]_proj|keyframe_projector|router)"
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    )
    adapted(**tiny.training_batch(processor, two_turns())).loss.backward()
    assert all(weight.grad.any() for weight in adapted.parameters() if weight.requires_grad)
    with_lora = generate(adapted, inputs)
    assert not torch.allclose(with_lora.logits[0], plain.logits[0], atol=1e-2)
    assert_same_generation(generate(adapted.merge_and_unload(), inputs), with_lora)


@pytest.mark.gpu
def test_flash_attn_agrees_with_sdpa():
    pytest.importorskip("flash_attn")
    lengths, bounds = (70, 1, 300), torch.tensor([0, 70, 71, 371], dtype=torch.int32, device="cuda")
    q, k, v = (
        torch.randn(371, heads, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for heads in (6, 2, 2)
    )
    upstream = torch.randn_like(q)
    outputs = with_flash_attn(q, k, v, lengths, bounds), with_sdpa(q, k, v, lengths)
    torch.testing.assert_close(
        *((o, *torch.autograd.grad(o, (q, k, v), upstream)) for o in outputs), atol=6e-2, rtol=3e-2
    )


def without(name):
    return lambda inputs: inputs.pop(name)


def change(name, function):
    return lambda inputs: inputs.update({name: function(inputs.get(name), inputs)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without("voter_mask"), "does not start with a voter"),
        (without("pixel_values"), "needs frames 0 to 5, but pixel_values or tower_features holds 0"),
        (without("video_layout"), "frames were given without video_layout"),
        (change("labels", lambda _, inputs: inputs["input_ids"]), r"labels\[0, 0\] is on a voter or on the video"),
        (change("labels", lambda x, inputs: x.where(inputs["voter_mask"] == 0, 7)), "is on a voter"),
        (change("voter_mask", lambda x, _: x[:, 1:]), "voter_mask has shape"),
        (change("voter_mask", lambda x, _: x * 0 + 1), "marks a lead or video token"),
        (change("input_ids", lambda x, _: x + 1000), "tokens run from 0 to 261"),
        (change("input_ids", lambda x, _: x[0]), r"it must be \[batch, length\]"),
        (change("input_ids", lambda x, _: x.float()), "must be a tensor of integers"),
        (change("input_ids", lambda x, _: x.where(x != 3, 9)), "has 0 frame tokens where this model needs 24"),
        (change("pixel_values", lambda x, _: x[:, :, :8]), r"it must be \[frames, 3, 16, 16\]"),
        (change("tower_features", lambda *_: torch.zeros(6, 16, 16)), "not both"),
        (change("output_attentions", lambda *_: True), "does not take output_attentions"),
        (change("pixel_values", lambda x, _: torch.cat([x, x])), "uses 6 of the 12 frames given"),
        (change("cache", lambda *_: ()), "cache must be one that Divid returned"),
    ],
)
def test_a_wrong_input_gets_one_clear_error(spoil, message):
    model, processor = tiny.build()
    inputs = dict(tiny.training_batch(processor, two_turns()))
    spoil(inputs)
    with pytest.raises((ValueError, TypeError), match=message):
        model(**inputs)


def test_a_sequence_longer_than_the_sliding_window_is_refused_even_while_decoding():
    model, processor = tiny.build(text={"use_sliding_window": True, "sliding_window": 80, "max_window_layers": 1})
    inputs = processor("Who?", tiny.clip())
    room = 80 - inputs["input_ids"].shape[1]
    assert generate(model, inputs, room + 1).sequences.shape[1] == 81
    with pytest.raises(ValueError, match="81 tokens is over the model's sliding window of 80"):
        generate(model, inputs, room + 2)


def test_a_setting_changed_after_construction_is_refused():
    model, processor = tiny.build()
    model.config.selection = "uniform"
    with pytest.raises(ValueError, match=r"config\.selection has changed"):
        model(**processor("Who?", tiny.clip()))


def test_from_pretrained_refuses_another_kind_of_model(tmp_path):
    edit_config(folder := tiny.save(tmp_path / "model"), model_type="smolvlm")
    with pytest.raises(ValueError, match="a 'smolvlm' model; convert it"):
        DividForConditionalGeneration.from_pretrained(folder)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json: not valid JSON"),
        (lambda folder: (folder / "processor_config.json").unlink(), "it has no processor"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 99), "weights are damaged"),
        (lambda folder: edit_config(folder, model_type="bert"), "a 'bert' model is neither Divid nor"),
        (lambda folder: edit_config(folder, format_version=99), "a model of version 99 needs a newer Divid"),
        (lambda folder: edit_config(folder, branch_lora=2), r"lacks these weights.*model\.layers\.\*\.spatial"),
    ],
)
def test_a_bad_model_folder_is_named_with_the_cause(tmp_path, spoil, message):
    spoil(folder := tiny.save(tmp_path / "broken"))
    with pytest.raises(ValueError, match=f"broken.*{message}"):
        load_pretrained(folder)


def test_a_setting_that_adds_weights_to_a_saved_model_says_so(tmp_path):
    with pytest.warns(UserWarning, match="start afresh: model.layers.*router"):
        model, _ = load_pretrained(tiny.save(tmp_path / "model"), fusion="head", spatial_gate=0.25)
    gates = model.model.layers[0].router(torch.randn(32)).view(4, 2).softmax(-1)
    assert gates[:, 1].tolist() == pytest.approx([0.25] * 4)
