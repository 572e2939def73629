"""A model's config remembers its processor, so that whatever saves the model can save that too."""

from dataclasses import dataclass, field
from typing import Any, Self

from transformers import AutoProcessor

from divid.hub.checkpoints import quiet_transformers, read_settings
from divid.model.config import DividConfig


@dataclass
class _Matched:
    processor: Any = field(compare=False, repr=False)

    def __deepcopy__(self, memo: Any) -> Self:  # transformers copies configs freely, and a tokenizer is large.
        return self


def remember(config: DividConfig, processor: Any) -> None:
    config._matched = _Matched(processor)


def matched_processor(config: DividConfig) -> Any:
    """The processor that was last matched to `config`, or else the one saved with it, or None."""
    if not hasattr(config, "_matched") and config.name_or_path:
        try:
            saved = read_settings(config.name_or_path, "processor_config.json") or {}
        except OSError:  # The folder has gone. The weights must be saved all the same.
            saved = {}
        if saved.get("processor_class") == "DividProcessor":
            with quiet_transformers():
                AutoProcessor.from_pretrained(config.name_or_path).match(config)
    return config._matched.processor if hasattr(config, "_matched") else None
