"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, against transformers' own classes."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from packaging.version import Version
from safetensors.torch import load_file, save_file

import divid
from divid.data import parse_spans
from divid.inference import VideoModel
from divid.model import DividForConditionalGeneration, Evidence, from_vlm
from divid.model.backbones.parts import Parts
from divid.model.loading import load_pretrained, save_pretrained
from divid.model.registry import VLMS
from divid.training import VideoDataset, train
from divid.video.write import write_video
from tests import tiny
from tests.model import launches, promises, qwen
from tests.searching import colours
from tests.training import runs

pytestmark = pytest.mark.filterwarnings("error:.*these weights")

CLOSE = {"atol": 1e-4, "rtol": 0}
EXACT = {"int8_tower": False, **qwen.SMALL}
families = pytest.mark.parametrize("kind", qwen.FAMILIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen")


@pytest.fixture(scope="module")
def sources(folder):
    return {kind: qwen.save(kind, folder / kind) for kind in qwen.FAMILIES}


@pytest.fixture
def convert(folder, sources):
    return lambda kind, **settings: from_vlm(folder / kind, **(EXACT | settings))


def own_logits(source, video, question="What is it?"):
    inputs = qwen.own_inputs(source.config.model_type, video, question)
    if Version(hf.__version__) < Version("5.27") and source.config.model_type != "qwen3_vl":
        inputs["position_ids"] = qwen.own_positions(inputs)
    return inputs["input_ids"], source(**inputs).logits


@families
@torch.no_grad()
def test_at_full_resolution_it_gives_its_sources_logits_on_videos_of_any_shape(sources, convert, tmp_path, kind):
    save_pretrained(*convert(kind, framework="full"), tmp_path / "divid")
    model, processor = load_pretrained(tmp_path / "divid")
    # Longer than wide, at a rate that is no whole number of ticks; upright, with a picture left over; and an image.
    videos = [qwen.clip(0, 12, (3, 5), 0.625), qwen.clip(1, 5, (7, 4)), qwen.clip(2, 1, (5, 6))]
    inputs = processor(["What is it?"] * 3, videos)
    for video, ids, logits in zip(videos, inputs["input_ids"], model(**inputs).logits, strict=True):
        own_ids, own = own_logits(sources[kind], video)
        assert ids[-own_ids.shape[1] :].tolist() == own_ids[0].tolist()
        torch.testing.assert_close(logits[-own_ids.shape[1] :], own[0], **CLOSE)


@families
@torch.no_grad()
def test_a_keyframe_keeps_its_own_rows_and_positions(sources, convert, kind):
    """A lone frame's own pass is the source's, so the spatial branch is the source without the video's last token."""
    model, processor = convert(kind, temporal_grid=6, shortlist=0, spatial_gate=1 - 1e-9)
    video = qwen.clip(pictures=2)
    inputs, own = processor("Why?", video), qwen.own_inputs(kind, video, "Why?")
    lead, rows = inputs["video_layout"][0, :2].tolist()
    seen = torch.ones(2 * own["input_ids"].shape[1:], dtype=torch.bool).tril()
    seen[lead + rows :, lead : lead + rows] = own["mm_token_type_ids"][0, lead : lead + rows] > 0
    positions = sources[kind].model.get_rope_index(**{k: v for k, v in own.items() if "pixel" not in k})[0]
    logits = sources[kind](**own, position_ids=positions, attention_mask=seen[None, None]).logits
    torch.testing.assert_close(model(**inputs).logits, logits, **CLOSE)


@torch.no_grad()
def test_a_keyframe_is_rotated_by_its_own_time_and_ends_before_the_text(convert):
    model, processor = convert("qwen2_5_vl", shortlist=0, num_keyframes=2)
    inputs, evidence = processor(["Who?", "Why?"], [qwen.clip(1, 4), qwen.clip(grid=(3, 11), step_s=0.5)]), Evidence()
    cache = model(**inputs, use_cache=True, evidence=evidence).past_key_values
    chosen, talk, lead = evidence.keyframes[1][1].tolist(), cache.sequences[1], int(inputs["video_layout"][1, 0])
    # The coarse rows are 1 x 5 and end at tick 10. Those in full are 3 x 11, and end there too.
    assert talk.prefix.text_start == lead + 11 + 1
    places = torch.tensor([[2 * frame, y, x] for frame in chosen for y, x in np.ndindex(3, 11)]) + lead
    angles = places[:, [0, 0, 0, 0, 1, 1, 2, 2]] * 50.0 ** -(torch.arange(8) / 8)
    k = cache.kv.frames.contextual.tables[1][[2 + frame for frame in chosen], :33, :16].flatten(0, 1)
    turned = torch.complex(k[:, :8], k[:, 8:]) * torch.polar(torch.ones(()), angles)
    keys = cache.keyframes[1][0][talk.keys.start : talk.keys.stop, 0]
    torch.testing.assert_close(keys, torch.cat([turned.real, turned.imag], 1), **CLOSE)


@families
@torch.no_grad()
def test_the_temporal_branch_is_the_source_on_a_smaller_video(sources, convert, kind):
    model, processor = convert(kind, keyframe_grid=8, spatial_gate=1e-9)
    video = qwen.clip(pictures=4, grid=(4, 16))
    pixels = torch.tensor(video.frames).permute(0, 3, 1, 2).float()
    small = torch.nn.functional.interpolate(pixels, (2 * qwen.ROW, 8 * qwen.ROW), mode="bicubic", antialias=True)
    _, own = own_logits(sources[kind], type(video)(small.permute(0, 2, 3, 1).numpy(), video.times, video.duration))
    torch.testing.assert_close(model(**processor("What is it?", video)).logits, own, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in qwen.FAMILIES),
        ("qwen3_vl", {"contextual_keyframes": False, "shortlist": 0, "num_keyframes": 2}),
        ("qwen3_vl", {"fusion": "ffn", "num_keyframes": 2}),
        ("qwen2_5_vl", {"framework": "slow_fast", "num_keyframes": 2}),
    ],
    ids=str,
)
def test_it_generates_with_a_cache_as_without_and_in_a_batch_as_alone_and_every_weight_learns(convert, kind, settings):
    model, processor = convert(kind, **settings)
    questions, videos = ["What happens?", "When?", "Hi."], [qwen.clip(), qwen.clip(1, 5, (6, 3)), None]
    batch = promises.generate(model, inputs := processor(questions, videos), 3)
    promises.assert_same_generation(batch, promises.generate(model, inputs, 3, use_cache=False))
    alone = promises.generate(model, processor(questions[1], videos[1]), 3)
    torch.testing.assert_close(torch.stack(batch.logits)[:, 1], torch.stack(alone.logits)[:, 0], **CLOSE)

    chats = [tiny.chat(video, "What is it?", "A cat.", "And then?", "Rain.") for video in videos]
    gradients = promises.gradients(model, model.train()(**tiny.training_batch(processor, *chats)).loss)
    assert [name for name, gradient in gradients.items() if not 0 < gradient.abs().sum() < math.inf] == []
    promises.gradients(model, model(**tiny.training_batch(processor, chats[2])).loss)  # A rank with no video.


@torch.no_grad()
def test_the_literal_framework_equals_divid(convert):
    plain = {"contextual_keyframes": False, "shortlist": 0, "selection": "top_k", "num_keyframes": 2}
    (ours, processor), (literal, _) = convert("qwen3_vl", **plain), convert("qwen3_vl", **plain, framework="literal")
    inputs = processor(["Who?", "Why?"], [qwen.clip(), qwen.clip(1, 6, (6, 3))])
    torch.testing.assert_close(ours(**inputs).logits, literal(**inputs).logits, **CLOSE)


@families
@torch.no_grad()
def test_the_lazy_tower_sees_only_changed_frames_and_only_the_shortlist_in_full(convert, kind):
    model, processor = convert(kind, shortlist=2)
    video, grids = qwen.clip(), []
    video.frames[2:6] = np.tile(video.frames[:2] ^ 1, (2, 1, 1, 1))
    model.tower.vision.register_forward_pre_hook(
        lambda _, args, kwargs: grids.extend(kwargs["grid_thw"].tolist()), with_kwargs=True
    )
    logits = model(**(inputs := processor("Who?", video))).logits
    assert grids == [[4, 4, 6], [1, 8, 14], [1, 8, 14]]
    pixels = inputs.pop("pixel_values")
    features = model.tower(pixels, grid=inputs["frame_layout"][0, :2])
    torch.testing.assert_close(model(**inputs, tower_features=features).logits, logits, **CLOSE)
    with pytest.raises(ValueError, match="grid=frame_layout"):
        model.tower(pixels)
    with pytest.raises(ValueError, match="needs frame_layout"):
        model(**{name: x for name, x in inputs.items() if name != "frame_layout"}, pixel_values=pixels)


@families
@pytest.mark.filterwarnings("error:the tower runs in float")
@torch.no_grad()
def test_the_int8_tower_is_near_the_float_one(convert, kind):
    model, processor = convert(kind)
    pixels = processor("Who?", qwen.clip(grid=(4, 9)))["pixel_values"]
    exact, model.tower.int8 = model.tower(pixels, grid=(4, 9)), True
    assert 1e-4 < (model.tower(pixels, grid=(4, 9)) - exact).norm() / exact.norm() < 0.05


@torch.no_grad()
def test_a_decode_step_launches_what_a_plain_models_does(convert):
    (model, processor), (plain, its_processor) = convert("qwen2_5_vl"), tiny.build(text={"num_hidden_layers": 3})
    _, ours = launches.of_answering(model, processor("Who?", qwen.clip()))
    assert ours == launches.of_answering(plain, its_processor("Who?", tiny.clip()))[1]


@pytest.mark.parametrize(
    "shown", [(360, 640), (1080, 1920), (1920, 1080), (480, 640), (240, 320), (90, 120), (20, 900)]
)
def test_a_frame_has_the_size_that_qwen_gives_it(convert, shown):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    geometry, shown = convert("qwen2_vl", keyframe_grid=16)[1].geometry, tuple(max(side // 7, 3) for side in shown)
    size = geometry.size_for(shown)
    assert size == smart_resize(*shown, qwen.ROW, 64 * qwen.ROW**2, 256 * qwen.ROW**2) == geometry.size_for(size)


@families
def test_an_opened_video_answers_as_generate_does_also_from_its_file(convert, tmp_path, kind):
    save_pretrained(*convert(kind, int8_tower=True), tmp_path / "divid")
    write_video(tmp_path / "clip.mp4", qwen.clip(pictures=11, grid=(12, 21)).frames, 2)
    loaded = divid.load(tmp_path / "divid", device="cpu")
    video = loaded.open(tmp_path / "clip.mp4")
    assert video.times == [0.25, 1.25, 2.25, 3.25, 4.25, 5.0] and len(video.thumbnails) == 6
    inputs = loaded.processor("Who?", tmp_path / "clip.mp4")
    assert inputs["frame_layout"][:, :2].tolist() == [[4, 7]] * 6
    written = loaded.model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    cache = loaded.model.encode_video(**inputs)
    assert loaded.model.generate(**inputs, cache=copy.deepcopy(cache), max_new_tokens=6)[0, -6:].equal(written)
    answer = video.ask("Who?", max_new_tokens=6)
    assert answer.text == loaded.processor.decode(written, skip_special_tokens=True).strip()

    video.save(tmp_path / "clip.divid")
    again = loaded.reopen(tmp_path / "clip.divid")
    assert again.ask("Who?", max_new_tokens=6) == answer
    found = again.ground("a door opens", best_guess=True, max_new_tokens=4)
    assert found == video.ground("a door opens", best_guess=True, max_new_tokens=4)
    assert found.spans


@pytest.mark.parametrize(
    ("kind", "name", "words", "reply"),
    [
        ("qwen2_5_vl", "Qwen2.5-VL-7B", "Give the query: 'x', when", "From 1.5 to 4.0 seconds."),
        (
            "qwen2_5_vl",
            "Time-R1-7B",
            'pinpoint the event "x"',
            f"<think>{'0 to 9. ' * 10}</think><answer>1.50 to 4.00</answer>",
        ),
        ("qwen3_vl", "Qwen3-VL-8B", "Give you a textual query: x\n", "1.5 - 4.0 seconds"),
        ("qwen3_vl", "TimeLens-8B", "by the sentence 'x'", "The event happens in 1.5 - 4.0 seconds"),
    ],
)
def test_a_model_that_writes_timestamps_is_asked_in_its_own_words(folder, sources, tmp_path, kind, name, words, reply):
    save_pretrained(*from_vlm(shutil.copytree(folder / kind, tmp_path / name), **EXACT), tmp_path / "divid")
    model, processor = load_pretrained(tmp_path / "divid")
    builder, asked = processor.builder, []
    tokens = builder.answer(reply, ended=True)

    def force(_, ids):
        asked.append(processor.decode(ids))
        return [tokens[len(asked) - 1]]

    found = VideoModel(model, processor).open(qwen.clip()).ground("x", prefix_allowed_tokens_fn=force)
    assert words in asked[0]
    assert found.spans == parse_spans(processor.prompts.answer_grounding([(1.5, 4)])) == [(1.5, 4)]


@pytest.mark.filterwarnings("ignore:.*frames would fall")
def test_a_long_videos_frames_keep_their_aspect_and_pair_no_pictures_that_lie_far_apart(convert, tmp_path):
    write_video(tmp_path / "long.mp4", qwen.clip(pictures=40, grid=(8, 14)).frames, 0.1)
    encoder = colours.save(tmp_path / "encoder", colours.untrained())
    video = VideoModel(*convert("qwen3_vl")).open(tmp_path / "long.mp4", encoder=encoder)
    times = video.chat().ask("red", max_new_tokens=1).times
    assert len(times) > 3 and times == pytest.approx(np.round(times, -1), abs=1e-4)
    assert video._seen_for("red")._encoded.prefix.framing.grid == (4, 7)


def test_videos_of_one_message_keep_their_aspect_in_the_first_ones_grid_and_play_in_turn(convert):
    parts = [{"type": "video", "video": video} for video in (qwen.clip(0, 3), qwen.clip(1, 4, (7, 4)))]
    inputs = convert("qwen2_5_vl")[1].apply_chat_template([{"role": "user", "content": parts}], tokenize=True)
    lit = inputs["pixel_values"][-1, 0, :, : 16 * 28].view(3, 16, 28).any(0)
    assert (lit.any(1).sum(), lit.any(0).sum()) == (16, 9)  # It was 28 by 16, and stands between black bars.
    assert inputs["frame_layout"].tolist() == [[4, 7, tick] for tick in (0, 4, 0, 4)]


@families
def test_divid_train_learns_from_videos_of_several_shapes_with_its_cache_as_without(folder, sources, tmp_path, kind):
    for index, grid in enumerate([(4, 7), (9, 4), (5, 5)]):
        write_video(tmp_path / f"{index}.mp4", qwen.clip(index, 6 + index, grid).frames, fps=1)
    runs.write_rows(
        tmp_path / "train.jsonl", [row for row in runs.ROWS if row["id"] in ("ground", "evidence", "short")]
    )
    (tmp_path / "recipe.yaml").write_text(runs.RECIPE.format(folder=tmp_path))
    changes = [f"model={{name: {folder / kind}, keyframe_grid: 6, shortlist: 2, writes_timestamps: true}}"]
    changes += ["train={steps: 3, global_batch: 3, device_batch: 3, gradient_checkpointing: true}"]
    train(tmp_path / "recipe.yaml", [*changes, f"output={tmp_path / 'true'}"])
    losses = [line["loss"] for line in runs.log(tmp_path / "true") if "loss" in line]
    assert losses[2] < losses[1] < losses[0]
    if kind == "qwen2_5_vl":  # Its cached features must bring their positions in time back.
        train(tmp_path / "recipe.yaml", [*changes, "data.cache=false", f"output={tmp_path / 'false'}"])
        runs.assert_same_weights(tmp_path / "true", tmp_path / "false", atol=1e-4)
    trained = divid.load(tmp_path / "true", device="cpu")
    assert trained.processor.reader.tells_seconds
    assert trained.open(tmp_path / "1.mp4").ground("a door opens", best_guess=True, max_new_tokens=2).spans


def test_training_says_when_a_model_cannot_know_the_times_that_it_is_to_write(convert, tmp_path):
    write_video(tmp_path / "0.mp4", qwen.clip().frames, fps=1)
    with pytest.warns(UserWarning, match="writes_timestamps=True"):
        VideoDataset(runs.write_rows(tmp_path / "s.jsonl", runs.ROWS[:1]), convert("qwen2_vl")[1])[0]


@pytest.mark.parametrize("kind", qwen.FAMILIES[:2])
@torch.no_grad()
def test_the_flat_config_and_the_weight_names_of_the_published_checkpoints_load(folder, sources, tmp_path, kind):
    shutil.copytree(folder / kind, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    text, vision = config.pop("text_config"), config["vision_config"]
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    text |= {"sliding_window": 32768, "torch_dtype": "float32"}
    vision |= {"in_chans": vision.pop("in_channels"), "spatial_patch_size": qwen.PATCH}
    for name in ("model_type", "rope_parameters", "layer_types", "dtype"):
        vision.pop(name, None), text.pop(name, None)
    (tmp_path / "config.json").write_text(json.dumps(config | text))
    names = {
        name: name.replace("model.visual", "visual").replace("language_model.", "")
        for name in sources[kind].state_dict()
    }
    save_file({names[name]: x for name, x in sources[kind].state_dict().items()}, tmp_path / "model.safetensors")
    assert {"visual.merger.ln_q.weight", "model.layers.0.self_attn.q_proj.bias"} < set(
        load_file(tmp_path / "model.safetensors")
    )
    model, processor = from_vlm(tmp_path, framework="full", **qwen.SMALL)
    video = qwen.clip()
    torch.testing.assert_close(
        model(**processor("What is it?", video)).logits, own_logits(sources[kind], video)[1], **CLOSE
    )


_FLAT = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "num_hidden_layers": 28}
_TOWER = {"depth": 32, "num_heads": 16, "in_chans": 3, "patch_size": 14, "spatial_patch_size": 14}
PUBLISHED = {  # Qwen2-VL-2B, Qwen2.5-VL-7B and Qwen3-VL-4B: the parameters of the checkpoint, and its config.
    "qwen2_vl": (
        2_208_985_600,
        {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
        | {"vocab_size": 151936, "tie_word_embeddings": True, **_FLAT}
        | {"vision_config": _TOWER | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 1536}},
    ),
    "qwen2_5_vl": (
        8_292_166_656,
        {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
        | {"vocab_size": 152064, "tie_word_embeddings": False, **_FLAT}
        | {"vision_config": _TOWER | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}},
    ),
    "qwen3_vl": (
        4_437_815_808,
        {
            "text_config": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "rope_theta": 5e6}
            | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
            | {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}},
            "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
            | {"deepstack_visual_indexes": [5, 11, 17], "model_type": "qwen3_vl", "num_position_embeddings": 2304},
            "tie_word_embeddings": True,
        },
    ),
}


@families
def test_every_weight_of_a_published_size_has_its_place_and_shape(folder, sources, monkeypatch, kind):
    count, settings = PUBLISHED[kind]
    with torch.device("meta"):
        source = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(kind, **copy.deepcopy(settings)))
        monkeypatch.setattr("divid.model.backbones.parts.load_weights", lambda *_, **__: (source, [], []))
        VLMS[kind].take(parts := Parts(), folder / kind, "auto")
        model = DividForConditionalGeneration(divid.DividConfig(**parts.config, framework="full"))
    assert {name: x.shape for name, x in model.state_dict().items()} == {
        name: x.shape for name, x in parts.weights.items()
    }
    assert (model.num_parameters(), parts.unused) == (count, [])


@torch.no_grad()
def test_the_towers_attention_takes_one_call_for_each_size_of_window(convert, monkeypatch):
    model, processor = convert("qwen2_5_vl", keyframe_grid=8, shortlist=0)
    pixels, calls = processor("Who?", qwen.clip(grid=(4, 8)))["pixel_values"], []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *x: calls.append(1) or attend(*x))
    model.tower(pixels, grid=(4, 8))
    assert len(calls) == len(model.tower.vision.blocks)


def test_a_search_shows_the_model_its_candidates_in_their_own_aspect(convert, tmp_path):
    write_video(tmp_path / "wide.mp4", qwen.clip(grid=(4, 8)).frames, 2)
    loaded, grids = VideoModel(*convert("qwen3_vl", keyframe_grid=8, shortlist=0)), set()
    loaded.model.tower.register_forward_pre_hook(lambda _, inputs: grids.add(inputs[0].shape[2:]))
    encoder = colours.save(tmp_path / "encoder", colours.untrained())
    divid.search(tmp_path / "wide.mp4", "red", encoder=encoder, model=loaded, min_score=0, top=1)
    assert grids == {(4 * qwen.ROW, 8 * qwen.ROW)}
