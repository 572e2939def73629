"""GRPO, in which a group's completions share one encoded video, in sampling and in the loss."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, TrainingArguments

from divid.model.batch import IGNORED
from divid.model.processing import DividProcessor
from divid.model.running import evaluating, unwrapped
from divid.model.tower import Tower
from divid.storage.files import StrPath
from divid.training.trl.base import (
    DividMixin,
    frozen_copy,
    model_and_processor,
    needs_reference,
    refuse,
    tokenizer_for_trl,
    tower_learns,
    trl,
)
from divid.training.trl.dataset import Chat, Row, chat_of, check_columns
from divid.video.types import Clip

_ROWS = "rows"  # In a pass's inputs: the place of each of its sequences in the round.
# TRL 1.20 hands the prompts' other inputs on to `generate`. Later releases ask for them.
_HANDS_ON_INPUTS = "multimodal_fields" in inspect.signature(trl.GRPOTrainer._generate_single_turn).parameters
_SOURCES = ("path", "url", "video", "image")


class GRPOTrainer(DividMixin, trl.GRPOTrainer):  # type: ignore[name-defined]
    """`trl.GRPOTrainer` for prompts with videos. Rewards, advantages and losses are TRL's own."""

    _buffered_inputs: Any
    _step: int

    def __init__(
        self,
        model: PreTrainedModel | StrPath,
        reward_funcs: Callable[..., Any] | Sequence[Callable[..., Any]],
        args: TrainingArguments | None = None,
        *,
        processing_class: DividProcessor | None = None,
        **options: Any,
    ) -> None:
        args = args or trl.GRPOConfig("divid-GRPO")
        refuse(args, "only its own `generate` samples from it", "use_vllm", "use_transformers_continuous_batching")
        refuse(args, "the processor's template writes every chat", "chat_template_kwargs")
        for name in ("tools", "rollout_func", "environment_factory"):
            if options.get(name):
                raise ValueError(f"{name} does not work with Divid: a completion is one turn of its own `generate`")
        model, processor = model_and_processor(model, processing_class, args)
        if options.get("train_dataset") is not None:
            check_columns(next(iter(options["train_dataset"])), ("prompt",))
        args.pad_to_multiple_of, args.remove_unused_columns = None, False
        beta, follows = args.beta, args.sync_ref_model
        reference = frozen_copy(model) if beta and needs_reference(model, options) else None
        if reference is not None:  # This keeps TRL from loading its own.
            args.beta, args.sync_ref_model = 0.0, False
        try:
            super().__init__(model, reward_funcs, args, processing_class=tokenizer_for_trl(model, processor), **options)
        finally:
            args.beta, args.sync_ref_model = beta, follows
        if reference is not None:
            self._add_reference(reference)
        head = {"temperature": args.temperature, "cast_lm_head_to_fp32": args.cast_lm_head_to_fp32}
        self._adopt(processor, outputs=("log_probs", "entropy"), **head)
        self._rounds: dict[bool, Any] = {}  # Evaluation may come between two passes over a round of training.
        self._rows: Sequence[int] = ()

    def _add_reference(self, reference: PreTrainedModel) -> None:
        from trl.models import prepare_deepspeed

        if self.args.disable_dropout:
            trl.trainer.utils.disable_dropout_in_model(reference)
        if self.is_deepspeed_enabled:
            self.ref_model = prepare_deepspeed(reference, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)
        self.beta = self.args.beta
        if self.args.sync_ref_model:
            self.add_callback(trl.SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def _round(self, rows: Sequence[Row]) -> Any:
        """What makes the inputs of these rows. A lazy tower costs less when it sees only each shortlist in full."""
        model = unwrapped(self.model)
        once = not tower_learns(model) and not model.config.shortlist
        return Round(rows, self.processing_class, model.tower if once else None)

    def _prepare_inputs(self, rows: Any) -> Any:
        """As in TRL, but a group stays together. Its shuffle would have every pass encode every video."""
        if not self.model.training:
            return self._generate_and_score_completions(rows)
        for layer in unwrapped(self.model).model.layers:
            if hasattr(layer, "selection"):  # A rule that draws at random in training must choose as in sampling.
                layer.selection.eval()
        passes = self.args.steps_per_generation
        if self._buffered_inputs is None and not self.args.ignore_data_skip:
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        if self._buffered_inputs is None or self._step % (passes * self.num_iterations) == 0:
            scored = self._generate_and_score_completions(rows)
            self._buffered_inputs = trl.trainer.utils.split_tensor_dict(scored, passes)
        return self._buffered_inputs[self._step % passes]

    def _generate_and_score_completions(self, rows: Any) -> dict[str, Any]:
        self._rounds[self.model.training], self._rows = self._round(rows), list(range(len(rows)))
        return super()._generate_and_score_completions(rows) | {_ROWS: self._rows}

    def _tokenize_prompts(self, prompts: Any) -> tuple[Any, ...]:
        with self.accelerator.autocast():
            inputs = self._video_inputs = self._rounds[self.model.training].inputs(self._rows)
        tokens, real = inputs.pop("input_ids"), inputs.pop("attention_mask").bool()
        ids = [own[mask].tolist() for own, mask in zip(tokens, real, strict=True)]
        return (ids, None, inputs) if _HANDS_ON_INPUTS else (ids, None)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any) -> Any:
        with evaluating(self.model, torch.no_grad), self.accelerator.autocast():
            return super()._generate_single_turn(prompt_ids, images if _HANDS_ON_INPUTS else self._video_inputs, *args)

    def _get_image_inputs(self, inputs: dict[str, Any], input_ids: Tensor) -> dict[str, Any]:
        """TRL asks this for the `images` that `_generate_single_turn` got, and gives the result to `generate`."""
        return self._prepare_input(inputs)

    def _compute_loss(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        self._rows = inputs[_ROWS]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **unused: Any,
    ) -> tuple[Tensor, Tensor, None]:
        """Each completion follows its prompt as in sampling: on the same video, and with no vote of its own."""
        completions, real = input_ids[:, -logits_to_keep:].cpu(), attention_mask[:, -logits_to_keep:].cpu()
        size, log_probs, entropies = batch_size or len(input_ids), [], []
        for own in (slice(first, first + size) for first in range(0, len(input_ids), size)):
            inputs = self._rounds[self.model.training].inputs(self._rows[own])
            labels = completions[own].masked_fill(real[own] == 0, IGNORED)
            inputs["labels"] = F.pad(labels, (inputs["input_ids"].shape[1], 0), value=IGNORED)
            inputs["input_ids"] = torch.cat([inputs["input_ids"], completions[own]], dim=1)
            inputs["attention_mask"] = torch.cat([inputs["attention_mask"], real[own]], dim=1)
            inputs["voter_mask"] = F.pad(inputs["voter_mask"], (0, logits_to_keep))
            output = model(**inputs, fused_lm_head=True)
            log_probs.append(output.log_probs[:, -logits_to_keep:])
            entropies.append(output.entropy[:, -logits_to_keep:])
        return torch.cat(log_probs).to(input_ids.device), torch.cat(entropies).to(input_ids.device), None


class Prompt(NamedTuple):
    """A row's chat, with its videos decoded."""

    chat: Chat
    clips: tuple[Clip, ...]


class Round:
    """The prompts of one round of sampling, for TRL to cut into passes. Each video is decoded once.

    Args:
        rows: The data set's, one for each completion.
        processor: The model's.
        tower: A frozen one, whose features then serve sampling, the reference and the loss. Or None.
    """

    def __init__(self, rows: Sequence[Row], processor: DividProcessor, tower: Tower | None) -> None:
        self._processor, self._tower = processor, tower
        self._clips: dict[str, Clip] = {}
        self._features: dict[tuple[Clip, ...], Tensor] = {}
        self._prompts = [self._decode(chat_of(row, "prompt")) for row in rows]

    def inputs(self, rows: Sequence[int]) -> dict[str, Any]:
        """All that the processor returns for these rows, padded on the left."""
        prompts = [self._prompts[row] for row in rows]
        chats = [prompt.chat for prompt in prompts]
        inputs = dict(self._processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=True))
        if self._tower is None or "pixel_values" not in inputs:
            return inputs
        pixels, frames = inputs.pop("pixel_values"), inputs["video_layout"][:, 2:].tolist()
        videos = {prompt.clips: slice(*own) for prompt, own in zip(prompts, frames, strict=True) if prompt.clips}
        for clips, own in videos.items():
            if clips not in self._features:
                grid = inputs["frame_layout"][own.start, :2] if "frame_layout" in inputs else None
                with evaluating(self._tower, torch.no_grad):
                    self._features[clips] = self._tower(pixels[own], grid=grid)
        return inputs | {"tower_features": torch.cat([self._features[clips] for clips in videos])}

    def _decode(self, chat: Chat) -> Prompt:
        clips = []
        for parts in (message["content"] for message in chat):
            for index, part in enumerate(parts):
                key = next((key for key in _SOURCES if key in part), None)
                options = {name: part[name] for name in ("start", "end", "times") if name in part}
                if key is None or part.keys() != {"type", key, *options}:  # Text, or what the processor will refuse.
                    continue
                source = part[key]
                name = repr((source if isinstance(source, str | bytes | list) else id(source), options))
                if name not in self._clips:
                    self._clips[name] = self._processor.reader.read(source, **options)
                clips.append(self._clips[name])
                parts[index] = {"type": part["type"], "video": clips[-1]}
        return Prompt(chat, tuple(clips))
