"""A distillation from end to end: the teacher's lessons, training, and the report."""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from transformers import set_seed

from divid.data.json_files import read_json
from divid.hub.identity import checkpoint_id
from divid.model.conversion import from_vlm, reconfigured
from divid.model.distilled import TRAINED, sources_of, write_distilled
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.ops.int8 import misfit
from divid.progress import track
from divid.recipes.reading import read_recipe
from divid.searching.files import video_files
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath, as_path, write_json
from divid.storage.versions import located
from divid.training.distill import footage, report, vote
from divid.training.distill.lesson import Lesson
from divid.training.distill.questions import Insert, drill_questions, questions_for
from divid.training.distill.recipe import DataSettings, DistillRecipe
from divid.training.distill.student import Attempt, Student
from divid.training.distill.teacher import Teacher, frames_of_equal_cost
from divid.training.recipe_trainer import NAMES, RecipeTrainer
from divid.video.fingerprint import fingerprint
from divid.video.read import probe

T = TypeVar("T")

_REPORT = "report.json"
_PICTURES = (".jpg", ".jpeg", ".png", ".webp")


def distill(recipe_name: StrPath, overrides: Sequence[str]) -> dict[str, Any]:
    """Run or resume, save the model in the recipe's `output`, and return the report."""
    recipe = read_recipe(recipe_name, DistillRecipe, overrides, within="distill")
    if recipe.train.global_batch is None:
        each = recipe.train.device_batch * int(os.environ.get("WORLD_SIZE", "1"))
        recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"global_batch": each})})
    videos = _Videos(recipe.data)
    set_seed(recipe.train.seed)
    with located(recipe.where("vlm")):
        untrained, processor = from_vlm(recipe.vlm, dtype=recipe.train.dtype, **_untrained(recipe))
        student = reconfigured(untrained, distilled=True)
    del untrained
    if recipe.int8 and not misfit():
        student.use_int8()
    DistillTrainer(student, processor, recipe, videos).run()
    return read_json(as_path(recipe.output) / _REPORT)


class _Videos:
    """The footage, checked before any model loads."""

    def __init__(self, data: DataSettings) -> None:
        folder, failures = as_path(data.videos), list[str]()
        found = sorted(map(Path, video_files([folder], failures)))
        if failures:
            raise OSError(failures[0])
        self.held_out = [folder / name for name in data.held_out]
        self.train = [folder / name for name in data.train]
        self.held_out = self.held_out or [path for path in found if path not in self.train][:: 1 if self.train else 7]
        self.train = self.train or [path for path in found if path not in self.held_out]
        if both := set(self.train) & set(self.held_out):
            raise ValueError(f"{min(both)}: is named both for training and as held out")
        if not (self.train and self.held_out):
            raise ValueError(f"{folder}: distilling needs at least two videos, so that one can be held out")
        self.held_out = self.held_out[: data.held_out_takes]
        self.pictures = [] if data.pictures is None else sorted(as_path(data.pictures).iterdir())
        self.pictures = [path for path in self.pictures if path.suffix.lower() in _PICTURES]
        if data.pictures is not None and not self.pictures:
            raise ValueError(f"{data.pictures}: holds no file that ends in {', '.join(_PICTURES)}")
        for path in track([*self.train, *self.held_out, *self.pictures], "Checking the videos"):
            probe(path)


class DistillTrainer(RecipeTrainer):
    """Only the routers and the correction learn, and checkpoints hold only those. The vote is fitted to them after."""

    def __init__(
        self, model: DividForConditionalGeneration, processor: DividProcessor, recipe: DistillRecipe, videos: _Videos
    ) -> None:
        self._recipe, self._videos, self._converted, self._processor = recipe, videos, model, processor
        for name, weight in model.named_parameters():
            weight.requires_grad_(bool(TRAINED.match(name)))
            if weight.requires_grad and recipe.train.deepspeed is None:  # DeepSpeed keeps float32 copies itself.
                weight.data = weight.data.float()
        if recipe.train.gradient_checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        folder, data = as_path(recipe.output) / "lessons", recipe.data
        names = [*map(str, range(data.variants)), *(f"drill-{n}" for n in range(data.drills))]
        self._takes = [[folder / f"{take}-{name}.safetensors" for name in names] for take in range(data.takes)]
        self._held_out = [
            [folder / f"held-out-{take}-{n}.safetensors" for n in range(2)] for take in range(len(videos.held_out))
        ]
        lessons = [path for paths in self._takes for path in paths[: data.variants]]
        super().__init__(
            Student(model, processor), recipe, lessons, _collate, validates=recipe.train.validate_every > 0
        )

    def inputs(self) -> dict[str, str]:
        videos = self._videos
        footage = [[fingerprint(path) for path in part] for part in (videos.train, videos.held_out, videos.pictures)]
        return {
            "the content of data.videos": digest(footage),
            "the content of vlm": digest(checkpoint_id(self._recipe.vlm)),
        }

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        learning = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        routers, settings = [learning.pop(name) for name in list(learning) if "router.weight" in name], self.settings
        groups: list[dict[str, Any]] = [{"params": list(learning.values())}]
        groups.append({"params": routers, "lr": self._recipe.router_pace * settings.learning_rate})
        self.optimizer = torch.optim.AdamW(
            groups,
            lr=settings.learning_rate,
            betas=settings.adam_betas,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
        )
        return self.optimizer

    def prepare(self) -> None:
        """Each process makes its share of the lessons that are missing."""
        takes = [(paths, False, n) for n, paths in enumerate(self._takes)]
        takes += [(paths, True, n) for n, paths in enumerate(self._held_out)]
        if missing := [take for take in self._share(takes) if not all(path.exists() for path in take[0])]:
            model = self._converted.to(self.args.device).eval()
            teacher = Teacher(model, self._processor, self._recipe.data.answer_tokens)
            for paths, held_out, number in track(missing, "Asking the teacher"):
                self._teach(teacher, paths, held_out, number)
        self.accelerator.wait_for_everyone()

    def validate(self) -> dict[str, float]:
        model, known = self._converted, list[vote.Example]()
        own = self._share([(take, path) for take, paths in enumerate(self._takes) for path in paths])
        for take, path in track(own, "Fitting the vote"):
            with self.accelerator.autocast():
                known += vote.examples(take, lesson := Lesson.read(path), Attempt(model, self._processor, lesson))
        assert model.vote is not None
        model.vote.weight.copy_(vote.fit(self.gather(known)))
        return self._figures(model)

    def export(self, folder: Path) -> None:
        # The source's weights are taken again, in the precision that they came in.
        whole, processor = from_vlm(self._recipe.vlm, **_untrained(self._recipe))
        sources = sources_of(whole.state_dict())
        write_distilled(folder / "distilled.safetensors", self._converted.state_dict(), self._converted.config, sources)
        whole = reconfigured(whole, distilled=True)
        whole.load_state_dict(load_file(folder / "distilled.safetensors"), strict=False)
        processor.save_pretrained(folder)
        whole.save_pretrained(folder)

    def _teach(self, teacher: Teacher, paths: list[Path], held_out: bool, number: int) -> None:
        videos, reader = self._videos, self._processor.reader
        rng, pool = (
            random.Random(f"{self.settings.seed} {held_out} {number}"),
            videos.held_out if held_out else videos.train,
        )
        video = pool[number % len(pool)]
        others, pictures = [path for path in pool if path != video], reader.geometry.pictures
        base = reader.read(video) if held_out or number < len(pool) else footage.take(video, others, reader, rng)
        donors = others + videos.pictures * (not held_out) * max(len(others) // 8, 1)
        for variant, path in enumerate(paths):
            clip, inserts = base, list[Insert]()
            if variant or self._recipe.data.variants == 1:
                clip = base if held_out else footage.rearranged(base, pictures, rng)
                clip, inserts = footage.with_inserts(clip, pictures, donors, teacher.name, rng)
            if held_out or variant < self._recipe.data.variants:
                lesson = teacher.lesson(clip, questions_for(inserts, self._processor.prompts, rng), held_out=held_out)
            else:
                lesson = teacher.drill(clip, drill_questions(inserts, rng))
            lesson.write(path)
        teacher.forget()

    def _share(self, items: list[T]) -> list[T]:
        return items[self.args.process_index :: self.args.world_size]

    def _figures(self, model: DividForConditionalGeneration, *, control: bool = False) -> dict[str, float]:
        own = self._share([path for paths in self._held_out for path in paths])
        with self.accelerator.autocast():
            return report.figures(self.gather(report.outcomes(model, self._processor, own, control=control)))

    def finish(self) -> None:
        """Shift the gates, fit the vote, and write the report.

        What the temporal branch has learnt fits the training videos better than others, so it gets less weight.
        """
        model, count = self._converted, frames_of_equal_cost(self._converted)
        for layer in model.model.layers:
            layer.router.bias.data[1::2] += self._recipe.gate_shift
        before = reconfigured(model, fresh=True, distilled=False)
        figures = {
            "before": self._figures(before.use_int8() if model.in_int8 else before),
            "after": self.validate(),
            "after, with keyframes' copies in place of the other frames": self._figures(model, control=True),
            f"the source on {count} frames": report.figures(
                report.on_fewer_frames([path for paths in self._held_out for path in paths], count)
            ),
        }
        if self.is_world_process_zero():
            header = {"version": 1, "model": str(self.folder.path), "videos": len(self._held_out)}
            write_json(self.folder.path / _REPORT, header | {"figures": figures})

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        """Trainer loads this leniently, so the frozen weights need not be in it."""
        learning = {name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad}
        (folder := Path(output_dir or self.folder.staging)).mkdir(parents=True, exist_ok=True)
        save_file({name: weight.cpu().clone() for name, weight in learning.items()}, folder / "model.safetensors")

    def _issue_warnings_after_load(self, load_result: object) -> None:
        """The frozen weights are missing on purpose."""


def _untrained(recipe: DistillRecipe) -> dict[str, Any]:
    return recipe.model | {"distilled": False}


def _collate(paths: list[Path]) -> dict[str, Any]:
    return {"lessons": [Lesson.read(path) for path in paths], NAMES: list(map(str, paths))}
