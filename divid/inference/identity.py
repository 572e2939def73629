"""Whether a model is still the one that encoded a video."""

from divid.hub.identity import weights_id, weights_sample
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.running import adapters
from divid.storage.disk_cache import digest

_NOT_IN_THE_ENCODING = ("num_frames", "writes_timestamps", "format_version", "keyframe_memory_mb")
_IN_THE_WORDING = ("frame_end_ids", "frame_count_ids")


def model_digest(model: DividForConditionalGeneration, processor: DividProcessor, *, in_float: bool = False) -> str:
    """A hash of all that decides a video's K and V: every weight, the settings and the wording.

    With `in_float` it is that of the same model without int8 in its LLM.
    """
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("an encoded video cannot be saved or reopened while the model's weights are offloaded")
    config, text = model.config, model.config.text_config
    # Only what differs from the default counts, so that a setting added later leaves saved videos valid.
    settings = {
        name: value for name, value in config.settings().items() if name not in _NOT_IN_THE_ENCODING + _IN_THE_WORDING
    }
    own = {name: value for name, value in settings.items() if value != getattr(type(config), name)}
    own |= {"int8_llm": True} if model.in_int8 and not in_float else {}
    own |= {"neutral_scores": "head_votes"} if config.distilled else {}  # Those are stored with the K and V.
    backbone = [text.model_type, text.num_attention_heads, text.rms_norm_eps, text.hidden_act, text.rope_parameters]
    wording = processor.builder.video([0.0, 1234.5678]).ids
    return digest(weights_id(model), adapters(model.modules()), own, backbone, model.tower.identity(), wording)


def weights_state(model: DividForConditionalGeneration) -> object:
    """A cheap value that changes with an optimizer's step, new weights or a switch of adapters."""
    return weights_sample(model), adapters(model.modules())
