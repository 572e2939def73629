"""The model and its processor. Importing this registers them with transformers' Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor

from divid.model.config import DividConfig
from divid.model.context import Evidence
from divid.model.conversion import from_backbones, from_vlm
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor

__all__ = ["DividConfig", "DividForConditionalGeneration", "DividProcessor", "Evidence", "from_backbones", "from_vlm"]

AutoConfig.register(DividConfig.model_type, DividConfig)
AutoModel.register(DividConfig, DividForConditionalGeneration)
AutoModelForImageTextToText.register(DividConfig, DividForConditionalGeneration)
AutoProcessor.register(DividConfig, DividProcessor)
