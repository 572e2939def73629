import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, LlavaConfig, LlavaProcessor

from divid.hub.encoders import ImageEncoder, TextEncoder
from divid.tempgcap.networks import ChatCaptioner, Judge, TarsierCaptioner, load_captioner
from tests import tiny
from tests.tempgcap.inputs import SMALL, Built, film, save, source

CPU = "cpu", "float32"
PICTURE = {**SMALL, "image_size": 16, "patch_size": 4}
TWO_TOWERS = {"vision_config": PICTURE, "text_config": SMALL | {"vocab_size": 8}}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def scaled(frames):
    return torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.mark.parametrize("by_class_token", [False, True])
def test_a_text_is_pooled_as_its_checkpoint_says_whatever_shares_its_batch(tmp_path, models, by_class_token):
    folder = shutil.copytree(models["text_encoder"], tmp_path / "text")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_cls_token": by_class_token}))
    rows = AutoModel.from_pretrained(folder)(**tiny.tokenizer()("A dog.", return_tensors="pt")).last_hidden_state[0]
    expected = F.normalize(rows[0] if by_class_token else rows.mean(0), dim=0)
    np.testing.assert_allclose(TextEncoder(str(folder), *CPU).embed(["A dog.", "long " * 500])[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "embed"),
    [
        ("vit", PICTURE, lambda network, pixels: network(pixels).last_hidden_state[:, 0]),
        ("dinov2", PICTURE, lambda network, pixels: network(pixels).pooler_output),
        ("siglip", TWO_TOWERS, lambda network, pixels: network.vision_model(pixels).pooler_output),
        ("clip", TWO_TOWERS, lambda network, pixels: network.visual_projection(network.vision_model(pixels)[1])),
    ],
)
def test_a_frame_gets_the_models_own_image_embedding(tmp_path, kind, settings, embed):
    network, frames = AutoModel.from_config(AutoConfig.for_model(kind, **settings)), tiny.clip(frames=10).frames
    encoder = ImageEncoder(save(network, tmp_path), *CPU)
    np.testing.assert_allclose(encoder.embed(frames), F.normalize(embed(network, scaled(frames))), atol=1e-4)


def llava(folder, **extra):
    torch.manual_seed(0)
    vision = tiny.vision_config("clip_vision_model")
    config = LlavaConfig(vision_config=vision, text_config=tiny.text_config("llama"), image_token_index=3, **extra)
    network = AutoModelForImageTextToText.from_config(config)
    return network, save(network, folder)


def test_tarsier_has_a_token_after_each_row_of_patches_and_after_each_frame(tmp_path):
    network, folder = llava(tmp_path, image_newline_idx=4, image_new_idx=5)
    tokenizer, embed, clips = tiny.tokenizer(), network.get_input_embeddings(), [tiny.clip(seed, 2) for seed in (0, 1)]

    def expected(clip):
        patches = network.model.vision_tower(scaled(clip.frames), output_hidden_states=True).hidden_states[-2][:, 1:]
        rows = [embed(torch.tensor(tokenizer.encode("USER: ")))]
        for frame in network.model.multi_modal_projector(patches):
            rows += [*(torch.cat([row, embed.weight[4:5]]) for row in frame.split(4)), embed.weight[5:6]]
        rows.append(embed(torch.tensor(tokenizer.encode("\nDescribe. ASSISTANT: "))))
        tokens = network.generate(inputs_embeds=torch.cat(rows)[None], max_new_tokens=12)[0]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip(), bool(tokens[-1] == 2)

    captioner = load_captioner(folder, *CPU)
    assert isinstance(captioner, TarsierCaptioner)
    captions = captioner(clips, "Describe.", 12)
    assert captions == [expected(clip) for clip in clips]
    assert captions[0] != captions[1]


def test_any_other_vlm_captions_through_its_own_processor(tmp_path):
    network, folder = llava(tmp_path)
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}:"
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(pictures, tiny.tokenizer(), chat_template=template, **options)
    processor.save_pretrained(folder)
    clips = [tiny.clip(seed, 2) for seed in (0, 1)]

    def tokens(clip):
        inputs = processor(text="<image><image>Describe.:", images=list(clip.frames), return_tensors="pt")
        return network.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :].tolist()

    captioner = load_captioner(folder, *CPU)
    assert isinstance(captioner, ChatCaptioner)
    replies = [tokens(clip) for clip in clips]
    assert captioner(clips, "Describe.", 8) == [
        (processor.decode(each, skip_special_tokens=True).strip(), False) for each in replies
    ]
    captioner.network.generation_config.eos_token_id = replies[0][0]
    assert captioner(clips, "Describe.", 8)[0] == ("", True)


@pytest.mark.parametrize(
    ("load", "role"),
    [
        (TextEncoder, "visual_encoder"),
        (ImageEncoder, "text_encoder"),
        (Judge, "visual_encoder"),
        (Judge, "text_encoder"),
        (load_captioner, "judge"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused_by_name(models, load, role):
    with pytest.raises(ValueError, match=f"^{models[role]}: "):
        load(models[role], *CPU)


def test_a_broken_model_is_not_taken_for_a_corrupt_video(tmp_path, models):
    network = AutoModel.from_pretrained(models["visual_encoder"])
    network.layernorm.bias[0] = torch.nan
    own = source(tmp_path, [{"video": film(tmp_path / "v.mp4", [0] * 50), "spans": [1, 2], "caption": "c"}])
    with pytest.raises(ValueError, match="NaN"):
        Built(tmp_path, models={"visual_encoder": save(network, tmp_path / "nan")}, sub2={"sources": own})
