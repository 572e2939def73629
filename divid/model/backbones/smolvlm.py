"""SmolVLM2, whole."""

import torch
import transformers

from divid.data.prompts import Prompts
from divid.model.backbones.parts import Parts, Vlm
from divid.model.tower import TowerKind
from divid.storage.files import StrPath


def _take(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    renames = {
        "model.vision_model.": "tower.vision.",
        "model.connector.modality_projection.proj.": "connector.linear_1.",
        "model.text_model.": "model.",
        "lm_head.": "lm_head.",
    }
    source = parts.take(transformers.SmolVLMForConditionalGeneration, name, renames, dtype=dtype).config
    source.text_config.tie_word_embeddings = source.tie_word_embeddings
    tower = source.vision_config
    parts.config |= {"text_config": source.text_config, "vision_config": tower, "frame_token_id": source.image_token_id}
    parts.config |= {"connector": "linear", "pixel_shuffle": source.scale_factor}
    parts.config["keyframe_grid"] = tower.image_size // tower.patch_size // source.scale_factor
    # 32 frames at three eighths of the side and 7 in full cost the tower what 32 at half and 4 in full do.
    side = -(-3 * parts.config["keyframe_grid"] // 8)
    parts.lazy_tower = {"shortlist": 7, "num_keyframes": 7, "spatial_gate": 0.9}
    if not {"spatial_gate", "shortlist", "num_keyframes"} & set(parts.given):  # Who sets those wants just such frames.
        parts.lazy_tower["filler_frames"] = 7
    if not {"coarse_size", "temporal_grid", "keyframe_grid"} & set(parts.given):
        parts.lazy_tower |= {"temporal_grid": side, "coarse_size": side * tower.patch_size * source.scale_factor}
    parts.processor = {
        "frame_template": "\n{timestamp}<fake_token_around_image><global-img>{frame}<fake_token_around_image>",
        "video_intro": "You are provided the following series of {frames} frames from a {duration} [H:MM:SS] video.\n",
        "video_suffix": ["\n", "\n"],  # Before a word, the tokenizer does not join the two.
        "prompts": Prompts(timestamp="Frame from {time:mm:ss}:"),
    }


VLMS = {"smolvlm": Vlm("SmolVLM2", _take)}
TOWERS = {"smolvlm_vision": TowerKind("smolvlm", "SmolVLMVisionTransformer")}
