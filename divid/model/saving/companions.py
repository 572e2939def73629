"""The processor and the card of a saved model."""

from pathlib import Path
from typing import Any

from divid.hub.cards import write_card
from divid.model.config import DividConfig, setting_names
from divid.model.processing.matched import matched_processor
from divid.storage.files import StrPath

_CARD = """\
# A Divid video model

{what} It answers questions about a video and says when things happen. It needs the Divid library.

```python
import divid
video = divid.load("{name}").open("clip.mp4")
print(video.ask("What happens?").text)
```

For transformers' `Auto*` classes and `pipeline`, first `import divid.model`, or pass `trust_remote_code=True`.

## Settings

| Setting | Value |
|---|---|
{rows}
"""
_ALWAYS_SHOWN = ("framework", "num_frames", "num_keyframes", "temporal_grid", "keyframe_grid", "writes_timestamps")
_NEVER_SHOWN = ("frame_token_id", "neutral_ids", "image_mean", "image_std", "format_version", "tie_word_embeddings")


def own_settings(config: DividConfig) -> dict[str, Any]:
    """Divid's settings, without the backbones'."""
    return {name: getattr(config, name) for name in setting_names() if name not in config.sub_configs}


def add_processor(config: DividConfig, folder: StrPath) -> None:
    """Save the model's processor, unless the user has saved one there."""
    if not (Path(folder) / "processor_config.json").exists() and (processor := matched_processor(config)) is not None:
        processor.save_pretrained(folder)


def add_card(config: DividConfig, folder: StrPath, name: str = "path/to/this/folder", *, adapter: bool = False) -> None:
    """Describe the model that loads by `name`."""
    rows = [
        f"| `{setting}` | {value} |"
        for setting, value in own_settings(config).items()
        if setting in _ALWAYS_SHOWN or (setting not in _NEVER_SHOWN and value != getattr(DividConfig, setting, None))
    ]
    parts = f"a `{config.text_config.model_type}` language model and a `{config.vision_config.model_type}` tower"
    what = f"This is a PEFT adapter for a model with {parts}." if adapter else f"This model has {parts}."
    bases = [base for base in dict.fromkeys([config.name_or_path, config.vision_config.name_or_path]) if base]
    write_card(
        folder,
        bases,
        _CARD.format(what=what, name=name, rows="\n".join(rows)),
        library_name="peft" if adapter else "transformers",
        pipeline_tag="video-text-to-text",
        tags=["divid"],
    )
