"""The vision encoders that come by themselves: SigLIP, CLIP, and the EVA-CLIP inside BLIP-2."""

from divid.model.tower import TowerKind

_INTERPOLATE = {"interpolate_pos_encoding": True}
TOWERS = {
    "siglip_vision_model": TowerKind("siglip", "SiglipVisionModel", 0, _INTERPOLATE),
    "clip_vision_model": TowerKind("clip", "CLIPVisionModel", 1, _INTERPOLATE),
    "blip_2_vision_model": TowerKind("blip_2", "Blip2VisionModel", 1, _INTERPOLATE),
}
