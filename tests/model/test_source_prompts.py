"""A converted model is prompted as its source is, and its joint keyframes are the source on the shortlist.

The expected text comes from the sources' own processors. Their video processors need torchvision, so only the step that
writes the prompt is called.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.video_utils import VideoMetadata

from divid.model import Evidence, from_vlm
from divid.video import Clip
from tests import tiny
from tests.model import qwen
from tests.model.test_conversion import make_llava, make_smolvlm, saved

FPS, QUESTION = 10, "What is it?"
EXACT = {"int8_tower": False, "spatial_gate": 1 - 1e-9, "shortlist": 3, "num_keyframes": 3}
# As LLaVA-OneVision's own, it writes a line break before each text and none before a video.
LLAVA_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for part in m.content if part.type == 'video' %}<video>"
    "{% endfor %}{% for part in m.content if part.type == 'text' %}{{ '\\n' + part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def written_by(module, name, fields, inputs):
    kind = getattr(pytest.importorskip(f"transformers.models.{module}.processing_{module}"), name)
    if "replace_video_token" not in vars(kind):
        pytest.skip("this transformers writes a video's prompt only together with its pixels")
    processor = object.__new__(kind)
    vars(processor).update(fields)
    return processor.replace_video_token(inputs, 0)


def metadata(clip):
    indices = [round(time * FPS) for time in clip.times]
    return [VideoMetadata(total_num_frames=1, fps=FPS, duration=clip.duration, frames_indices=indices)]


def smolvlm_text(clip, tokens_a_frame):
    fields = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    fields |= {"global_image_token": "<global-img>", "image_seq_len": tokens_a_frame}
    inputs = {"video_metadata": metadata(clip), "pixel_values": torch.empty(1, len(clip.times), 0)}
    return written_by("smolvlm", "SmolVLMProcessor", fields, inputs)


def qwen_text(kind, clip):
    fields = {"video_token": qwen.PAD, "vision_start_token": qwen.START, "vision_end_token": qwen.END}
    fields["video_processor"] = SimpleNamespace(merge_size=2, temporal_patch_size=2)
    grid = torch.tensor([[len(clip.times) // 2, *(side // qwen.PATCH for side in clip.frames.shape[1:3])]])
    name = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_vl": "Qwen3VLProcessor"}[kind]
    text = written_by(kind, name, fields, {"video_grid_thw": grid, "video_metadata": metadata(clip)})
    return text if kind == "qwen3_vl" else qwen.START + text + qwen.END  # The chat template writes these two.


def chatml(shown):
    return f"<|im_start|>user\n{shown}{QUESTION}<|im_end|>\n<|im_start|>assistant\n"


def long_clip(frames=7):
    return Clip(tiny.clip(frames=frames).frames, 0.4 + 19.3 * np.arange(frames), 3725.9)


def part(clip, frames):
    return Clip(clip.frames[frames], clip.times[frames], clip.duration)


def ask(model, processor, clip):
    """The logits after each of the question's tokens, and the keyframes."""
    inputs, evidence = processor(QUESTION, clip), Evidence()
    logits = model(**inputs, evidence=evidence).logits[0, inputs["voter_mask"][0].bool()]
    return logits, evidence.keyframes[0][0].tolist()


@torch.no_grad()
def test_smolvlm(tmp_path):
    source, clip = saved(make_smolvlm()[0], tmp_path), long_clip()
    full = from_vlm(tmp_path, framework="full")[1]
    assert full.decode(full(QUESTION, clip)["input_ids"][0]) == chatml(smolvlm_text(clip, 4))
    both = [{"type": "video", "video": video} for video in (clip, long_clip(2))] + [{"type": "text", "text": QUESTION}]
    text = full.apply_chat_template([{"role": "user", "content": both}], add_generation_prompt=True)
    assert text == chatml(smolvlm_text(clip, 4) + smolvlm_text(long_clip(2), 4))

    logits, keyframes = ask(*from_vlm(tmp_path, **EXACT), clip)
    ids = tiny.tokenizer()(chatml(smolvlm_text(few := part(clip, keyframes), 4)), return_tensors="pt").input_ids
    own = source(input_ids=ids, pixel_values=torch.tensor(few.frames).permute(0, 3, 1, 2)[None] / 127.5 - 1).logits
    assert len(keyframes) == 3
    torch.testing.assert_close(logits, own[0, -len(logits) :], atol=1e-4, rtol=0)


@torch.no_grad()
def test_llava_onevision(tmp_path):
    source, clip = saved(make_llava(-1)[0], tmp_path), long_clip()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": LLAVA_TEMPLATE}))

    def own_ids(frames):
        fields, inputs = {"video_token": "<image>", "num_image_tokens": 25}, {"pixel_values_videos": [[0] * frames]}
        messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
        options = {"chat_template": LLAVA_TEMPLATE, "add_generation_prompt": True, "tokenize": False}
        text = tiny.tokenizer().apply_chat_template(messages, **options)
        shown = written_by("llava_onevision", "LlavaOnevisionProcessor", fields, inputs)
        return tiny.tokenizer()(text.replace("<video>", shown), return_tensors="pt").input_ids

    assert torch.equal(from_vlm(tmp_path, framework="full")[1](QUESTION, clip)["input_ids"], own_ids(7))
    model, processor = from_vlm(tmp_path, **EXACT)
    logits, keyframes = ask(model, processor, clip)
    pixels = processor(QUESTION, clip)["pixel_values"][None, keyframes] / 127.5 - 1
    own = source(input_ids=own_ids(3), pixel_values_videos=pixels).logits
    torch.testing.assert_close(logits, own[0, -len(logits) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", qwen.FAMILIES)
@torch.no_grad()
def test_qwen_vl(tmp_path, kind):
    source, clip = qwen.save(kind, tmp_path), qwen.clip()
    full = from_vlm(tmp_path, framework="full", **qwen.SMALL)[1]
    assert full.decode(full(QUESTION, clip)["input_ids"][0]) == chatml(qwen_text(kind, clip))

    model, processor = from_vlm(tmp_path, **qwen.SMALL, **EXACT | {"shortlist": 2, "num_keyframes": 2})
    logits, keyframes = ask(model, processor, clip)
    few = part(clip, [2 * frame + picture for frame in keyframes for picture in (0, 1)])
    inputs = qwen.own_inputs(kind, few, QUESTION)
    assert processor.decode(inputs["input_ids"][0]) == chatml(qwen_text(kind, few))
    if kind != "qwen3_vl":
        inputs |= {"second_per_grid_ts": torch.tensor([few.times[2] - few.times[0]])} if kind == "qwen2_5_vl" else {}
        inputs["position_ids"] = qwen.own_positions(inputs)
    if kind == "qwen2_5_vl":  # A frame's position in time counts from the start of the whole video.
        is_frame = inputs["mm_token_type_ids"][0] == 2
        inputs["position_ids"][0, 0, is_frame] += int(few.times[0] * qwen.TICKS_A_SECOND)
        text = slice(int(is_frame.nonzero()[-1]) + 1, None)
        after = inputs["position_ids"][:, 0, is_frame].max() + 1
        inputs["position_ids"][:, 0, text] += after - inputs["position_ids"][0, 0, text.start].clone()
    torch.testing.assert_close(logits, source(**inputs).logits[0, -len(logits) :], atol=1e-4, rtol=0)


def test_the_default_models_tokens_are_those_of_its_whole_prompt(shared):
    """The real tokenizer joins characters across the prompt's parts, which the tiny one cannot."""
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    model, processor = from_vlm(name, framework="full")
    text = f"<|im_start|>User: {smolvlm_text(long_clip(), 64)}{QUESTION}<end_of_utterance>\nAssistant:"
    assert (
        processor(QUESTION, long_clip())["input_ids"][0].tolist()
        == hf.AutoTokenizer.from_pretrained(name)(text).input_ids
    )
    before, after, _, two, *_ = model.config.frame_count_ids
    assert str(before + two + after)[1:-1] in str(processor(QUESTION, long_clip(2))["input_ids"][0].tolist())
