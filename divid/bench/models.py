"""Models of the paper's kind with random weights, and inputs of the paper's sizes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Blip2VisionConfig, Qwen2Config

from divid.bench.setting import Setting
from divid.bench.shapes import ANSWER_TOKENS, LEAD_TOKENS, QUESTION_TOKENS, TIMESTAMP_TOKENS
from divid.model.config import DividConfig
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prompt import Tokens, pad

LAYERS, TOWER_LAYERS = 28, 39
_NEUTRAL_TOKENS = 16

Model = DividForConditionalGeneration


def config_of(setting: Setting, layers: int = LAYERS, tower_layers: int = 0, **changes: Any) -> DividConfig:
    """Qwen2 on EVA-CLIP ViT-g/14, whose shape is `Blip2VisionConfig`'s default."""
    text = Qwen2Config(
        hidden_size=setting.hidden,
        intermediate_size=setting.ffn,
        num_hidden_layers=layers,
        num_attention_heads=setting.heads,
        num_key_value_heads=setting.kv_heads,
        vocab_size=setting.vocabulary,
        max_position_embeddings=2**24,
        tie_word_embeddings=True,
    )
    parts = {
        "text_config": text,
        "vision_config": Blip2VisionConfig(num_hidden_layers=tower_layers, initializer_range=0.02),
        "num_frames": setting.frames,
        "neutral_ids": _words(_NEUTRAL_TOKENS, setting.vocabulary),
    }
    return DividConfig(**(parts | changes))


def build(config: DividConfig, setting: Setting) -> Model:
    torch.manual_seed(0)
    with setting.device:
        return Model._from_config(config, dtype=setting.dtype).eval()


def build_all(configs: Mapping[str, DividConfig], setting: Setting) -> dict[str, Model]:
    """Models that all run on the weights of the first."""
    name, *others = configs
    models = {name: (first := build(configs[name], setting))}
    for name in others:
        with torch.device("meta"):
            model = models[name] = Model._from_config(configs[name], dtype=setting.dtype).eval()
        lacking = model.load_state_dict(first.state_dict(keep_vars=True), strict=False, assign=True).missing_keys
        assert not lacking, lacking
        model.tower.vision, model.model.rotary_emb = first.tower.vision, first.model.rotary_emb
    return models


def inputs_for(model: Model, *, answered: bool = False, pixels: bool = False) -> dict[str, Tensor]:
    """One sample, with the tower's features unless `pixels`. Tokens stay on the host, where the model reads them."""
    config, vocabulary = model.config, model.config.text_config.vocab_size
    counts, frames = model.method.frame_tokens(), model.method.frames_read()
    tokens = Tokens(frames=frames, lead_tokens=LEAD_TOKENS)
    tokens.add(_words(LEAD_TOKENS, vocabulary))
    for frame in range(frames):
        tokens.add(_words(TIMESTAMP_TOKENS, vocabulary, frame) + [config.frame_token_id] * counts.per_frame)
    tokens.add([config.frame_token_id] * counts.trailing(frames))
    tokens.video_tokens = len(tokens.ids) - LEAD_TOKENS
    tokens.add(_words(QUESTION_TOKENS, vocabulary), voting=True)
    tokens.add(_words(ANSWER_TOKENS * answered, vocabulary), labelled=True)
    batch, generator = pad([tokens], [0], 0), torch.Generator().manual_seed(0)
    if not answered:
        del batch["labels"]
    if pixels:
        shape = (frames, 3, model.tower.size, model.tower.size)
        return batch | {"pixel_values": torch.randint(256, shape, dtype=torch.uint8, generator=generator)}
    features = torch.randn(frames, model.tower.grid**2, model.tower.width, generator=generator)
    return batch | {"tower_features": features.to(model.lm_head.weight)}


def question_for(model: Model) -> dict[str, Tensor]:
    """The question of `inputs_for` alone, for a cache that holds the video."""
    ids = torch.tensor([_words(QUESTION_TOKENS, model.config.text_config.vocab_size)])
    return {"input_ids": ids, "voter_mask": torch.ones_like(ids)}


def _words(count: int, vocabulary: int, seed: int = 0) -> list[int]:
    return torch.randint(1, vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
