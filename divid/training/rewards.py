"""The rewards that a recipe names."""

from collections.abc import Callable
from typing import Any

from divid.data.prompts import Prompts
from divid.data.values import choose
from divid.storage.versions import located
from divid.training.model import import_code
from divid.training.recipe import DividRecipe
from divid.training.trl.rewards import format_reward, iou_reward
from divid.training.validation import SPAN_TASKS

Reward = Callable[..., Any]

_SHIPPED: dict[str, Callable[[Prompts], Reward]] = {"iou": lambda prompts: iou_reward, "format": format_reward}


def find_rewards(recipe: DividRecipe, tasks: set[str]) -> dict[str, Callable[[Prompts], Reward]]:
    """For each reward with a weight, what makes it from the model's wording. Some reward must fit each of `tasks`."""
    assert recipe.grpo is not None
    where = recipe.where("grpo.rewards")
    found = {name: _find(name, where) for name, weight in recipe.grpo.rewards.items() if weight}
    if all(":" not in name for name in found) and (others := sorted(tasks - set(SPAN_TASKS))):
        raise ValueError(
            f"{recipe.where('data.train')}: it has {others[0]} samples, and the rewards {' and '.join(found)} judge "
            "spans alone; leave those out, recast them with `task: grounding`, or add a reward of your own"
        )
    return found


def _find(name: str, where: str) -> Callable[[Prompts], Reward]:
    home, colon, function = name.rpartition(":")
    if not colon:
        try:
            return _SHIPPED[choose(name, _SHIPPED, "reward")]
        except ValueError as error:
            raise ValueError(f"{where}: {error}; one of your own is named FILE.py:FUNCTION") from None
    reward = getattr(import_code(home, where), function, None)
    with located(where):
        if not callable(reward):
            raise ValueError(f"{home} has no function {function!r}")
    return lambda prompts: reward
