"""What all of TRL's trainers need to take a Divid model."""

import copy
import os
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from divid.extras import require
from divid.model.loading import load_pretrained
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.model.running import evaluating, unwrapped
from divid.storage.files import StrPath
from divid.training.trl.dataset import chat_of
from divid.training.trl.head import add_head
from divid.training.validation import VIDEOS_PROBED, answer, writes_spans

trl = require("trl", extra="trl", purpose="Training with TRL")

_LONGEST_SPANS = 96  # tokens


def model_and_processor(
    model: PreTrainedModel | StrPath, processor: DividProcessor | None, args: TrainingArguments
) -> tuple[PreTrainedModel, DividProcessor]:
    """Both as objects. A name is opened as `divid.load` opens it, with `model_init_kwargs` as its settings."""
    if isinstance(model, str | os.PathLike):
        settings: dict[str, Any] = {"dtype": torch.float32} | (args.model_init_kwargs or {})
        model, own = load_pretrained(model, **settings)
        processor, args.model_init_kwargs = processor or own, None
    if not isinstance(unwrapped(model), DividForConditionalGeneration):
        raise TypeError(f"model must be a Divid model or the name of one, not a {type(model).__name__}")
    if not isinstance(processor, DividProcessor):
        raise TypeError(f"processing_class must be the model's DividProcessor, not a {type(processor).__name__}")
    return model, processor


def refuse(args: TrainingArguments, why: str, *names: str) -> None:
    """Stop if any of these settings is on."""
    for name in names:
        if getattr(args, name, None):
            raise ValueError(f"{name} does not work with Divid: {why}")


def tokenizer_for_trl(model: PreTrainedModel, processor: DividProcessor) -> PreTrainedTokenizerBase:
    """What TRL gets while it sets up. From a processor it would expect images, and a template that it can probe."""
    stops = torch.tensor(model.generation_config.eos_token_id or [], dtype=torch.int64).view(-1).tolist()
    if (stop := processor.builder.stop_id) not in stops:  # The probe would find the end of a turn.
        model.generation_config.eos_token_id = [*stops, stop]
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = "{{ '' }}"
    return tokenizer


def needs_reference(model: PreTrainedModel, options: dict[str, Any]) -> bool:
    """Under PEFT, TRL gets the reference by switching adapters."""
    return model is unwrapped(model) and options.get("peft_config") is None


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """The reference. TRL would load it by name, which a conversion or a model that is only in memory lacks."""
    patched = {name: vars(model).pop(name) for name in ("forward", "_original_forward") if name in vars(model)}
    try:
        return copy.deepcopy(model).requires_grad_(False).eval()
    finally:
        vars(model).update(patched)


def tower_learns(model: PreTrainedModel) -> bool:
    return any(weight.requires_grad for weight in unwrapped(model).tower.parameters())


class DividMixin:
    """Comes before one of TRL's trainers among the bases."""

    model: PreTrainedModel
    args: TrainingArguments
    accelerator: Any
    train_dataset: Any

    def _adopt(self, processor: DividProcessor, **head: Any) -> None:
        """Call this once TRL has set up."""
        self.processing_class: Any = processor  # Checkpoints get it, and so they load as models.
        for model in self._models():
            add_head(model, self.accelerator.autocast, **head)
            # A tower that learns runs in floats in the loss, so it must do so for sampling and the reference too.
            model.tower.int8 = model.tower.int8 and not tower_learns(self.model)
        rows, self._span_rows = self.train_dataset, []
        if hasattr(rows, "__len__") and {"prompt", "spans"} <= set(rows.column_names):
            places = [place for place, spans in enumerate(rows["spans"]) if spans]
            if not unwrapped(self.model).config.writes_timestamps:
                self._span_rows = [
                    rows[place] for place in places[:: len(places) // VIDEOS_PROBED or 1][:VIDEOS_PROBED]
                ]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)  # type: ignore[misc]
        self._probe_rows()
        return output

    def _save(self, *args: Any, **kwargs: Any) -> None:
        self._probe_rows()
        super()._save(*args, **kwargs)  # type: ignore[misc]

    def _probe_rows(self) -> None:
        """`ground` reads the model's text only if it has been seen to write spans. Until then frame scores serve."""
        if not self._span_rows:
            return
        processor, answers = self.processing_class, []
        most = getattr(self.args, "max_completion_length", None) or _LONGEST_SPANS
        with evaluating(self.model, torch.no_grad), self.accelerator.autocast():
            for row in self._span_rows:
                batch = processor.apply_chat_template(chat_of(row, "prompt"), add_generation_prompt=True, tokenize=True)
                answers += answer(self.model, processor, dict(batch), most)
        unwrapped(self.model).config.writes_timestamps = writes_spans(answers)

    def _send_telemetry(self) -> None:
        """Divid reports to nobody."""

    def _models(self) -> list[DividForConditionalGeneration]:
        both = (self.model, getattr(self, "ref_model", None))
        return [unwrapped(self.accelerator.unwrap_model(model)) for model in both if model is not None]
