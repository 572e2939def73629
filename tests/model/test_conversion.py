"""Each source is a tiny checkpoint, saved by its own class, whose own output is the truth."""

import json
import warnings

import pytest
import torch
import transformers as hf

from divid.model import from_backbones, from_vlm
from divid.model.loading import load_pretrained, save_pretrained
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:these weights start at random", "ignore:Divid has no use")


def saved(model, folder):
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model.eval()


def make_llm(kind):
    if kind != "qwen2_vl":
        return hf.AutoModelForCausalLM.from_config(tiny.text_config(kind, tie_word_embeddings=kind == "qwen3"))
    text = tiny.text_config(num_attention_heads=2, num_key_value_heads=1).to_dict()
    del text["model_type"], text["head_dim"]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32}
    return hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=text, vision_config=vision))


def make_tower(kind):
    """The checkpoint's model, and the tower inside it."""
    if kind.endswith("vision_model"):
        classes = {"siglip": hf.SiglipVisionModel, "clip": hf.CLIPVisionModel, "blip": hf.Blip2VisionModel}
        return (tower := classes[kind.partition("_")[0]](tiny.vision_config(kind))), tower
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tiny.vision_config(f"{kind.replace('-', '_')}_vision_model").to_dict()
    if kind == "blip-2":
        text = {"model_type": "opt", "vocab_size": 9, "ffn_dim": 8, "word_embed_proj_dim": 16, **small}
        whole = hf.Blip2ForConditionalGeneration(
            hf.Blip2Config(vision_config=vision, text_config=text, qformer_config=small)
        )
    else:
        whole = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, vision_config=vision, text_config=small))
    return whole, whole.vision_model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    saved(make_llm("llama"), folder / "llm")
    saved(make_tower("siglip_vision_model")[0], folder / "tower")
    return folder


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "llama", "qwen2_vl"])
@torch.no_grad()
def test_each_language_model_keeps_its_logits(tmp_path, sources, kind):
    source = saved(make_llm(kind), tmp_path / "llm")
    save_pretrained(*from_backbones(tmp_path / "llm", sources / "tower"), tmp_path / "divid")
    model, _ = load_pretrained(tmp_path / "divid")
    tokens = torch.randint(10, tiny.VOCABULARY, (2, 20))
    torch.testing.assert_close(model(tokens).logits, source(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kind", ["siglip", "clip", "blip-2", "siglip_vision_model", "clip_vision_model", "blip_2_vision_model"]
)
def test_each_tower_keeps_its_patches_and_has_no_idle_weight(tmp_path, sources, kind):
    whole, tower = make_tower(kind)
    saved(whole, tmp_path / "tower")
    (tmp_path / "tower" / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.25] * 3, "image_std": [2] * 3})
    )
    save_pretrained(*from_backbones(sources / "llm", tmp_path / "tower"), tmp_path / "divid")
    model, _ = load_pretrained(tmp_path / "divid")
    pixels = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    features = model.tower(pixels)
    torch.testing.assert_close(features, tower((pixels / 255 - 0.25) / 2).last_hidden_state[:, -16:])
    torch.autograd.grad(features.sum(), list(model.tower.parameters()))  # Raises for a weight that is never used.


def test_random_and_unused_weights_are_named(tmp_path, sources):
    saved(make_tower("clip")[0], tmp_path)
    with pytest.warns(UserWarning) as caught:
        from_backbones(sources / "llm", tmp_path)
    random, unused = (str(w.message) for w in caught if "weights" in str(w.message))
    assert random.endswith("connector.linear_1, connector.linear_2")
    assert "text_model" in unused


def make_smolvlm():
    vision = tiny.vision_config("smolvlm_vision").to_dict()
    text = tiny.text_config("llama").to_dict()
    config = hf.SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2, image_token_id=3, pad_token_id=0)
    return hf.SmolVLMForConditionalGeneration(config), lambda pixels: {"pixel_values": pixels[None]}


def make_llava(layer):
    vision = tiny.vision_config(image_size=20, num_hidden_layers=2, vision_use_head=False)
    tokens = {"video_token_index": 3, "image_token_index": 4}
    config = hf.LlavaOnevisionConfig(
        text_config=tiny.text_config(), vision_config=vision, vision_feature_layer=layer, **tokens
    )
    return hf.LlavaOnevisionForConditionalGeneration(config), lambda pixels: {"pixel_values_videos": pixels[None]}


@pytest.mark.parametrize(
    "make", [make_smolvlm, lambda: make_llava(-1), lambda: make_llava(-2)], ids=["smol", "llava", "llava-2"]
)
@torch.no_grad()
def test_a_vlm_converted_at_full_resolution_keeps_its_logits(tmp_path, make):
    source, frames = make()
    saved(source, tmp_path / "vlm")
    save_pretrained(*from_vlm(tmp_path / "vlm", framework="full"), tmp_path / "divid")
    model, processor = load_pretrained(tmp_path / "divid")
    inputs = processor("What is it?", tiny.clip(frames=3))
    theirs = source(input_ids=inputs["input_ids"], **frames(inputs["pixel_values"] / 127.5 - 1))
    torch.testing.assert_close(model(**inputs).logits, theirs.logits, atol=1e-4, rtol=0)


def test_with_projected_keyframes_smolvlm_converts_whole_with_a_low_gate(tmp_path):
    saved(make_smolvlm()[0], tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model, _ = load_pretrained(tmp_path, contextual_keyframes=False)
    layer = model.model.layers[1]
    assert torch.equal(layer.keyframe_projector.weight, torch.eye(32))
    assert layer.router(torch.randn(32)).softmax(0)[1].item() == pytest.approx(0.1)


@pytest.mark.parametrize("make", [make_smolvlm, lambda: make_llava(-1)], ids=["smol", "llava"])
def test_a_converted_vlm_has_every_saving_that_goes_with_the_settings_given(tmp_path, make):
    saved(make()[0], tmp_path / "vlm")
    save_pretrained(*from_vlm(tmp_path / "vlm"), tmp_path / "divid")
    assert json.loads((tmp_path / "divid/config.json").read_text())["format_version"] == 4
    usual = 7 if make is make_smolvlm else 4
    for settings, expected in (
        ({}, (True, usual, usual)),
        ({"num_keyframes": 9}, (True, 9, 9)),
        ({"shortlist": 3}, (True, 3, 3)),
        ({"shortlist": 0}, (True, 0, 8)),
        ({"selection": "weighted"}, (True, 0, 8)),
        ({"selection": "uniform"}, (True, 0, 8)),
        ({"selection": "uniform", "shortlist": 12}, (True, 12, 7 if make is make_smolvlm else 8)),
        ({"fusion": "ffn"}, (True, 0, 8)),
        ({"framework": "slow_fast"}, (False, 0, 8)),
    ):
        saved_k = settings.get("num_keyframes", min(expected[2], usual))
        for folder, k in (("vlm", expected[2]), ("divid", saved_k)):
            model, processor = load_pretrained(tmp_path / folder, **settings)
            assert (model.config.contextual_keyframes, model.config.shortlist) == expected[:2]
            assert model.config.num_keyframes == k
            assert model.tower.int8 == ("framework" not in settings)
        assert model.generate(**processor("Who?", tiny.clip(frames=10)), max_new_tokens=2).shape[0] == 1


def test_an_unsupported_or_incomplete_source_is_refused_by_name(tmp_path, sources):
    hf.GPT2Config().save_pretrained(tmp_path / "other")
    for convert in (
        lambda: from_vlm(tmp_path / "other"),
        lambda: from_backbones(tmp_path / "other", sources / "tower"),
        lambda: from_backbones(sources / "llm", tmp_path / "other"),
    ):
        with pytest.raises(ValueError, match="other: a 'gpt2'"):
            convert()
    saved(hf.AutoModel.from_config(tiny.text_config()), tmp_path / "headless")
    with pytest.raises(ValueError, match=r"headless: the checkpoint lacks .* lm_head"):
        from_backbones(tmp_path / "headless", sources / "tower")
