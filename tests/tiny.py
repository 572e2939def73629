"""Tiny real models and tokenizers with random weights, for every test that needs one."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from divid import DividConfig, DividForConditionalGeneration, DividProcessor
from divid.model.loading import save_pretrained
from divid.video import Clip

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"]
VOCABULARY = 256 + len(SPECIAL)
FRAME_SIZE = 16
LAZY = {"contextual_keyframes": True, "shortlist": 3, "selection": "debiased", "change_threshold": 12.0}
JOINT = LAZY | {"joint_keyframes": True}
DISTILLED = JOINT | {"distilled": True}


def tokenizer(chat_template=CHATML):
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=chat_template
    )


def text_config(kind="qwen2", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 2, "max_position_embeddings": 8192}
    return AutoConfig.for_model(kind, **(sizes | heads | tokens | changes))


def vision_config(kind="siglip_vision_model", **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return AutoConfig.for_model(kind, **(sizes | {"image_size": FRAME_SIZE, "patch_size": 4} | changes))


def build(seed=0, *, scramble=True, llm="qwen2", text=None, vision="siglip_vision_model", tower=None, **settings):
    """A model in eval mode and its processor.

    `scramble` moves every weight off its initial value, so that no identity or zero hides a fault, and the random
    model's choices depend on its input.
    """
    torch.manual_seed(seed)
    small = {"num_frames": 6, "num_keyframes": 2, "temporal_grid": 2, "keyframe_grid": 4, "frame_token_id": 3}
    processor = DividProcessor(tokenizer(), prompts={"timestamp": "{time:.1f}s"})
    config = DividConfig(
        text_config=text_config(llm, **(text or {})),
        vision_config=vision_config(vision, **(tower or {})),
        **(small | processor.prompt_settings() | settings),
    )
    processor.match(config)
    model = DividForConditionalGeneration(config).eval()
    model.generation_config = GenerationConfig(eos_token_id=2, pad_token_id=0)
    with torch.no_grad():
        for weight in model.parameters() if scramble else ():
            weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
        if scramble and model.vote is not None:
            model.vote.weight.normal_(std=4)
    return model, processor


def save(folder, seed=0, **settings):
    """The same in a folder, for `divid.load` and the commands."""
    save_pretrained(*build(seed, **settings), folder)
    return folder


def clip(seed=0, frames=6):
    """Frames of noise, one a second."""
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, FRAME_SIZE, FRAME_SIZE, 3), dtype=np.uint8)
    return Clip(pixels, np.arange(frames, dtype=np.float64), float(frames))


def chat(video, *texts):
    """Messages that alternate between the user and the assistant. `video` may be None."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    if video is not None:
        messages[0]["content"] = [{"type": "video", "video": video}, {"type": "text", "text": texts[0]}]
    return messages


def training_batch(processor, *conversations, **options):
    return processor.apply_chat_template(list(conversations), tokenize=True, return_labels=True, **options)
