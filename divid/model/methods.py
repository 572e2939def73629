"""A method is the way in which the language model sees a video: Divid, or one of the `baselines`.

The config names one. It is picked when the model is built, and the rest of the code asks it what it needs to know.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from divid.model.batch import Sequence
from divid.model.block import PackedLayer
from divid.model.config import LONGEST_JOINT_SHORTLIST, DividConfig, check_choice
from divid.model.geometry import FrameTokens
from divid.model.layer import DividLayer, SoftRouter
from divid.model.packing import PackingRules
from divid.model.tower import Tower, TowerKind
from divid.model.variants import SELECTIONS

PROJECTED_GATE = 0.1
"""An untrained layer cannot use projected keyframes, so with those a low gate keeps a converted VLM's habits."""
KEYFRAMES = 8
"""A converted VLM's k, unless its shortlist is shorter."""

_DIVID_SETTINGS = (
    "selection",
    "router",
    "fusion",
    "fusion_every",
    "branch_lora",
    "contextual_keyframes",
    "joint_keyframes",
    "filler_frames",
    "distilled",
    "shortlist",
)
_METHOD_SETTINGS = (*_DIVID_SETTINGS, "budget", "prune_layers")


class Method:
    """Plain causal attention over every frame in full, which the paper calls Full. Subclasses say where they differ."""

    takes: ClassVar[tuple[str, ...]] = ()  # the settings that it accepts, of those that not every method has
    # The settings that it does not take over from a model that was saved or converted with another method.
    resets: ClassVar[tuple[str, ...]] = (
        "selection",
        "contextual_keyframes",
        "shortlist",
        "int8_tower",
        "change_threshold",
    )
    chooses_frames: ClassVar[bool] = False  # whether it reads other frames of the video for each question
    can_be_captured: ClassVar[bool] = True  # whether its decode step reads tensors alone, as a CUDA graph needs

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        self.config, self.kind = config, kind
        for name in _METHOD_SETTINGS:
            if name not in self.takes and getattr(config, name) != getattr(DividConfig, name):
                raise ValueError(f"{name} is not a setting of framework {config.framework!r}")

    @classmethod
    def conversion_settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """What makes a pretrained VLM answer as it did, only faster, for a user who has `given` some settings."""
        savings = {"int8_tower": True, "change_threshold": 12.0}
        return {"num_frames": 32, "num_keyframes": KEYFRAMES, "spatial_gate": PROJECTED_GATE, **savings}

    @property
    def votes(self) -> bool:
        """Whether a question first votes for a shortlist of frames to see in full."""
        return False

    @property
    def keeps_projections(self) -> bool:
        """Whether an encoded video should keep projected keyframes for further questions."""
        return False

    def tokens_per_frame(self) -> int:
        return self.config.keyframe_grid**2

    def frames_read(self) -> int:
        """How many frames reach the language model, at most."""
        return -(-self.config.num_frames // self.kind.geometry.of(self.config).pictures)

    def frame_tokens(self) -> FrameTokens:
        return FrameTokens(per_frame=self.tokens_per_frame(), end_rows=int(self.config.video_end_row))

    def packing_rules(self) -> PackingRules:
        return PackingRules(config=self.config, frame_tokens=self.frame_tokens())

    def make_vision(self) -> tuple[Tower, nn.Module]:
        """The tower and its connector."""
        return (tower := self.kind.tower(self.config, self.kind)), tower.make_connector()

    def make_layer(self, index: int) -> PackedLayer:
        return PackedLayer(self.config, index)

    def check_call(self, sequences: list[Sequence], *, learning: bool) -> None:
        """Refuse a call that the method cannot serve."""


class Divid(Method):
    """Every frame in low resolution and, in each layer, k keyframes in high resolution."""

    takes: ClassVar[tuple[str, ...]] = _DIVID_SETTINGS
    resets: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        super().__init__(config, kind)
        check_choice("selection", config.selection, SELECTIONS)
        self.selection = SELECTIONS[config.selection]
        if config.shortlist and (obstacle := self.needs_every_frame(config.settings())):
            raise ValueError(f"{obstacle} needs every frame in full; set shortlist to 0")
        fits = 0 < config.shortlist <= LONGEST_JOINT_SHORTLIST - config.filler_frames
        if config.joint_keyframes and not (config.contextual_keyframes and fits):
            raise ValueError(
                f"joint_keyframes needs contextual_keyframes, and a shortlist of 1 to {LONGEST_JOINT_SHORTLIST} with "
                "its filler_frames"
            )
        if (config.distilled or config.filler_frames) and not config.joint_keyframes:
            raise ValueError("distilled and filler_frames need joint_keyframes")

    @classmethod
    def conversion_settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        gate = {"spatial_gate": 0.8} if given.get("contextual_keyframes", True) else {}
        # Untrained attention favours frames by their place alone, hence the debiased selection.
        own = {"selection": "debiased", "contextual_keyframes": True, "joint_keyframes": True, "shortlist": 4}
        return super().conversion_settings(given) | own | gate

    @staticmethod
    def needs_every_frame(settings: Mapping[str, Any]) -> str | None:
        """Which of these settings, if any, rules out a shortlist."""
        rule = SELECTIONS.get(settings.get("selection", ""))
        obstacles = {
            "selection": rule is not None and rule.needs_every_frame,
            "fusion": settings.get("fusion") in ("ffn", "output"),
            "fusion_every": settings.get("fusion_every", 1) != 1,
            "branch_lora": settings.get("branch_lora", 0) != 0,
        }
        return next((f"{name} {settings[name]!r}" for name, applies in obstacles.items() if applies), None)

    @property
    def votes(self) -> bool:
        return self.config.shortlist > 0

    @property
    def keeps_projections(self) -> bool:
        return not self.config.contextual_keyframes

    def tokens_per_frame(self) -> int:
        return self.config.temporal_grid**2

    def packing_rules(self) -> PackingRules:
        config = self.config
        # With a shortlist, the neutral question is asked in the pass that votes.
        neutral = neutral_question(config) if self.selection.needs_neutral_question and not self.votes else ()
        return PackingRules(
            config=config, frame_tokens=self.frame_tokens(), top_k=config.num_keyframes, neutral=neutral, coarse=True
        )

    def make_layer(self, index: int) -> PackedLayer:
        selection = self.selection(self.config.num_keyframes, index)
        return self.layer_class()(self.config, index, selection, self.make_router())

    def layer_class(self) -> type[DividLayer]:
        return DividLayer

    def make_router(self) -> nn.Module:
        return SoftRouter(self.config.text_config.hidden_size, 2)


def neutral_question(config: DividConfig) -> list[int]:
    """The tokens of the question that others' attention is compared with."""
    if not config.neutral_ids:
        raise ValueError(
            "a shortlist and selection 'debiased' need neutral_ids; build the config with **processor.prompt_settings()"
        )
    return config.neutral_ids
