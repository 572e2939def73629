"""The entry point through which lmms-eval finds Divid. It imports no torch, since every run of lmms-eval loads it."""

from lmms_eval.models.registry_v2 import ModelManifest

_MODELS = "divid.evaluation.lmms.models"


def manifest() -> ModelManifest:
    """What `--model divid` means."""
    return ModelManifest("divid", f"{_MODELS}.SimpleModel", f"{_MODELS}.ChatModel")
