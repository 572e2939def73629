"""`save_pretrained` and `push_to_hub`, with all that a folder needs to open by itself."""

from pathlib import Path
from typing import Any

from huggingface_hub import create_repo
from transformers import PreTrainedModel
from transformers.utils.hub import create_and_tag_model_card

from divid.hub.auto import MODEL_AUTO_MAP, write_auto_code
from divid.hub.cards import has_own_card
from divid.model.saving.adapters import follow_adapters
from divid.model.saving.companions import add_card, add_processor
from divid.storage.files import StrPath


class DividSavingMixin(PreTrainedModel):
    def save_pretrained(self, save_directory: StrPath, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        """As in transformers. The processor and a model card are saved too, unless the folder has the user's own."""
        folder, pushing = Path(save_directory), kwargs.pop("push_to_hub", False)
        if folder.is_file():
            raise NotADirectoryError(f"{folder}: is a file; a model is saved into a folder")
        before = self._get_files_timestamps(folder) if pushing and folder.exists() else {}
        self.config.auto_map = dict(MODEL_AUTO_MAP)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            return
        write_auto_code(folder)
        add_processor(self.config, folder)
        add_card(self.config, folder, adapter=self._hf_peft_config_loaded)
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
        add_card(self.config, working_dir, repo_id, adapter=self._hf_peft_config_loaded)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Nothing, or each save would copy Divid's source. A saved model imports the installed library."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":
            follow_adapters(self, value)


def _describes(file: Path) -> bool:
    """Whether it is the card or part of the processor, which are pushed even if they were there before."""
    return file.name == "README.md" or file.name.startswith(("tokenizer", "processor_config", "chat_template"))
