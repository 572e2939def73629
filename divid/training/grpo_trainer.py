"""The trainer behind a recipe with a `grpo` section: TRL's, with the data, checks and checkpoints of any other run."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Sized
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from divid.data.samples import Sample
from divid.model.batch import IGNORED
from divid.model.prompt import Tokens
from divid.training.dataset import Item, collate_text
from divid.training.features import pin_to_inference
from divid.training.job import Job
from divid.training.recipe_trainer import NAMES, Collate
from divid.training.rewards import Reward
from divid.training.trainer import PROBLEMS, SupervisedTrainer
from divid.training.trl.base import trl
from divid.training.trl.dataset import row_of
from divid.training.trl.grpo import GRPOTrainer
from divid.training.validation import prompt_of

_ITEMS = "items"
_NOTHING = Sample(id="left out", question="?", answer="!")  # In place of a bad sample.
_FIGURES = {"reward": "reward", "reward_std": "reward_std", "kl": "kl", "entropy": "entropy"}
_FIGURES |= {"frac_reward_zero_std": "tied_groups", "completions/mean_length": "completion_tokens"}
_FIGURES |= {"completions/clipped_ratio": "cut_off"}


def _collate(items: Sequence[Item]) -> dict[str, Any]:
    names = [sample.where for item in items for sample in item.samples]
    return {_ITEMS: list(items), NAMES: names, PROBLEMS: [problem for item in items for problem in item.problems]}


class _Round:
    """A step's prompts, one for each completion. A bad sample's rows stay, as one token, for processes must match."""

    def __init__(self, items: Sequence[Item], with_frames: Callable[..., dict[str, Any]]) -> None:
        self.items, self._with_frames = items, with_frames

    def inputs(self, rows: Sequence[int]) -> dict[str, Any]:
        batch, videos = collate_text([self.items[row] for row in rows])
        del batch["labels"]
        return self._with_frames(batch, videos)


class GRPORecipeTrainer(SupervisedTrainer, GRPOTrainer):
    """A step samples a group of completions for each of its items, and then learns from them once."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.grpo is not None
        self._job, self._grpo = job, job.recipe.grpo
        self._items: list[Item] = []  # of the step, one for each completion
        self._real: list[bool] = []
        self._figures: dict[str, list[float]] = defaultdict(list)
        super().__init__(job)
        for reference in self._models()[1:] if self._on_demand else ():
            pin_to_inference(reference.tower)

    def arguments(self, items: int) -> TrainingArguments:
        grpo, renamed = self._grpo, hasattr(trl.GRPOConfig, "activation_checkpointing")
        checkpointing = "activation_checkpointing" if renamed else "gradient_checkpointing"
        return self.settings.arguments(
            self.recipe.output,
            items,
            validates=self.validates,
            kind=trl.GRPOConfig,
            per_device_train_batch_size=self.settings.device_batch * grpo.generations,
            per_device_eval_batch_size=grpo.generations,
            num_generations=grpo.generations,
            max_completion_length=grpo.max_new_tokens,
            temperature=grpo.temperature,
            beta=0 if self.recipe.tune.lora else grpo.beta,  # Or TRL would keep, and save, a copy of a new adapter.
            loss_type=grpo.loss,
            scale_rewards=grpo.scale_rewards,
            reward_weights=[grpo.rewards[name] for name in self._job.rewards],
            **{checkpointing: False},  # TRL's default is on. The job has done what the recipe says.
        )

    def set_up(
        self, model: nn.Module, arguments: TrainingArguments, dataset: Sized, collate: Collate, held_out: Sized | None
    ) -> None:
        from datasets import Dataset

        rewards = [self._on_real_rows(make(self.processor.prompts)) for make in self._job.rewards.values()]
        text = self.divid.config.text_config
        kept = copy.deepcopy(self.divid.generation_config), text.pad_token_id
        stand_in = Dataset.from_dict({"prompt": [""]})  # TRL takes no other kind of data set.
        options = {"train_dataset": stand_in, "eval_dataset": held_out, "processing_class": self.processor}
        GRPOTrainer.__init__(self, model, rewards, arguments, **options)
        self.train_dataset, self.data_collator = dataset, _collate
        self.beta = self.args.beta = self._grpo.beta
        self.reward_func_names = list(self._job.rewards)
        # TRL and Trainer align the model's special tokens with a tokenizer's. The saved model keeps its own.
        self.divid.generation_config, text.pad_token_id = kept
        self.processing_class = None

    def get_batch_samples(self, *args: Any) -> tuple[list[dict[str, Any]], None]:
        passes, _ = super().get_batch_samples(*args)
        items = [item for inputs in passes for item in inputs.pop(_ITEMS)]
        return [inputs | {_ITEMS: items} for inputs in passes], None

    def measurements(self) -> dict[str, float]:
        names = _FIGURES | {f"rewards/{name}/mean": f"reward/{name}" for name in self.reward_func_names}
        seen, self._figures = self._figures, defaultdict(list)
        known = {name: [value for value in seen[key] if not math.isnan(value)] for key, name in names.items()}
        return {name: fmean(values) for name, values in known.items() if values} | super().measurements()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """TRL's figures wait in `_figures`, or it would add them to any line of the log, under its own names."""
        self._metrics["train"] = self._figures
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self._metrics["train"] = defaultdict(list)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write one into the run's folder at each checkpoint."""

    def count(self, inputs: dict[str, Any]) -> tuple[int, int]:
        labels = int(inputs["completion_mask"].sum())
        return int(inputs["prompt_mask"].sum()) + labels, labels

    def _prepare_inputs(self, inputs: Any) -> Any:
        return GRPOTrainer._prepare_inputs(self, inputs[_ITEMS])

    def _generate_and_score_completions(self, items: Any) -> dict[str, Any]:
        group = self._grpo.generations
        spare = next((row_of(item.samples[0], self.processor.prompts) for item in items if item.samples), {})
        rows = [row_of(item.samples[0], self.processor.prompts) if item.samples else spare for item in items]
        rows = [row or {"prompt": [{"role": "user", "content": ""}]} for row in rows for _ in range(group)]
        self._items = [prompt for prompt in map(self._prompt, items) for _ in range(group)]
        self._real = [bool(item.samples) for item in items for _ in range(group)]
        self.processing_class = self.processor
        try:
            scored = super()._generate_and_score_completions(rows)
        finally:
            self.processing_class = None
        scored["completion_mask"] *= torch.tensor(self._real, device=self.args.device)[:, None]
        return scored | {"num_items_in_batch": self.accelerator.gather(scored["completion_mask"].sum()).sum()}

    def _prompt(self, item: Item) -> Item:
        if not item.samples:
            return Item(samples=[_NOTHING], sequences=[Tokens(ids=[0], voters=[True], labels=[IGNORED])])
        frames = item.frames
        if frames is not None and not (self._on_demand or self.recipe.tune.tower):  # Once, for all that follows.
            frames = frames._replace(values=self._features(frames))
        return Item(frames, item.samples, [prompt_of(tokens) for tokens in item.sequences])

    def _round(self, rows: object) -> _Round:
        return _Round(self._items, self._with_frames)

    def _calculate_rewards(self, *args: Any) -> Tensor:
        """NaN is TRL's mark for a completion that has no reward, and so no advantage."""
        real = self.accelerator.gather(torch.tensor(self._real, device=self.args.device).long()).bool()
        return super()._calculate_rewards(*args).masked_fill(~real[:, None], math.nan)

    def _on_real_rows(self, reward: Reward) -> Reward:
        return partial(_reward_real_rows, reward, lambda: self._real)


def _reward_real_rows(reward: Reward, which: Callable[[], list[bool]], **columns: Any) -> list[float | None]:
    """A reward never sees the rows of a bad sample."""
    real = which()
    rows = [row for row, kept in enumerate(real) if kept]
    own = {name: [given[row] for row in rows] if isinstance(given, list) else given for name, given in columns.items()}
    values = list(reward(**own)) if rows else []
    if len(values) != len(rows):
        raise ValueError(f"the reward {reward.__name__} gave {len(values)} values for {len(rows)} completions")
    found = dict(zip(rows, values, strict=True))
    return [found.get(row, 0.0) for row in range(len(real))]
