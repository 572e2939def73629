"""What `divid.load` takes from a source, and the ways of fitting a model on a card."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, TorchAoConfig

import divid
from divid.inference import VideoModel
from tests import tiny
from tests.model import qwen

KEPT = "embed_tokens", "norm", "rotary_emb", "layers.0", "layers.2"
WEIGHT = "layers.0.mlp.up_proj.weight"


@pytest.fixture
def vlm(tmp_path):
    qwen.save("qwen3_vl", tmp_path / "vlm")
    return tmp_path / "vlm"


@pytest.fixture(params=["saved", "converted"])
def folder(request, vlm, tmp_path):
    return vlm if request.param == "converted" else tiny.save(tmp_path / "model", **tiny.JOINT)


def answer(loaded):
    return loaded.open(tiny.clip()).ask("Who?", max_new_tokens=3)


def quantised_as(folder, **scheme):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def test_a_conversion_keeps_its_sources_stop_tokens_and_generation_settings(vlm):
    GenerationConfig(eos_token_id=[9, 11], repetition_penalty=1.05, do_sample=True, top_k=7).save_pretrained(vlm)
    loaded = divid.load(vlm, **qwen.SMALL)
    config = loaded.model.generation_config
    assert set(config.eos_token_id) == {9, 11, loaded.processor.builder.stop_id}
    assert (config.repetition_penalty, config.do_sample, config.top_k) == (1.05, True, 7)
    assert answer(loaded) == answer(loaded)  # Asking stays greedy.


def test_an_fp8_checkpoint_gets_its_scales_beside_a_card_that_could_run_fp8(vlm, monkeypatch):
    weights = load_file(vlm / "model.safetensors")
    true = weights[f"model.language_model.{WEIGHT}"]
    for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights |= {name: (weights[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale.view(1, 1)}
    save_file(weights, vlm / "model.safetensors", {"format": "pt"})
    quantised_as(vlm, quant_method="fp8", weight_block_size=[128, 128], ignored_layers=["lm_head", "model.visual"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    ours = divid.load(vlm, device="cpu", **qwen.SMALL).model.state_dict()[f"model.{WEIGHT}"]
    torch.testing.assert_close(ours, true, rtol=0.07, atol=1e-3)


def test_a_source_whose_codes_cannot_be_undone_is_refused(vlm):
    quantised_as(vlm, quant_method="awq", bits=4)
    with pytest.raises(ValueError, match="quantised with awq"):
        divid.load(vlm)


def test_no_kernel_comes_from_the_hub_unless_it_is_asked_for(folder):
    model = divid.load(folder).model
    assert not any(getattr(module, "use_kernels", False) for module in model.train().modules())


def test_a_device_map_and_an_attention_implementation_change_no_answer(folder, tmp_path):
    plain = answer(divid.load(folder, dtype="float32", int8_tower=False))
    places = dict.fromkeys(["tower", "connector", "lm_head", *(f"model.{name}" for name in KEPT)], "cpu") | {
        "model.layers.1": "disk"
    }
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded", "attn_implementation": "eager"}
    loaded = divid.load(folder, int8_tower=False, **options)
    assert loaded.model.model.layers[1].mlp.up_proj.weight.is_meta
    assert loaded.model.tower.vision.config._attn_implementation == "eager"
    assert (spread := answer(loaded)).text == plain.text
    assert spread.scores == pytest.approx(plain.scores, abs=1e-5)
    with pytest.raises(ValueError, match="device or device_map"):
        divid.load(folder, device="cpu", device_map="auto")


@pytest.mark.filterwarnings("ignore:the tower runs in float")
@pytest.mark.parametrize("when", ["loading", "afterwards"])
def test_a_model_that_torchao_quantised_answers_nearly_as_before(folder, when):
    quantization = pytest.importorskip("torchao.quantization", reason="needs torchao: run make test-torchao")
    scheme, plain = quantization.Int8WeightOnlyConfig(), divid.load(folder, int8_tower=False)
    loaded = divid.load(folder, **({"quantization_config": TorchAoConfig(scheme)} if when == "loading" else {}))
    if when == "afterwards":
        quantization.quantize_(loaded.model, scheme)
    assert type(loaded.model.model.layers[0].mlp.up_proj.weight) is not torch.nn.Parameter
    scores = loaded.open(tiny.clip(), cache=True).ask("Who?", max_new_tokens=3).scores
    assert scores == pytest.approx(answer(plain).scores, abs=0.02)


def test_models_of_two_dtypes_load_and_answer_on_threads(tmp_path):
    folder = tiny.save(tmp_path / "model", **tiny.JOINT)

    def scores(dtype):
        return answer(divid.load(folder, dtype=dtype)).scores

    wanted = [scores("float32"), scores("bfloat16")] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scores, ["float32", "bfloat16"] * 4)) == wanted


def test_an_answer_does_not_depend_on_the_default_dtype_which_another_threads_loading_changes():
    loaded = VideoModel(*tiny.build(**tiny.JOINT, int8_tower=True))
    wanted = answer(loaded)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert answer(loaded) == wanted
    finally:
        torch.set_default_dtype(torch.float32)
