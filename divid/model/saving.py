"""What goes beside the weights when a model or an adapter is saved: its processor, its card and its base's settings."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import create_repo
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import create_and_tag_model_card

from divid.hub.auto import write_auto_code
from divid.hub.cards import has_own_card, write_card
from divid.hub.checkpoints import quiet_transformers, read_settings
from divid.model.config import PROMPT_SETTINGS, DividConfig
from divid.model.processing import DividProcessor
from divid.storage.files import StrPath, write_json

ADAPTER_NOTE = "divid_adapter.json"
ADAPTER_NOTE_VERSION = 2  # Since 2, a base that is a VLM converts with joint keyframes and its own prompt.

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
_NEVER_SHOWN = (*PROMPT_SETTINGS, "frame_token_id", "image_mean", "image_std", "format_version", "tie_word_embeddings")


class DividSavingMixin(PreTrainedModel):
    """Saves all that a folder needs to open by itself.

    Attributes:
        own_processor: The processor that is saved with the model. By default it is the one in the folder that the model
            was loaded from.
    """

    own_processor: DividProcessor | None = None

    def save_pretrained(self, save_directory: StrPath, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        """As in transformers. The processor and a model card are saved too, unless the folder has the user's own."""
        folder, pushing = Path(save_directory), kwargs.pop("push_to_hub", False)
        if folder.is_file():
            raise NotADirectoryError(f"{folder}: is a file; a model is saved into a folder")
        before = self._get_files_timestamps(folder) if pushing and folder.exists() else {}
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            return
        write_auto_code(folder)
        _save_processor(self.config, self.own_processor, folder)
        _write_card(self.config, folder, adapter=self._hf_peft_config_loaded)
        if pushing:  # transformers would push before those are there, and write over the folder's card.
            token = kwargs.get("token")
            repo = create_repo(
                kwargs.get("repo_id", folder.name), private=kwargs.get("private"), token=token, exist_ok=True
            ).repo_id
            if not has_own_card(folder):
                create_and_tag_model_card(repo, self.model_tags, token=token).save(folder / "README.md")
            commit = {name: kwargs[name] for name in ("commit_message", "create_pr", "revision") if name in kwargs}
            unchanged = {name: time for name, time in before.items() if not _describes(folder / name)}
            self._upload_modified_files(folder, repo, unchanged, token=token, **commit)

    def _upload_modified_files(self, working_dir: StrPath, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        """By now the folder has the repository's card, or an empty template."""
        _write_card(self.config, working_dir, repo_id, adapter=self._hf_peft_config_loaded)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, or each save would copy Divid's source. A saved model imports the installed library."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":
            self._follow_adapters(value)

    def _follow_adapters(self, adapters: Mapping[str, Any]) -> None:
        """PEFT saves an adapter with only the name of its base. Have these adapters' configs write our files too."""
        base = self.config.name_or_path
        note = {
            "format_version": ADAPTER_NOTE_VERSION,
            "base": str(Path(base).resolve()) if base and Path(base).is_dir() else base,
            "base_as_typed": base,
            "base_weights": {name: float(first.sum()) for name, first in _first_numbers(self).items()},
        }
        for adapter in adapters.values():
            adapter.save_pretrained = partial(_save_adapter, adapter, self.config, self.own_processor, note)


def _describes(file: Path) -> bool:
    """Whether it is the card or part of the processor, which are pushed even if they were there before."""
    return file.name == "README.md" or file.name.startswith(("tokenizer", "processor_config", "chat_template"))


def saved_processor(name: StrPath) -> DividProcessor | None:
    """The processor in a folder or on the hub, if it is Divid's."""
    if (read_settings(name, "processor_config.json") or {}).get("processor_class") != DividProcessor.__name__:
        return None
    with quiet_transformers():
        return DividProcessor.from_pretrained(name)


def differing_weights(model: PreTrainedModel, note: Mapping[str, Any]) -> list[str]:
    """Which weights under a model's adapter are, by more than rounding, not those that it was made on."""
    then = note["base_weights"]
    return [
        name
        for name, first in _first_numbers(model).items()
        if name in then and abs(float(first.sum()) - then[name]) > 0.01 * float(first.abs().sum()) + 1e-6
    ]


def _save_adapter(
    adapter: Any,
    config: DividConfig,
    processor: DividProcessor | None,
    note: dict[str, Any],
    save_directory: StrPath,
    **options: Any,
) -> None:
    type(adapter).save_pretrained(adapter, save_directory, **options)
    write_json(Path(save_directory) / ADAPTER_NOTE, note | {"settings": config.settings()})
    _save_processor(config, processor, save_directory)
    _write_card(config, save_directory, adapter=True)


def _save_processor(config: DividConfig, processor: DividProcessor | None, folder: StrPath) -> None:
    """Save the model's processor, unless the user has saved one there."""
    if (Path(folder) / "processor_config.json").exists():
        return
    if processor is None and config.name_or_path:
        with suppress(OSError):  # The model's folder has gone. Its weights must be saved all the same.
            processor = saved_processor(config.name_or_path)
    if processor is not None:
        processor.match(config).save_pretrained(folder)


def _write_card(
    config: DividConfig, folder: StrPath, name: str = "path/to/this/folder", *, adapter: bool = False
) -> None:
    """Describe the model that loads by `name`."""
    rows = [
        f"| `{setting}` | {value} |"
        for setting, value in config.settings().items()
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


def _first_numbers(model: PreTrainedModel) -> dict[str, Tensor]:
    """A few numbers of each matrix that the adapters neither bring nor replace."""
    brought = {*model.peft_config, "original_module"}
    return {
        name: weight.detach()[0].flatten()[:16].float()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.is_floating_point() and not weight.is_meta and brought.isdisjoint(name.split("."))
    }
