"""What a recipe for `divid distill` may say."""

from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from divid.recipes.schema import PathText, Section, as_list
from divid.training.settings import Share, TrainingRecipe, TrainSettings

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class DataSettings(Section):
    """The footage, and how many lessons are made from it. Names are relative to the folder `videos`."""

    videos: PathText
    pictures: PathText | None = None
    train: Names = ()  # by default all that are not held out
    held_out: Names = ()  # by default every seventh
    takes: PositiveInt = 60  # windows of the training videos, each under a camera of its own
    variants: PositiveInt = 2  # lessons from each take, which share its frames' work in the tower
    drills: NonNegativeInt = 4  # further variants for the vote alone, which need no teacher
    held_out_takes: PositiveInt = 8
    answer_tokens: PositiveInt = 24


class DistillTrainSettings(TrainSettings):
    """An item is one lesson: a clip with about ten questions."""

    epochs: PositiveFloat = 2
    global_batch: PositiveInt | None = None  # type: ignore[assignment]  # by default one for each process
    learning_rate: PositiveFloat = 1e-3
    adam_betas: tuple[Share, Share] = (0.9, 0.98)
    workers: NonNegativeInt = 0
    save_every: NonNegativeInt = 50
    validate_every: NonNegativeInt = 0


class DistillRecipe(TrainingRecipe):
    """A whole run. `model` holds settings of the conversion, as `divid.load` takes them."""

    vlm: PathText
    data: DataSettings
    model: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    router_pace: PositiveFloat = 3  # times the learning rate: a router's input is small, so its weights must go further
    gate_shift: float = 0.7  # added to each router's logit of the spatial branch after training
    int8: bool = True  # whether, on a CPU, the passes that need no gradient multiply in int8
    train: DistillTrainSettings = DistillTrainSettings()
