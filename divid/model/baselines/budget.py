"""What Table 16's methods share: each gives the language model a share of Full's tokens, its `budget`."""

from typing import ClassVar

from divid.model.batch import Sequence
from divid.model.config import DividConfig
from divid.model.geometry import Geometry
from divid.model.methods import Method
from divid.model.tower import TowerKind

_USUAL = 1 / 4  # The share that AIM's authors use, and that of Divid's temporal branch in the paper.


class Budgeted(Method):
    """A method that keeps `share` of the frames or of their tokens."""

    takes: ClassVar[tuple[str, ...]] = ("budget",)
    resets = ("selection", "contextual_keyframes", "shortlist")
    trains: ClassVar[bool] = False

    @property
    def share(self) -> float:
        return _USUAL if self.config.budget is None else self.config.budget

    def check_call(self, sequences: list[Sequence], *, learning: bool) -> None:
        if learning and not self.trains:
            name = self.config.framework
            raise ValueError(
                f"framework {name!r} is a method for inference, and its paper does not train it; "
                f"train with framework 'full', then load the result with framework {name!r}"
            )


class Merging(Budgeted):
    """A method that merges each frame's tokens."""

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        super().__init__(config, kind)
        if kind.geometry is not Geometry:
            raise ValueError(
                f"framework {config.framework!r} merges a frame's tokens, and each of Qwen-VL's has a position of its "
                "own in the frame; use 'aks', or a backbone with square frames"
            )

    def tokens_per_frame(self) -> int:
        return max(round(self.share * self.config.keyframe_grid**2), 1)
