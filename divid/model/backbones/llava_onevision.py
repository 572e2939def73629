"""LLaVA-OneVision, whole."""

import torch
import transformers

from divid.model.backbones.parts import Parts, Vlm
from divid.storage.files import StrPath


def _take(parts: Parts, name: StrPath, dtype: torch.dtype | str) -> None:
    renames = {
        "model.vision_tower.": "tower.vision.",
        "model.multi_modal_projector.": "connector.",
        "model.image_newline": "model.video_end.weight",
        "model.language_model.": "model.",
        "lm_head.": "lm_head.",
    }
    source = parts.take(transformers.LlavaOnevisionForConditionalGeneration, name, renames, dtype=dtype).config
    tower, layer = source.vision_config, source.vision_feature_layer
    patches_only = source.vision_feature_select_strategy == ("default" if "clip" in tower.model_type else "full")
    if not (isinstance(layer, int) and patches_only and source.projector_hidden_act == "gelu"):
        raise ValueError(f"{name}: only a GELU projector on the patches of one tower layer can be converted")
    tower.num_hidden_layers = layer % (tower.num_hidden_layers + 1)
    parts.weights["model.video_end.weight"] = parts.weights["model.video_end.weight"][None]
    parts.config |= {"text_config": source.text_config, "vision_config": tower, "frame_token_id": source.video_token_id}
    parts.config |= {"tower_final_norm": False, "pooling": "bilinear", "video_end_row": True}
    parts.config["tie_word_embeddings"] = source.tie_word_embeddings
    parts.config["keyframe_grid"] = -(-(tower.image_size // tower.patch_size) // 2)
    # Its frames adjoin, so it knows only their order. To learn to write seconds, it must read them.
    timed = parts.given.get("writes_timestamps")
    parts.processor |= {"frame_template": "{timestamp}{frame}" if timed else "{frame}", "video_mark": "<video>"}
    parts.take_chat_template(name)


VLMS = {"llava_onevision": Vlm("LLaVA-OneVision", _take)}
