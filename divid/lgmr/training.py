"""`divid lgmr train`, and what its recipe may say."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt, create_model, model_validator
from torch.utils.data import StackDataset
from transformers import set_seed

from divid.lgmr.config import LGMRConfig
from divid.lgmr.dataset import Examples, Sources
from divid.lgmr.evaluation import ground_all, metrics
from divid.lgmr.extraction import DEFAULT_TEXT_ENCODER, DEFAULT_VIDEO_ENCODER, Extractor, TextExtractor, VideoExtractor
from divid.lgmr.features import Example, collate
from divid.lgmr.grounder import Grounder
from divid.lgmr.modeling import LGMR
from divid.lgmr.synopses import Synopsis, read_synopses, with_durations, without_empty_spans
from divid.progress import track
from divid.recipes.reading import read_recipe
from divid.recipes.schema import PathText, Section, as_list
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath
from divid.training.recipe_trainer import NAMES, RecipeTrainer
from divid.training.settings import TrainingRecipe, TrainSettings

_CONFIG_FIELDS: dict[str, Any] = {
    name: (kind, getattr(LGMRConfig, name))
    for name, kind in LGMRConfig.__annotations__.items()
    if name != "format_version"
}
_ConfigSection: Any = create_model("_ConfigSection", __base__=Section, **_CONFIG_FIELDS)


class ModelSettings(_ConfigSection):
    """The settings of `LGMRConfig`. Widths that are not given are those of the first video's features."""

    video_widths: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = ()
    text_width: PositiveInt | None = None
    video_encoder: PathText | None = None
    text_encoder: PathText | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        LGMRConfig(**self.model_dump(exclude={"video_widths", "text_width"}))
        return self


class DataSettings(Section):
    """The annotations, and the folders of features. What has no folder is extracted from the raw video or text."""

    train: PathText
    validation: PathText | None = None
    format: Literal["samples", "synopground", "activitynet_captions"] = "samples"
    videos: PathText | None = None
    video_features: Annotated[tuple[PathText, ...], BeforeValidator(as_list)] = ()
    text_features: PathText | None = None
    cache: PathText | None = None


class LGMRTrainSettings(TrainSettings):
    """The supplement gives no optimiser settings; these are usual for a DETR of this size."""

    epochs: PositiveFloat = 50
    global_batch: PositiveInt = 16
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 1e-4


class LGMRRecipe(TrainingRecipe):
    """A whole run."""

    data: DataSettings
    model: ModelSettings = ModelSettings()
    train: LGMRTrainSettings = LGMRTrainSettings()


class LGMRTrainer(RecipeTrainer):
    """Validates by the supplement's metrics."""

    def __init__(self, model: LGMR, recipe: LGMRRecipe, examples: Examples, held_out: Examples | None) -> None:
        self.examples, self.held_out = examples, held_out
        named: Any = StackDataset(examples, [synopsis.where for synopsis in examples.synopses])  # type: ignore[arg-type]
        super().__init__(model, recipe, named, _collate_named, validates=held_out is not None)

    def inputs(self) -> dict[str, str]:
        synopses = self.examples.synopses
        rows = [(s.name, [(p.id, p.text, p.spans) for p in s.paragraphs], s.duration, s.start, s.end) for s in synopses]
        return {"the content of data.train": digest(rows)}

    def own_share(self, examples: Examples) -> range:
        """The examples that are this process's to work on."""
        return range(self.args.process_index, len(examples), self.args.world_size)

    def validate(self) -> dict[str, float]:
        assert self.held_out is not None
        grounder = Grounder(self.accelerator.unwrap_model(self.model))
        results = ground_all(grounder, self.held_out, self.own_share(self.held_out))
        found = [pair for paragraphs, grounding in results for pair in zip(paragraphs, grounding.spans, strict=True)]
        return metrics(self.gather(found))


def train(path: StrPath, overrides: Sequence[str]) -> dict[str, float]:
    """Train or resume, and save the model in the recipe's `output`. Returns the last figures."""
    recipe = read_recipe(path, LGMRRecipe, overrides, within="lgmr")
    data = recipe.data

    def read(file: str) -> list[Synopsis]:
        return with_durations(read_synopses(file, data.format, data.videos), measure_all=not data.video_features)

    synopses = without_empty_spans(read(data.train))
    if not synopses:
        raise ValueError(f"{data.train}: no span is left to train on")
    unseen = None if data.validation is None else read(data.validation)
    sources = _open_sources(recipe)
    video_widths, text_width = Examples(synopses, sources).widths()
    sources = replace(sources, video_widths=video_widths, text_width=text_width)
    examples, held_out = Examples(synopses, sources), None if unseen is None else Examples(unseen, sources)

    found: dict[str, Any] = {"video_widths": video_widths, "text_width": text_width}
    encoders = {key: s.encoder for key, s in vars(sources).items() if isinstance(s, Extractor)}
    for key, encoder in encoders.items():  # The model must find a folder from any other folder.
        found[f"{key}_encoder"] = str(Path(encoder.name).absolute()) if Path(encoder.name).is_dir() else encoder.name

    set_seed(recipe.train.seed)
    model = LGMR(LGMRConfig(**(recipe.model.model_dump() | found)))
    if recipe.train.gradient_checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    trainer = LGMRTrainer(model, recipe, examples, held_out)
    # Extract or check everything now, so that a bad file stops the run before its first step.
    for part in filter(None, (examples, held_out)):
        for index in track(trainer.own_share(part), "Preparing features"):
            part[index]
    for encoder in encoders.values():
        encoder.release()
    return trainer.run()


def _collate_named(items: Sequence[tuple[Example, str]]) -> dict[str, Any]:
    examples, names = zip(*items, strict=True)
    return {**collate(examples), NAMES: list(names)}


def _open_sources(recipe: LGMRRecipe) -> Sources:
    data, model = recipe.data, recipe.model
    for kind in ("video", "text"):
        if getattr(data, f"{kind}_features") and getattr(model, f"{kind}_encoder"):
            where = recipe.where(f"model.{kind}_encoder")
            raise ValueError(f"{where}: give model.{kind}_encoder or data.{kind}_features, not both")
    device = torch.device("cpu" if recipe.train.on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    return Sources(
        video=data.video_features or VideoExtractor(model.video_encoder or DEFAULT_VIDEO_ENCODER, device, data.cache),
        text=data.text_features or TextExtractor(model.text_encoder or DEFAULT_TEXT_ENCODER, device, data.cache),
        steps_per_second=model.steps_per_second,
        video_widths=model.video_widths or None,
        text_width=model.text_width,
    )
