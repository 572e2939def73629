import pytest
import torch

from divid import DividForConditionalGeneration
from tests import tiny
from tests.model import promises

VARIANTS = [
    *({"framework": name} for name in ("full", "slow_fast", "literal")),
    *({"selection": name} for name in ("uniform", "weighted", "segment", "importance", "debiased")),
    *({"router": name} for name in ("add", "scalar")),
    {"branch_lora": 2},
    {"num_frames": 3, "num_keyframes": 4},
    {"temporal_grid": 3, "num_keyframes": 4},
    {"temporal_grid": 1, "keyframe_grid": 3},
    *({"fusion": name} for name in ("output", "head", "ffn")),
    *({"fusion_every": every} for every in (2, 4)),
    {"branch_lora": 2, "router": "add", "selection": "segment"},
    {"fusion": "ffn", "router": "scalar", "selection": "debiased"},
    {"contextual_keyframes": True},
    {"contextual_keyframes": True, "selection": "segment"},
    {"shortlist": 3},
    {"shortlist": 2, "framework": "slow_fast"},
    {"shortlist": 3, "contextual_keyframes": True, "selection": "debiased"},
    {"shortlist": 2, "coarse_size": 12, "fusion": "head"},
]


@pytest.fixture(params=VARIANTS, ids=lambda settings: ",".join(f"{key}={value}" for key, value in settings.items()))
def variant(request):
    layers = 5 if "fusion_every" in request.param else 2
    return tiny.build(llm="qwen3", text={"num_hidden_layers": layers}, **request.param)


def test_logits_and_gradients_equal_the_literal_reference(variant):
    promises.assert_equals_the_paper(*variant, promises.two_turns(frames=5))


def test_cached_generation_equals_recomputation(variant):
    promises.assert_cache_changes_nothing(*variant, seed=3)


def test_no_answer_token_affects_the_selection(variant):
    promises.assert_answers_do_not_vote(*variant)


def test_every_weight_has_a_gradient_even_with_no_video(variant):
    model, processor = variant
    model.train()
    for conversation in (promises.two_turns(), tiny.chat(None, "Hello?", "Hi.")):
        gradients = promises.gradients(model, model(**tiny.training_batch(processor, conversation)).loss)
        assert all(gradient.isfinite().all() for gradient in gradients.values())


@torch.no_grad()
def test_saving_and_loading_changes_nothing(variant, tmp_path):
    model, processor = variant
    model.save_pretrained(tmp_path)
    inputs = processor("What?", tiny.clip())
    assert torch.equal(DividForConditionalGeneration.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"framework": "full", "selection": "uniform"}, "selection is not a setting of"),
        ({"framework": "slow_fast", "fusion": "ffn"}, "fusion is not a setting of"),
        ({"fusion": "output", "fusion_every": 2}, "fusion_every needs fusion 'attention'"),
        ({"fusion_every": 3}, "over the 2 layers"),
        ({"fusion": "head", "router": "scalar"}, "soft gate a head"),
        ({"fusion": "ffn", "router": "add"}, "double the residual"),
        ({"temporal_grid": 5}, "at most keyframe_grid"),
        ({"keyframe_grid": 12}, r"at most the tower's grid \(4\)"),
        ({"selection": "topk"}, "choose from top_k"),
        ({"shortlist": 2, "selection": "weighted"}, "selection 'weighted' needs every frame"),
        ({"shortlist": 2, "branch_lora": 2}, "branch_lora 2 needs every frame"),
        ({"shortlist": 2, "coarse_size": 10}, "4 pixels times a number"),
        ({"framework": "literal", "contextual_keyframes": True}, "contextual_keyframes is not a setting of"),
        ({"num_keyframes": 0}, "at least 1"),
    ],
)
def test_a_senseless_combination_is_refused_when_the_config_is_built(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(**settings)
