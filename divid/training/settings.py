"""The `train` section of a recipe, for any model, and the Trainer's and DeepSpeed's settings that follow."""

import importlib
import math
import os
import sys
from contextlib import redirect_stdout, suppress
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import TrainingArguments
from transformers.integrations import INTEGRATION_TO_CALLBACK

from divid.data.json_files import read_json
from divid.data.values import choose
from divid.extras import require
from divid.recipes.reading import find_file
from divid.recipes.schema import PathText, Recipe, Section, as_list
from divid.storage.files import StrPath

Share = Annotated[float, Field(ge=0, lt=1)]


def _loggers(given: object) -> list[str]:
    return [choose(str(name), INTEGRATION_TO_CALLBACK, "logger") for name in as_list(given)]


class TrainSettings(Section):
    """How to optimise. The defaults are the paper's wherever it has one for both stages."""

    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None  # in place of epochs
    global_batch: PositiveInt = 8
    device_batch: PositiveInt = 1
    learning_rate: PositiveFloat = 2e-5
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Share = 0.03
    weight_decay: NonNegativeFloat = 0
    adam_betas: tuple[Share, Share] = (0.9, 0.999)
    adam_epsilon: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    gradient_checkpointing: bool = False
    deepspeed: PathText | None = None
    workers: Annotated[int, Field(ge=0, le=256)] = 2
    timeout_s: PositiveInt = 1800  # How long a process waits for the others.
    log_every: PositiveInt = 10
    validate_first: bool = False
    validate_every: NonNegativeInt = 500  # 0: at the end only
    save_every: NonNegativeInt = 500  # 0: never
    keep_checkpoints: PositiveInt = 2
    report_to: Annotated[tuple[str, ...], BeforeValidator(_loggers)] = ()

    @property
    def on_cpu(self) -> bool:
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("train.device is cuda, but PyTorch finds no GPU; see `divid doctor`")
        return self.device == "cpu" or not torch.cuda.is_available()

    @property
    def dtype(self) -> torch.dtype:
        """What the forward pass computes in."""
        native = not self.on_cpu and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if self.precision == "bf16" or (self.precision == "auto" and native) else torch.float32

    def total_steps(self, items: int) -> int:
        return self.steps or math.ceil(self.epochs * items / self.global_batch)

    def accumulation(self) -> int:
        """The passes in a step. They follow from the global batch, so a recipe means the same on any machine."""
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        passes, rest = divmod(self.global_batch, self.device_batch * processes)
        if rest:
            raise ValueError(
                f"train.global_batch ({self.global_batch}) must be a multiple of "
                f"train.device_batch ({self.device_batch}) times the number of processes ({processes})"
            )
        return passes

    def arguments(
        self, output: StrPath, items: int, *, validates: bool = False, kind: type = TrainingArguments, **more: object
    ) -> TrainingArguments:
        """The Trainer's arguments for a data set of `items`. Under a launcher, this joins the other processes.

        `kind` is their class, and `more` adds to them or replaces them.
        """
        require("accelerate", extra="train", purpose="Training")
        if "tensorboard" in self.report_to:
            require("tensorboard", extra="train", purpose="report_to: tensorboard")
        zero = None if self.deepspeed is None else read_deepspeed(self.deepspeed)
        set_up_engine(deepspeed=zero is not None, on_cpu=self.on_cpu)
        launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
        if self.on_cpu and launched and not torch.distributed.is_initialized():  # Here Trainer would drop the time-out.
            torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=self.timeout_s))
        steps = self.total_steps(items)
        common = partial(
            kind,
            output_dir=os.fspath(output),
            max_steps=steps,
            per_device_train_batch_size=self.device_batch,
            gradient_accumulation_steps=self.accumulation(),
            learning_rate=self.learning_rate,
            lr_scheduler_type="constant_with_warmup" if self.schedule == "constant" else self.schedule,
            warmup_steps=math.ceil(self.warmup * steps),
            weight_decay=self.weight_decay,
            adam_beta1=self.adam_betas[0],
            adam_beta2=self.adam_betas[1],
            adam_epsilon=self.adam_epsilon,
            max_grad_norm=self.max_grad_norm,
            seed=self.seed,
            use_cpu=self.on_cpu,
            bf16=self.dtype == torch.bfloat16,
            deepspeed=zero,
            ddp_find_unused_parameters=False,
            ddp_timeout=self.timeout_s,
            logging_steps=self.log_every,
            logging_nan_inf_filter=False,  # It would log an average in place of NaN.
            eval_strategy="steps" if validates else "no",
            eval_on_start=validates and self.validate_first,
            eval_steps=self.validate_every or steps,
            save_strategy="steps" if self.save_every else "no",
            save_steps=self.save_every,
            report_to=list(self.report_to),
            disable_tqdm=True,
        )
        arguments = common(**more)
        if arguments.n_gpu > 1:  # Trainer would use DataParallel, which splits packed frames at the wrong places.
            print(f"note: using 1 of {arguments.n_gpu} GPUs; launch with torchrun to use all", file=sys.stderr)
            arguments._n_gpu = 1
        return arguments


class TrainingRecipe(Recipe):
    """What every recipe that trains a model has."""

    output: PathText
    train: TrainSettings = TrainSettings()


def read_deepspeed(name: str) -> dict[str, Any]:
    """The checked settings of a DeepSpeed JSON file."""
    path = find_file(name, ".json")
    settings = read_json(path)
    if not isinstance(settings, dict) or not isinstance(zero := settings.get("zero_optimization", {}), dict):
        raise ValueError(f"{path}: DeepSpeed's settings must be a JSON object, and so must zero_optimization")
    if zero.get("stage", 0) not in (0, 1, 2):
        raise ValueError(
            f"{path}: ZeRO stage {zero['stage']} is not supported; use stage 2. Stage 3 needs every rank to run the "
            "same modules equally often, and videos of different lengths do not"
        )
    for block in ("optimizer", "scheduler", "fp16"):
        if block in settings:
            raise ValueError(f"{path}: remove {block!r}; the recipe's train section sets it")
    from_recipe = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return dict.fromkeys([*from_recipe, "gradient_clipping"], "auto") | {"bf16": {"enabled": "auto"}} | settings


def import_quietly(*, on_cpu: bool) -> None:
    """Accelerate imports DeepSpeed wherever it is installed. Coming first keeps its log off stdout, for good."""
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with redirect_stdout(sys.stderr), suppress(ModuleNotFoundError):
        importlib.import_module("deepspeed")


def set_up_engine(*, deepspeed: bool, on_cpu: bool) -> None:
    """Prepare the process, before the Trainer's arguments are made."""
    import_quietly(on_cpu=on_cpu)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # An earlier run in this process leaves it set.
    if not deepspeed:
        return
    library = require("deepspeed", extra="deepspeed", purpose="train.deepspeed")
    if on_cpu:  # This optional transport would be compiled at the first start, for minutes.
        library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if "RANK" not in os.environ:  # With no launcher, DeepSpeed would look for MPI. Port 0 is any free one.
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        os.environ.update(alone)
