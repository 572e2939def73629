"""Table 16's rivals."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import divid
from divid.inference import VideoModel
from divid.model import DividConfig, DividForConditionalGeneration, from_vlm
from divid.model.baselines.aim import page_rank
from divid.model.baselines.aks import choose_frames
from divid.model.counting import count_flops
from divid.model.loading import save_pretrained
from divid.training.features import _hash
from tests import tiny
from tests.model import promises, qwen
from tests.model.baselines import papers

AIM = {"framework": "aim", "budget": 0.4, "prune_layers": [2, 5], "text": {"num_hidden_layers": 5}}
TOME = {"framework": "tome", "budget": 0.5, "keyframe_grid": 3, "tower": {"num_hidden_layers": 2}}
both = pytest.mark.parametrize("settings", [TOME, AIM], ids=["tome", "aim"])


@pytest.mark.parametrize(("frames", "count", "deepest"), [(200, 64, 5), (77, 32, 5), (50, 8, 3), (9, 2, 1)])
def test_aks_chooses_as_its_paper_does(frames, count, deepest):
    rng = np.random.default_rng(0)
    for peak in (0, 1, 30):  # With a high peak the best frames stand out, and a stretch is not split.
        scores = rng.random(frames)
        scores[frames // 10 : frames // 10 + count] += peak
        assert choose_frames(scores, count) == papers.aks(scores.tolist(), count, deepest)


def test_aks_takes_a_peak_whole_and_loses_no_place():
    assert choose_frames(np.arange(100) // 4 == 7, 4) == [28, 29, 30, 31]
    assert choose_frames(np.zeros(16), 4) == [0, 4, 8, 12]
    scores = np.random.default_rng(0).random(23)
    assert [len(set(choose_frames(scores, count))) for count in range(1, 26)] == [*range(1, 24), 23, 23]


@pytest.mark.parametrize("vision", ["siglip_vision_model", "clip_vision_model", "blip_2_vision_model"])
def test_tome_equals_its_paper_in_logits_and_gradients(vision):
    model, processor = tiny.build(vision=vision, tower_final_norm=vision != "clip_vision_model", **TOME)
    inputs, exact = tiny.training_batch(processor, promises.two_turns(frames=3)), copy.deepcopy(model).double()
    true = papers.logits(exact, inputs)
    torch.testing.assert_close(model(**inputs, logits_to_keep=len(true)).logits[0].double(), true, atol=2e-4, rtol=0)
    model.train().gradient_checkpointing_enable()
    ours = promises.gradients(model, model(**inputs).loss)
    true_loss = F.cross_entropy(true[:-1], inputs["labels"][0, 1 - len(true) :])
    for name, gradient in promises.gradients(exact, true_loss).items():
        assert (ours[name] - gradient).abs().max() <= 2e-4 * gradient.abs().max() + 1e-6, name
    promises.gradients(model, model(**tiny.training_batch(processor, tiny.chat(None, "Hello?", "Hi."))).loss)


@pytest.mark.parametrize("layers", [[2, 5], [1, 3], [3, 6]], ids=str)
@torch.no_grad()
def test_aim_equals_its_paper_in_each_turn(layers):
    model, processor = tiny.build(llm="qwen3", **AIM | {"prune_layers": layers})
    inputs = tiny.training_batch(processor, promises.two_turns(frames=4))
    true = papers.logits(copy.deepcopy(model).double(), inputs)
    torch.testing.assert_close(model(**inputs, logits_to_keep=len(true)).logits[0].double(), true, atol=2e-4, rtol=0)


def test_page_rank_over_several_blocks_equals_the_whole_map():
    q, k = torch.randn(2, 300, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    logits = torch.einsum("qhd,kd->hqk", q, k[:, 0]) / 2 + torch.full((300, 300), -torch.inf).triu(1)
    torch.testing.assert_close(page_rank(q, k[:, :1]), papers.page_rank(logits.softmax(2)), atol=0, rtol=1e-9)


@pytest.mark.parametrize(("depth", "seen"), [(28, [8] * 14 + [7, 6, 5, 4, 3, 2, 1] + [0] * 7), (2, [8, 0])])
@torch.no_grad()
def test_by_default_aim_keeps_a_quarter_and_prunes_at_its_papers_depths(depth, seen):
    model, processor = tiny.build(framework="aim", text={"num_hidden_layers": depth})
    inputs = processor("Who?", tiny.clip(frames=2))
    notes = model(**inputs, use_cache=True).past_key_values.sequences[0].notes
    words = int(inputs["video_layout"][0, :2].sum()) - 8
    assert [len(notes[layer][0]) - words if layer in notes else 8 for layer in range(depth)] == seen


@both
def test_it_generates_with_a_cache_as_without_also_in_beams(settings):
    model, processor = tiny.build(**settings)
    inputs = processor(["What happens?", "When?", "Hi."], [tiny.clip(), tiny.clip(1, 3), None])
    for beams in (1, 2):
        cached, afresh = (promises.generate(model, inputs, 3, num_beams=beams, use_cache=use) for use in (True, False))
        promises.assert_same_generation(cached, afresh)
    promises.assert_answers_do_not_vote(model, processor)


@both
def test_a_saved_model_and_its_saved_video_chat_as_a_fresh_run_does(settings, tmp_path):
    model, processor = tiny.build(**settings)
    save_pretrained(model, processor, tmp_path / "model")
    loaded = divid.load(tmp_path / "model", device="cpu", dtype="float32")
    loaded.open(tiny.clip()).save(tmp_path / "clip.divid")
    video, logits = loaded.reopen(tmp_path / "clip.divid"), []
    video.ask("Another question first?", max_new_tokens=1)
    with loaded.model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[-1])):
        video.chat([("What is it?", "A cat.")]).ask("And then?", max_new_tokens=1)
    chat = tiny.chat(tiny.clip(), "What is it?", "A cat.", "And then?")
    fresh = model(**processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)).logits[0, -1]
    torch.testing.assert_close(logits[0], fresh.detach(), atol=2e-4, rtol=0)
    assert len(video.ground("a cat").scores) == 6
    assert divid.load(tmp_path / "model", device="cpu", framework="full").model.config.budget is None


def test_with_its_whole_budget_aim_grounds_as_full_does():
    whole, full = tiny.build(**AIM | {"budget": 1}), tiny.build(framework="full", text=AIM["text"])
    ours, true = (VideoModel(*pair).open(tiny.clip()).ground("a cat").scores for pair in (whole, full))
    assert ours == pytest.approx(true, abs=1e-4)


@pytest.mark.filterwarnings("error:the tower runs in float")
@torch.no_grad()
def test_tomes_int8_tower_is_near_its_float_one_and_has_features_of_its_own():
    model, processor = tiny.build(**TOME)
    pixels = processor("Who?", tiny.clip(frames=9))["pixel_values"]
    others = [tiny.build(**TOME | change)[0] for change in ({"budget": 0.25}, {"framework": "aim"})]
    assert len({_hash(one.tower, on_cpu=True) for one in (model, *others)}) == 3
    exact, model.tower.int8 = model.tower(pixels), True
    errors = (copy.deepcopy(model).tower(pixels) - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))
    assert 1e-4 < errors.median() < 0.05  # In some frames rounding tips a near tie, and other tokens merge.


@torch.no_grad()
def test_slow_fasts_lazy_tower_sees_only_its_slow_frames_in_full():
    model, processor = tiny.build(framework="slow_fast", shortlist=2)
    sizes = []
    model.tower.vision.embeddings.register_forward_hook(lambda _, x, __: sizes.extend([x[0].shape[-1]] * len(x[0])))
    VideoModel(model, processor).open(tiny.clip()).ask_many(["Who?", "Why?"], max_new_tokens=1)
    assert sizes == [8] * 6 + [16] * 2


def test_aims_flops_equal_a_count_by_hand():
    model, processor = tiny.build(framework="aim", prune_layers=[1, 3], text={"num_hidden_layers": 3})
    inputs = processor("Who?", tiny.clip())
    video, text = int(inputs["video_layout"][0, :2].sum()), int(inputs["voter_mask"].sum())
    rows, kv, q, o_ffn = [video, video - 12, video - 24], 2 * 32 * 32, 32 * 64, 32 * 64 + 3 * 32 * 48
    flops = count_flops(model, **inputs, logits_to_keep=1)
    own = sum(rows) * kv + sum(rows[:2]) * q + sum(rows[1:]) * o_ffn
    assert flops.linear == 2 * (own + 3 * text * (kv + q + o_ffn) + 32 * tiny.VOCABULARY)
    pairs = sum(n * (n + 1) // 2 for n in (*rows[:2], text, text, text)) + text * sum(rows)
    assert flops.attention == 4 * 64 * pairs


@pytest.mark.parametrize("framework", ["aks", "aim"])
def test_a_method_for_inference_refuses_to_train(framework):
    model, processor = tiny.build(framework=framework)
    with pytest.raises(ValueError, match="train with framework 'full'"):
        model.train()(**tiny.training_batch(processor, promises.two_turns(frames=1)))


def test_aks_refuses_frames_that_it_has_not_chosen():
    model, processor = tiny.build(framework="aks", budget=0.5)
    with pytest.raises(ValueError, match="the 3 frames that it chooses for a question, and was given 6"):
        model(**processor("Who?", tiny.clip()))


def test_a_converted_vlm_gives_a_rival_its_savings_and_qwen_vl_cannot_merge(tmp_path):
    qwen.save("qwen2_vl", tmp_path)
    config = from_vlm(tmp_path, framework="aks", **qwen.SMALL)[0].config
    assert (config.int8_tower, config.change_threshold, config.shortlist) == (True, 12, 0)
    for framework in ("tome", "aim"):
        with pytest.raises(ValueError, match="use 'aks', or a backbone with square frames"):
            DividForConditionalGeneration(DividConfig(**config.to_dict() | {"framework": framework}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0.5}, "budget is not a setting of"),
        ({"framework": "tome", "budget": 0}, "over 0 and at most 1"),
        ({"framework": "aks", "budget": "half"}, "over 0 and at most 1"),
        ({"framework": "aks", "shortlist": 2}, "shortlist is not a setting of"),
        ({"framework": "tome", "prune_layers": [1, 2]}, "prune_layers is not a setting of"),
        ({"framework": "aim", "prune_layers": [2, 2]}, "two rising numbers from 1 to 3"),
    ],
)
def test_a_senseless_budget_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(**settings)
