"""The trainer that a recipe asks for."""

from collections.abc import Sequence

from divid.storage.files import StrPath
from divid.training.job import Job
from divid.training.trainer import SupervisedTrainer


def trainer_for(job: Job) -> SupervisedTrainer:
    """Only GRPO imports TRL."""
    if job.recipe.grpo is None:
        return SupervisedTrainer(job)
    from divid.training.grpo_trainer import GRPORecipeTrainer

    return GRPORecipeTrainer(job)


def train(recipe: StrPath, overrides: Sequence[str] = ()) -> dict[str, float]:
    """Do what `divid train` does: train or resume, and save the model in the recipe's `output`.

    Args:
        recipe: A YAML file, or the name of a recipe that comes with Divid.
        overrides: Each is `section.key=value`.

    Returns:
        The last value of each figure in the log, such as `loss` and `eval_mIoU`.
    """
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list, such as [{overrides!r}]")
    return trainer_for(Job(recipe, overrides)).run()
