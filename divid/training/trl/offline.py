"""TRL's trainers that learn from given answers: supervised fine-tuning, and DPO."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel, TrainingArguments

from divid.model.batch import IGNORED
from divid.model.processing import DividProcessor
from divid.storage.files import StrPath
from divid.training.trl.base import (
    DividMixin,
    frozen_copy,
    model_and_processor,
    needs_reference,
    refuse,
    tokenizer_for_trl,
    trl,
)
from divid.training.trl.dataset import Chat, Row, chat_of, check_columns


class _OfflineMixin(DividMixin):
    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """The collator tokenizes, since a video's tokens follow from its frames."""
        return dataset


class SFTTrainer(_OfflineMixin, trl.SFTTrainer):  # type: ignore[name-defined]
    """`trl.SFTTrainer` for rows of `messages`, or of `prompt` and `completion`. Only answers are learnt."""

    def __init__(
        self,
        model: PreTrainedModel | StrPath,
        args: TrainingArguments | None = None,
        *,
        processing_class: DividProcessor | None = None,
        **options: Any,
    ) -> None:
        args = args or trl.SFTConfig("divid-SFT")
        refuse(args, "it packs tokens itself, and computes no padding", "packing", "eval_packing", "padding_free")
        refuse(args, "the processor's template writes every chat", "chat_template_path")
        if getattr(args, "completion_only_loss", None) is False:
            raise ValueError("completion_only_loss=False does not work with Divid: a prompt votes, so it has no label")
        if options.get("formatting_func") is not None:
            raise ValueError("formatting_func does not work with Divid: plain text holds no video; give messages")
        model, processor = model_and_processor(model, processing_class, args)
        args.assistant_only_loss = False  # It always is so. TRL would look for marks in the template.
        _set_collator(_collate_answers, processor, args, options, ("prompt", "completion"), ("messages",))
        super().__init__(model, args, processing_class=tokenizer_for_trl(model, processor), **options)
        self.model_accepts_loss_kwargs = True  # Trainer cannot always tell through PEFT.
        self._adopt(processor, outputs=("log_probs", "entropy", "is_top1"))


class DPOTrainer(_OfflineMixin, trl.DPOTrainer):  # type: ignore[name-defined]
    """`trl.DPOTrainer` for rows of `prompt`, `chosen` and `rejected`. The two answers share one video's tokens."""

    def __init__(
        self,
        model: PreTrainedModel | StrPath,
        ref_model: PreTrainedModel | None = None,
        args: TrainingArguments | None = None,
        *,
        processing_class: DividProcessor | None = None,
        **options: Any,
    ) -> None:
        args = args or trl.DPOConfig("divid-DPO")
        refuse(args, "TRL's cache of them would not notice a changed video", "precompute_ref_log_probs")
        model, processor = model_and_processor(model, processing_class, args)
        _set_collator(_collate_pairs, processor, args, options, ("chosen", "rejected"))
        if ref_model is None and needs_reference(model, options):
            ref_model = frozen_copy(model)
        super().__init__(model, ref_model, args, processing_class=tokenizer_for_trl(model, processor), **options)
        outputs = ("log_probs", "entropy", "mean_logits", "is_top1", *["log_sum_sq_probs"] * args.use_weighting)
        self._adopt(processor, outputs=outputs)


def _set_collator(
    collate: Callable[..., dict[str, Any]],
    processor: DividProcessor,
    args: TrainingArguments,
    options: dict[str, Any],
    *columns: tuple[str, ...],
) -> None:
    args.remove_unused_columns = False
    if options.get("data_collator") is None and options.get("train_dataset") is not None:
        check_columns(next(iter(options["train_dataset"])), *columns)
        options["data_collator"] = partial(collate, processor=processor, max_length=getattr(args, "max_length", None))


def _collate_answers(rows: Sequence[Row], processor: DividProcessor, max_length: int | None) -> dict[str, Any]:
    if "prompt" in rows[0] and "completion" in rows[0]:
        return _tokenize(rows, [chat_of(row, "prompt", "completion") for row in rows], processor, max_length)
    return _tokenize([{}] * len(rows), [chat_of(row, "messages") for row in rows], processor, max_length)


def _collate_pairs(rows: Sequence[Row], processor: DividProcessor, max_length: int | None) -> dict[str, Any]:
    """All chosen answers, then all rejected ones."""
    rows = [row if "prompt" in row else {**row, **trl.extract_prompt(dict(row))} for row in rows]
    chats = [chat_of(row, "prompt", answer) for answer in ("chosen", "rejected") for row in rows]
    inputs = _tokenize([*rows, *rows], chats, processor, max_length)
    inputs["completion_mask"] = (inputs.pop("labels") != IGNORED).long()
    return inputs


def _tokenize(
    rows: Sequence[Row], chats: Sequence[Chat], processor: DividProcessor, max_length: int | None
) -> dict[str, Any]:
    """The processor's output, with labels on the answers that are no part of a row's prompt."""
    if any(not chat or chat[-1]["role"] != "assistant" for chat in chats):
        raise ValueError("a row does not end with the assistant's message, so it has no answer to learn")
    inputs = dict(processor.apply_chat_template(chats, tokenize=True, return_labels=True))
    if max_length is not None and (length := inputs["input_ids"].shape[1]) > max_length:
        raise ValueError(
            f"a row has {length:,} tokens and max_length is {max_length:,}; "
            "Divid cuts nothing off, so raise max_length or set it to None"
        )
    prompts = [chat_of(row, "prompt") if row else [] for row in rows]
    answered = torch.tensor([sum(message["role"] == "assistant" for message in prompt) for prompt in prompts])
    turns = (F.pad(inputs["voter_mask"], (1, 0)).diff() > 0).cumsum(1)
    inputs["labels"] = inputs["labels"].masked_fill(turns <= answered[:, None], IGNORED)
    return inputs
