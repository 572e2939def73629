"""What a recipe for Divid may say."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    create_model,
    model_validator,
)

from divid.data.prompts import Prompts
from divid.data.samples import Task
from divid.model.config import DividConfig
from divid.recipes.schema import PathText, Section, as_list
from divid.training.settings import Share, TrainingRecipe

_NOT_SETTINGS = ("sub_configs", "keys_to_ignore_at_inference", "neutral_ids", "format_version")
_CONFIG_FIELDS: dict[str, Any] = {
    name: ((dict[str, Any] if kind is Any else kind) | None, None)
    for name, kind in DividConfig.__annotations__.items()
    if name not in _NOT_SETTINGS
}
_PROMPT_FIELDS: dict[str, Any] = dict.fromkeys(Prompts.__annotations__, (str | None, None))

# Made from their sources, so that a new setting or prompt is a key of recipes at once.
_ConfigSection: Any = create_model("ConfigSection", __base__=Section, **_CONFIG_FIELDS)
_PromptSection: Any = create_model("PromptSection", __base__=Section, **_PROMPT_FIELDS)


class ModelSection(_ConfigSection):
    """Where the model comes from, and any setting of `DividConfig`. What is left out stays as it is there."""

    name: PathText | None = None
    llm: PathText | None = None
    vision: PathText | None = None
    random_weights: bool = False
    prompts: _PromptSection = _PromptSection()

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.llm is None) != (self.vision is None) or (self.llm and self.name):
            raise ValueError("give either name, or both llm and vision")
        if (self.text_config or self.vision_config) and not self.random_weights:
            raise ValueError("text_config and vision_config describe the weights, so they need random_weights: true")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(_CONFIG_FIELDS), exclude_none=True)


class TuneSection(Section):
    """Which parts learn."""

    tower: bool = False
    connector: bool = True
    projectors: bool = True
    routers: bool = True
    llm: bool = True
    lora: NonNegativeInt = 0  # the rank of a LoRA that learns in place of the LLM's own weights
    lora_alpha: PositiveFloat | None = None  # by default twice the rank
    lora_dropout: Share = 0

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.lora and not self.llm:
            raise ValueError("lora is how the LLM learns, so it needs llm: true")
        return self


class Source(Section):
    """One file of samples in a mixture."""

    file: PathText
    root: PathText | None = None
    task: Task | None = None
    repeat: Annotated[float, Field(gt=0, le=1000)] = 1

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"file": given} if isinstance(given, str) else given


class DataSection(Section):
    """What to learn from."""

    train: Annotated[tuple[Source, ...], BeforeValidator(as_list), Field(min_length=1)]
    validation: Source | None = None
    samples_per_video: PositiveInt = 8
    max_length: PositiveInt = 8192
    grow_max_length: bool = False  # by the tokens that a baseline adds to a video
    max_bad_samples: NonNegativeInt | None = 0  # None for any number
    cache: Annotated[bool | PathText, Field(union_mode="left_to_right")] = True  # or a folder other than the default
    cache_gb: PositiveFloat | None = 50

    @model_validator(mode="before")
    @classmethod
    def _from_release_0_1(cls, given: Any) -> Any:
        """Its recipes, and the copy in each run's folder, say `skip_bad: true` for `max_bad_samples: null`."""
        if isinstance(given, dict) and "skip_bad" in given:
            given = dict(given)
            if TypeAdapter(bool).validate_python(given.pop("skip_bad")):
                given["max_bad_samples"] = None
        return given

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        if self.validation is not None and self.validation.repeat != 1:
            raise ValueError("validation takes no repeat")
        return self


class GRPOSection(Section):
    """Learning from the rewards of the model's own answers, in place of the samples' answers."""

    rewards: dict[str, float] = Field(default_factory=lambda: {"iou": 1.0, "format": 0.1})  # each with its weight
    generations: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: PositiveInt = 64
    temperature: PositiveFloat = 1
    beta: NonNegativeFloat = 0  # the weight of the KL divergence from the model that the run starts with
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if not any(self.rewards.values()):
            raise ValueError("no reward has a weight; give one, as in rewards: {iou: 1}")
        return self


class DividRecipe(TrainingRecipe):
    """A whole recipe for `divid train`."""

    imports: Annotated[tuple[PathText, ...], BeforeValidator(as_list)] = ()
    model: ModelSection = ModelSection()
    tune: TuneSection = TuneSection()
    data: DataSection
    grpo: GRPOSection | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_sample_an_item(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("grpo") is not None and isinstance(given.get("data"), dict):
            return given | {"data": {"samples_per_video": 1} | given["data"]}
        return given
