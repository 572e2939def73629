"""The trainer behind `divid train`."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from divid.data.predictions import Prediction, write_predictions
from divid.model.backbones import language
from divid.model.batch import IGNORED
from divid.model.running import evaluating
from divid.ops.diagnosis import backend_for, check_backend
from divid.training import validation
from divid.training.dataset import Item, collate_text
from divid.training.features import Frames, pin_to_inference, run_tower
from divid.training.gates import GateMeter
from divid.training.job import Job
from divid.training.model import save_model
from divid.training.recipe import DividRecipe
from divid.training.recipe_trainer import NAMES, RecipeTrainer
from divid.training.validation import SPAN_TASKS, VIDEOS_PROBED

_VIDEOS, PROBLEMS = "videos", "problems"
_SKIPPED = "skipped.jsonl"


def _collate(items: Sequence[Item]) -> dict[str, Any]:
    batch, videos = collate_text(items)
    names = [sample.where for item in items for sample in item.samples]
    return batch | {_VIDEOS: videos, NAMES: names, PROBLEMS: [problem for item in items for problem in item.problems]}


class SupervisedTrainer(RecipeTrainer):
    """Feeds the model from the feature cache, and tracks gates, speed, bad samples and held-out answers."""

    recipe: DividRecipe

    def __init__(self, job: Job) -> None:
        self.divid, self.processor, self.held_out = job.model, job.processor, job.held_out
        super().__init__(job.tuned, job.recipe, job.dataset, _collate, validates=job.held_out is not None)
        self.model_accepts_loss_kwargs = True  # Trainer cannot always tell through PEFT.
        self._gates = GateMeter(job.model.model.layers)
        self._bad, self._inputs = job.bad, job.inputs
        self._probed = job.mixture.items_with(SPAN_TASKS, VIDEOS_PROBED) if job.may_learn_spans else []
        self._probed_at: int | None = None
        self.notes["conversion"] = job.conversion
        # With no cache to fill, the tower need see in full only the frames that the model puts on its shortlist.
        self._on_demand = bool(job.model.config.shortlist) and job.dataset.cache is None and not job.recipe.tune.tower
        if self._on_demand:
            pin_to_inference(job.model.tower)
        self._tokens, self._labels, self._clock = 0, 0, time.perf_counter()

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def train(self, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        self._check_kernels()
        step = 0 if resume_from_checkpoint is None else int(resume_from_checkpoint.rpartition("-")[2])
        self._bad.restore(self.folder.path / _SKIPPED, step)
        self._settle_bad_samples(step, always=True)
        self._clock = time.perf_counter()
        return super().train(resume_from_checkpoint=resume_from_checkpoint, **options)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._bad.note(inputs.pop(PROBLEMS))
        return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        tokens, labels = self.count(inputs)
        self._tokens, self._labels = self._tokens + tokens, self._labels + labels
        step = self.state.global_step + 1
        logged = step % self.settings.log_every == 0 or step == self.args.max_steps
        with self._gates.recording() if logged else nullcontext():
            return super().compute_loss(model, inputs, *args, **kwargs)

    def count(self, inputs: dict[str, Any]) -> tuple[int, int]:
        """The tokens of a pass, and those of them that are learnt."""
        return int(inputs["attention_mask"].sum()), int((inputs["labels"] != IGNORED).sum())

    def measurements(self) -> dict[str, float]:
        tokens, labels = torch.tensor(self.gather([(self._tokens, self._labels)])).sum(0).tolist()
        figures = {"tokens_per_second": tokens / (time.perf_counter() - self._clock)}
        self._tokens, self._clock = 0, time.perf_counter()
        sums, counts = torch.stack(self.gather([self._gates.take()])).sum(0).unbind(1)
        if self._gates.layers:
            gates = (sums / counts).tolist()
            figures |= {"gate": sum(gates) / len(gates)}
            figures |= {f"gate/{layer}": gate for layer, gate in zip(self._gates.layers, gates, strict=True)}
        if self._bad.budget:
            figures["skipped"] = len(self._bad.settled)
            if not labels and self.state.global_step == self.args.max_steps:
                raise ValueError(f"{self.folder.path / _SKIPPED}: every sample was skipped, so nothing was learnt")
        return figures

    def validate(self) -> dict[str, float]:
        assert self.held_out is not None
        started, loss, labels = time.perf_counter(), 0.0, 0
        predictions: list[Prediction] = []
        own = range(self.args.process_index, len(self.held_out), self.args.world_size)
        options: dict[str, Any] = {"sampler": own, "collate_fn": list, "num_workers": self.settings.workers}
        for items in DataLoader(self.held_out, self.settings.device_batch, **options):
            self._bad.note([problem for item in items for problem in item.problems])
            for item in () if self._on_demand else items:  # Once, for both the loss and the answers.
                item.frames = item.frames and item.frames._replace(values=self._features(item.frames))
            batch = self._with_frames(*collate_text(items))
            loss += float(self.model(**batch, num_items_in_batch=1).loss)
            labels += int((batch["labels"] != IGNORED).sum())
            questions = [validation.questions_of(item) for item in items]
            if asked := [sample for item in questions for sample in item.samples]:
                limit = max(map(validation.longest_answer, items))
                texts = validation.answer(
                    self.model, self.processor, self._with_frames(*collate_text(questions)), limit
                )
                predictions += [Prediction(sample.id, text=text) for sample, text in zip(asked, texts, strict=True)]
        predictions = self.gather(predictions)
        loss, labels = sum(self.gather([loss])), sum(self.gather([labels]))
        if predictions and self.is_world_process_zero():
            write_predictions(self.folder.path / "validation.jsonl", predictions)
        self._settle_bad_samples(self.state.global_step)
        if not labels:
            raise ValueError(f"{self.folder.path / _SKIPPED}: every validation sample was skipped")
        figures = {"loss": loss / labels, **validation.metrics(self.held_out.samples, predictions)}
        self._clock += time.perf_counter() - started
        return figures

    def export(self, folder: Path) -> None:
        self._probe_spans()
        if self._probed and not self.divid.config.writes_timestamps:
            self.say("note: the model does not write spans yet, so `ground` keeps to frame scores; train it for longer")
        tuned = self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        save_model(tuned, self.processor, self.settings.dtype, folder)

    def _save(self, output_dir: str, *args: Any, **kwargs: Any) -> None:
        """With its processor, a checkpoint loads as a model. Given it, Trainer would change the special tokens."""
        self._probe_spans()
        super()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            self.processor.save_pretrained(output_dir)

    def _probe_spans(self) -> None:
        """`ground` reads the model's text only if it has been seen to write spans. Until then frame scores serve."""
        if not self._probed or self._probed_at == self.state.global_step:
            return
        answers, devices = [], [] if self.settings.on_cpu else [self.args.device]
        with evaluating(self.model, torch.no_grad), torch.random.fork_rng(devices), self.accelerator.autocast():
            for item in map(self.train_dataset.__getitem__, self._probed):
                if (asked := validation.questions_of(item, SPAN_TASKS)).samples:
                    batch = self._with_frames(*collate_text([asked]))
                    answers += validation.answer(self.model, self.processor, batch, validation.longest_answer(item))
        self.divid.config.writes_timestamps = validation.writes_spans(answers)
        self._probed_at = self.state.global_step

    def _check_step(self, *args: Any) -> None:
        self._settle_bad_samples(self.state.global_step - 1)
        super()._check_step(*args)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Tokens stay on the host, where the model plans its passes."""
        return self._with_frames(inputs, inputs.pop(_VIDEOS))

    def _with_frames(self, batch: dict[str, Any], videos: list[Frames]) -> dict[str, Any]:
        if not videos:
            return batch
        if self._on_demand:
            self.divid.tower.eval()  # Trainer puts the whole model in training mode at every pass.
        as_pixels = self._on_demand or (self.recipe.tune.tower and self.model.training)
        values = [frames.values if as_pixels else self._features(frames) for frames in videos]
        joined = torch.cat([value.to(self.args.device, non_blocking=True) for value in values])
        return batch | {"pixel_values" if as_pixels else "tower_features": joined}

    def _features(self, frames: Frames) -> Tensor:
        if frames.are_features:
            return frames.values
        cache = self.train_dataset.cache
        return run_tower(frames, self.divid.tower) if cache is None else cache.features(frames, self.divid.tower)

    def _settle_bad_samples(self, step: int, *, always: bool = False) -> None:
        """Tell of each bad sample once. All processes call this at the same points, and so they stop together."""
        noted = torch.tensor(len(self._bad.noted), device=self.args.device)
        if not self.accelerator.reduce(noted, "sum") and not always:
            return
        new = self._bad.settle(self.gather(list(self._bad.noted)), step)
        path = self.folder.path / _SKIPPED
        if self.is_world_process_zero() and ((self._bad.budget and new) or path.exists()):
            self._bad.write(path)
        if new and self._bad.budget:
            self.say("\n".join(f"warning: skipped {problem}" for problem in new))
        self.accelerator.wait_for_everyone()  # A launcher ends all when one fails, and the file must be there by then.
        self._bad.check()

    def _check_kernels(self) -> None:
        text = self.divid.config.text_config
        head_dim = language.head_dim(text)
        device, dtype = self.args.device, self.settings.dtype
        backend = backend_for(device, dtype, head_dim)
        check = check_backend(backend, device, dtype, head_dim, text.num_attention_heads, text.num_key_value_heads)
        name, worst = max(check.errors.items(), key=lambda item: item[1])
        if not check.passed:
            raise ValueError(
                f"the {backend} kernels are wrong on {device}: {name} is off by {worst:.1e}; "
                "please report what `divid doctor` prints, and meanwhile set DIVID_BACKEND=torch"
            )
        self.say(f"kernels: {backend}, within {worst:.0e} of the reference")
