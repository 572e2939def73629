"""A Trainer for any model, whose runs can be killed at any moment and cannot go wrong in silence."""

import gc
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments

from divid.hub.checkpoints import quiet_transformers
from divid.progress import progress
from divid.recipes.yaml_files import recipe_text
from divid.storage.files import to_json, write_rows, write_text
from divid.training.batches import Batches
from divid.training.checkpoints import TrainingFolder
from divid.training.settings import TrainingRecipe

T = TypeVar("T")
Collate = Callable[[Any], dict[str, Any]]
NAMES = "sample_names"
"""The key under which a collator lists where its samples come from, as `file:line`. The model never sees it."""

# A run may resume with other values for these, since none of them changes what it computes.
_FREE_KEYS = re.compile(
    r"output|data\.(cache|cache_gb|max_bad_samples|validation)"
    r"|train\.(device|device_batch|gradient_checkpointing|workers|validate_first|\w+_every|keep_checkpoints|report_to)"
    r"|train\.timeout_s"
)
_NAMES_SHOWN = 32


class RecipeTrainer(Trainer):
    """Adds whole checkpoints, exact resumption, and a stop on a loss or gradient that is not finite.

    A subclass may override `inputs`, `prepare`, `validate`, `measurements`, `finish` and `export`, and to build on
    another Trainer, `arguments` and `set_up`.

    Args:
        model: Its `forward` returns a loss.
        recipe: What to do, and where to write.
        dataset: Anything with a length and items.
        collate: Makes the model's arguments from a list of items, with their `NAMES`.
        validates: Whether to call `validate` from time to time, and at the end.
    """

    def __init__(
        self, model: nn.Module, recipe: TrainingRecipe, dataset: Sized, collate: Collate, *, validates: bool
    ) -> None:
        settings = recipe.train
        self.recipe, self.settings, self.validates = recipe, settings, validates
        self.folder = TrainingFolder(recipe.output)
        self.notes: dict[str, object] = {}  # They go into the run's record.
        try:
            arguments = self.arguments(len(dataset))
        except torch.distributed.DistError as error:
            raise TimeoutError(
                f"the processes did not meet within train.timeout_s, {settings.timeout_s:,} s "
                f"({str(error).splitlines()[0]}); raise it if one of them is only slow to start"
            ) from None
        stand_in = () if validates else None  # Trainer insists on a data set, which `validate` has no use for.
        self.set_up(model, arguments, dataset, collate, stand_in)
        self.remove_callback(PrinterCallback)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled != (settings.deepspeed is not None):
            raise ValueError("the launcher chose another engine than the recipe; start with torchrun or deepspeed")
        self._losses: list[tuple[Tensor, list[str]]] = []
        self._advance: Callable[[float], None] = lambda steps: None
        self._shown_steps, self._log_begun = 0, False

    def arguments(self, items: int) -> TrainingArguments:
        """The Trainer's arguments."""
        return self.settings.arguments(self.recipe.output, items, validates=self.validates)

    def set_up(
        self, model: nn.Module, arguments: TrainingArguments, dataset: Sized, collate: Collate, held_out: Sized | None
    ) -> None:
        """Construct the Trainer."""
        super().__init__(model, arguments, data_collator=collate, train_dataset=dataset, eval_dataset=held_out)

    def inputs(self) -> dict[str, str]:
        """Hashes of what the recipe only names. A folder that holds a run of another recipe or inputs is refused."""
        return {}

    def prepare(self) -> None:
        """Work that comes before the first step. Every process calls this, once the folder is the run's."""

    def finish(self) -> None:
        """Work that comes after the last step, and before `export`. Every process calls this."""

    def validate(self) -> dict[str, float]:
        """Figures on held-out data. Every process calls this, with the model in eval mode."""
        raise NotImplementedError

    def measurements(self) -> dict[str, float]:
        """More figures for each line of the log. Every process calls this."""
        return {}

    def export(self, folder: Path) -> None:
        """Write the trained model. Only the first process calls this."""
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False).save_pretrained(folder)

    def run(self) -> dict[str, float]:
        """Train, from the newest checkpoint if there is one, and save the model. Returns the last figures."""
        first = self.is_world_process_zero()
        with ExitStack() as stack:
            if first:
                stack.enter_context(self.folder.claim(_identity(self.recipe) | self.inputs(), **self.notes))
            self.accelerator.wait_for_everyone()
            if (result := self.folder.record().get("result")) is not None:
                self.say(f"{self.folder.path}: this run has finished already")
                return result
            if (checkpoint := self.folder.newest_checkpoint()) is not None:
                self.say(f"resuming from {checkpoint}")
                self.args.eval_on_start = False
            if first:
                write_text(self.folder.path / "recipe.yaml", recipe_text(self.recipe))
            self.prepare()
            with progress("Training", self.args.max_steps) as self._advance:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            self.finish()
            result = {name: value for line in self.state.log_history for name, value in line.items()}
            if first:
                with self._writing():
                    self.export(self.folder.staging)
                    self.folder.publish_result(result)
            self.accelerator.wait_for_everyone()
        return result

    def say(self, message: str) -> None:
        """Print to stderr, once for all processes."""
        if self.is_world_process_zero():
            print(message, file=sys.stderr, flush=True)

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, on each of them."""
        from accelerate.utils import gather_object

        return gather_object(items)

    def get_train_dataloader(self) -> DataLoader[Any]:
        batches = Batches(
            items=len(self.train_dataset),
            size=self.settings.device_batch,
            passes=self.args.max_steps * self.args.gradient_accumulation_steps,
            seed=self.settings.seed,
            rank=self.args.process_index,
            processes=self.args.world_size,
        )
        return DataLoader(
            self.train_dataset,
            batch_sampler=batches,
            collate_fn=self.data_collator,
            num_workers=self.settings.workers,
            worker_init_fn=_share_memory,
            pin_memory=not self.settings.on_cpu,
            generator=torch.Generator().manual_seed(self.settings.seed),  # It leaves the model's random numbers alone.
        )

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if not self._shown_steps and not self._losses:
            self.state.compute_steps(self.args, self.args.max_steps)  # A checkpoint brings its own intervals.
            self.say(f"engine: {self._engine()}, {self.args.world_size} x {self.args.device.type}")
        names = inputs.pop(NAMES, [])
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._losses.append((loss, names))
        return loss

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        training, devices = self.model.training, [] if self.settings.on_cpu else [self.args.device]
        self.model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices), self.accelerator.autocast():
            figures = {f"eval_{name}": value for name, value in self.validate().items()}
        self.model.train(training)
        self.log(dict(figures))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, figures)
        return figures

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # Trainer's summary counts only the steps since the last resumption.
            return
        if "loss" in logs:
            logs |= self.measurements()
        step = self.state.global_step
        shown = "  ".join(f"{name} {value:.4g}" for name, value in logs.items() if "/" not in name)
        self.say(f"step {step}/{self.args.max_steps}  {shown}")
        self.state.epoch = step * self.settings.global_batch / len(self.train_dataset)
        super().log(logs, *args, **kwargs)
        if self.is_world_process_zero() and self.state.log_history:
            self._append_to_log(self.state.log_history)

    def floating_point_ops(self, inputs: object) -> int:
        """Trainer's estimate walks all weights in every pass, and is wrong where tokens are shared."""
        return 0

    def _append_to_log(self, history: list[dict[str, float]]) -> None:
        path = self.folder.path / "log.jsonl"
        if self._log_begun:
            with path.open("a", encoding="utf-8") as file:
                file.write(to_json(history[-1]) + "\n")
        else:  # This drops what a killed run logged after its last checkpoint.
            write_rows(path, history)
            self._log_begun = True

    def _engine(self) -> str:
        """What really runs the model, read from its wrapper."""
        if hasattr(self.model_wrapped, "zero_optimization_stage"):
            return f"DeepSpeed ZeRO-{self.model_wrapped.zero_optimization_stage()}"
        return "DDP" if isinstance(self.model_wrapped, nn.parallel.DistributedDataParallel) else "PyTorch"

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each step, so a bad step is never saved."""
        if self._losses:
            self._check_step(grad_norm)
            if self.state.global_step == self.args.max_steps:
                self.control.should_log, self.control.should_evaluate = True, self.validates
            self._advance(self.state.global_step - self._shown_steps)
            self._shown_steps = self.state.global_step
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _check_step(self, grad_norm: Tensor | float | None) -> None:
        passes, self._losses = self._losses, []
        norm = torch.as_tensor(0.0 if grad_norm is None else grad_norm, device=self.args.device)
        broken = ~torch.stack([*(loss.float() for loss, _ in passes), norm.float().reshape(())]).isfinite()
        totals = self.accelerator.reduce(broken.float(), "sum")
        if not totals.any():
            return
        what = "loss" if totals[:-1].any() else "gradient"
        guilty = [names for (_, names), bad in zip(passes, broken.tolist(), strict=False) if bad or what == "gradient"]
        names = list(dict.fromkeys(self.gather([name for names in guilty for name in names])))
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        raise ValueError(
            f"step {self.state.global_step}: the {what} is not finite on {', '.join(names[:_NAMES_SHOWN])}{more}; "
            "nothing of this step was saved. Check those samples, or lower train.learning_rate"
        )

    def _get_output_dir(self, trial: object) -> str:
        return str(self.folder.staging)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._writing():
            super()._save_checkpoint(*args, **kwargs)
            self.accelerator.wait_for_everyone()
            if self.is_world_process_zero():
                self.folder.publish_checkpoint(f"checkpoint-{self.state.global_step}", self.settings.keep_checkpoints)
        self.accelerator.wait_for_everyone()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with quiet_transformers():
                yield
        except (OSError, RuntimeError, SafetensorError) as error:  # Each writer has its own way to say "disk full".
            shutil.rmtree(self.folder.staging, ignore_errors=True)
            raise OSError(
                f"{self.folder.path}: cannot save step {self.state.global_step} ({error}); "
                "earlier checkpoints are whole, so make room and run the same command again"
            ) from error


def _share_memory(worker: int) -> None:
    """A forked worker's garbage collector would touch every object, and so copy them all."""
    gc.freeze()


def _identity(recipe: TrainingRecipe) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in recipe.model_dump(mode="json").items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {key: value for key, value in flat.items() if not _FREE_KEYS.fullmatch(key)}
