"""Everything that defines a Divid model."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from divid.model.backbones import check_tower, keeps_aspect
from divid.model.backbones.language import check_language_model
from divid.storage.versions import check_version

_FORMAT_VERSION = 3
SINCE_VERSION_2 = ("contextual_keyframes", "shortlist", "int8_tower", "change_threshold")
BUDGETED = ("aks", "tome", "aim")
"""The frameworks that have a `budget`."""
_METHOD_DEFAULTS = {"selection": "top_k", "router": "soft", "fusion": "attention", "fusion_every": 1, "branch_lora": 0}

SELECTIONS: dict[str, Any] = {}
"""The rules that `selection` may name. `register_selection` fills it."""


class DividConfig(PreTrainedConfig):
    """The configuration of `DividForConditionalGeneration`. The defaults are the paper's.

    Args:
        text_config: The language model's: Qwen2, Qwen3 or Llama.
        vision_config: The tower's: SigLIP, CLIP, BLIP-2's EVA-CLIP, SmolVLM's or Qwen-VL's.
        num_frames: How many frames are read from a video.
        num_keyframes: How many of them each layer sees in high resolution (k).
        temporal_grid: A frame is this many rows squared in the temporal branch.
        keyframe_grid: A keyframe is this many rows squared.
        contextual_keyframes: Whether a keyframe's K and V come from its own pass through the LLM, and not a projector.
        shortlist: How many frames a question may see in full, at least k; the rest are seen coarsely. 0 is every frame.
        coarse_size: The side, in pixels, of a frame that is seen coarsely; 0 is about half the tower's own.
        int8_tower: Whether a tower that is not learning multiplies in int8 on a CPU.
        change_threshold: A frame is not encoded again if no 4 x 4 pixels have changed by more, on average, of 255.
            0 encodes every frame.
        keyframe_memory_mb: The most that an encoded video keeps of projected keyframes, for further questions.
        spatial_gate: The spatial branch's weight before training.
        writes_timestamps: Whether the model was trained to write spans. `ground` uses frame scores if not.
        frame_token_id: The token that stands for a frame's rows, inside the video range only.
        image_mean: What the tower expects to be subtracted from each channel, in [0, 1].
        image_std: What each channel is then divided by.
        tower_final_norm: Whether the tower's last norm is applied to its patches.
        pixel_shuffle: This many patches squared are joined into one before pooling, as in SmolVLM.
        pooling: "average" pools to the keyframe grid before the connector; "bilinear" resizes after it.
        connector: "mlp" or "linear".
        video_end_row: Whether one learned row follows the last frame, as in LLaVA-OneVision.
        framework: "divid", "literal" (as the paper writes it), or a rival: "full", "slow_fast", "aks", "tome", "aim".
        budget: The share of the frames that AKS keeps, or of a frame's rows that ToMe and AIM do. None is a quarter.
        prune_layers: AIM's last layer to see all those rows, and its first to see none, from 1. None is its paper's.
        selection: "top_k", "uniform", "weighted", "segment", "importance", "debiased", or a registered rule.
        router: "soft", "scalar" or "add".
        fusion: Where the branches meet: "attention", "head", "ffn" or "output".
        fusion_every: They meet after attention in every so many layers.
        branch_lora: The rank of each branch's own LoRA on Q, K, V and O; 0 shares them.
        neutral_ids: The tokens of the neutral question, for "debiased". Loading sets them from the processor.
    """

    model_type = "divid"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig, "vision_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]

    text_config: Any = None
    vision_config: Any = None
    num_frames: int = 128
    num_keyframes: int = 32
    temporal_grid: int = 4
    keyframe_grid: int = 8
    spatial_gate: float = 0.5
    writes_timestamps: bool = False
    frame_token_id: int = 0
    image_mean: tuple[float, ...] | list[float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, ...] | list[float] = (0.26862954, 0.26130258, 0.27577711)
    tower_final_norm: bool = True
    pixel_shuffle: int = 1
    pooling: str = "average"
    connector: str = "mlp"
    video_end_row: bool = False
    framework: str = "divid"
    selection: str = "top_k"
    router: str = "soft"
    fusion: str = "attention"
    fusion_every: int = 1
    branch_lora: int = 0
    neutral_ids: list[int] | None = None
    tie_word_embeddings: bool = False
    format_version: int = 1  # It rises only for a model that an older Divid would misread.
    contextual_keyframes: bool = False
    shortlist: int = 0
    coarse_size: int = 0
    int8_tower: bool = False
    change_threshold: float = 0.0
    keyframe_memory_mb: int = 1024
    budget: float | None = None
    prune_layers: list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if (kind := kwargs.get("model_type", self.model_type)) != self.model_type:
            raise ValueError(f"this is a {kind!r} model; convert it with divid.model.from_vlm or from_backbones")
        check_version(self.format_version, _FORMAT_VERSION, "model")
        self.text_config = _sub_config(self.text_config, "qwen2")
        self.vision_config = _sub_config(self.vision_config, "blip_2_vision_model")
        self.image_mean, self.image_std = list(self.image_mean), list(self.image_std)
        self.tie_word_embeddings = bool(self.tie_word_embeddings or self.text_config.tie_word_embeddings)
        super().__post_init__(**kwargs)
        self._check()

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "_matched"}  # its processor

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Nothing: a saved model imports the installed library."""

    @property
    def _tower_grid(self) -> int:
        return self.vision_config.image_size // self.vision_config.patch_size // self.pixel_shuffle

    @property
    def _pixels_a_row(self) -> int:
        return self.vision_config.patch_size * self.pixel_shuffle

    @property
    def _coarse_size(self) -> int:
        return self.coarse_size or max(-(-self._tower_grid // 2), self.temporal_grid) * self._pixels_a_row

    def _check(self) -> None:
        """Refuse what makes no sense. The model calls this again, since `from_pretrained` sets overrides later."""
        check_language_model(self.text_config)
        check_tower(self.vision_config)
        for name in ("num_frames", "num_keyframes", "temporal_grid", "keyframe_grid", "pixel_shuffle", "fusion_every"):
            _check_integer(name, getattr(self, name), 1)
        for name in ("branch_lora", "shortlist", "coarse_size", "keyframe_memory_mb"):
            _check_integer(name, getattr(self, name), 0)
        _check_choice("pooling", self.pooling, ("average", "bilinear"))
        _check_choice("connector", self.connector, ("mlp", "linear"))
        _check_choice("framework", self.framework, ("divid", "full", "slow_fast", "literal", *BUDGETED))
        _check_choice("selection", self.selection, SELECTIONS)
        _check_choice("router", self.router, ("soft", "scalar", "add"))
        _check_choice("fusion", self.fusion, ("attention", "head", "ffn", "output"))
        if not 0 < self.spatial_gate < 1:
            raise ValueError(f"spatial_gate is {self.spatial_gate}; it must lie between 0 and 1")
        if keeps_aspect(self.vision_config):  # Such a tower has no size of its own: this bounds a frame's area.
            self.vision_config.image_size = self.keyframe_grid * self._pixels_a_row
        if self.vision_config.image_size // self.vision_config.patch_size % self.pixel_shuffle:
            raise ValueError(f"pixel_shuffle is {self.pixel_shuffle}; it must divide the side of the tower's grid")
        if not self.temporal_grid <= self.keyframe_grid <= self._tower_grid:
            raise ValueError(
                f"temporal_grid ({self.temporal_grid}) must be at most keyframe_grid ({self.keyframe_grid}), "
                f"and that at most the tower's grid ({self._tower_grid})"
            )
        self._check_combination()
        self._check_budget()
        self._check_savings()
        if any(getattr(self, name) for name in SINCE_VERSION_2):
            self.format_version = 2
        if keeps_aspect(self.vision_config):
            self.format_version = 3

    def _check_budget(self) -> None:
        if self.budget is not None and self.framework not in BUDGETED:
            raise ValueError(f"budget is a setting of frameworks {', '.join(BUDGETED)}, not of {self.framework!r}")
        if self.budget is not None and not (type(self.budget) in (int, float) and 0 < self.budget <= 1):
            raise ValueError(f"budget is {self.budget!r}; it must be a share over 0 and at most 1")
        if self.framework in ("tome", "aim") and keeps_aspect(self.vision_config):
            raise ValueError(
                f"framework {self.framework!r} merges a frame's rows, and each of Qwen-VL's has a position of its own "
                "in the frame; use 'aks', or a backbone with square frames"
            )
        if (layers := self.prune_layers) is not None:
            if self.framework != "aim":
                raise ValueError(f"prune_layers is a setting of framework 'aim', not of {self.framework!r}")
            depth = self.text_config.num_hidden_layers
            two = isinstance(layers, list | tuple) and [*map(type, layers)] == [int, int]
            if not (two and 1 <= layers[0] < layers[1] <= depth + 1):
                raise ValueError(f"prune_layers is {layers!r}; it must be two rising numbers from 1 to {depth + 1}")

    def _check_savings(self) -> None:
        for name in ("contextual_keyframes", "int8_tower"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {getattr(self, name)!r}; it must be true or false")
        if not (isinstance(self.change_threshold, int | float) and 0 <= self.change_threshold < 255):
            raise ValueError(f"change_threshold is {self.change_threshold!r}; it must be at least 0 and under 255")
        side, rest = divmod(self._coarse_size, self._pixels_a_row)
        if rest or not self.temporal_grid <= side <= self._tower_grid:
            raise ValueError(
                f"coarse_size is {self.coarse_size}; it must be {self._pixels_a_row} pixels times a number from "
                f"temporal_grid ({self.temporal_grid}) to the tower's grid ({self._tower_grid})"
            )
        self.shortlist = self.shortlist and max(self.shortlist, self.num_keyframes)
        if self.shortlist and (obstacle := needs_every_frame(vars(self))):
            raise ValueError(f"{obstacle} needs every frame in full; set shortlist to 0")

    def _check_combination(self) -> None:
        changed = [name for name, default in _METHOD_DEFAULTS.items() if getattr(self, name) != default]
        changed += ["contextual_keyframes"] if self.contextual_keyframes else []
        changed += ["shortlist"] if self.shortlist and self.framework != "slow_fast" else []
        if self.framework != "divid" and changed:
            raise ValueError(f"{changed[0]} is a setting of framework 'divid', not of {self.framework!r}")
        if self.fusion_every > 1 and self.fusion != "attention":
            raise ValueError(f"fusion_every needs fusion 'attention', not {self.fusion!r}")
        if self.fusion_every > self.text_config.num_hidden_layers:
            raise ValueError(
                f"fusion_every is {self.fusion_every}, over the {self.text_config.num_hidden_layers} layers"
            )
        if self.fusion == "head" and (self.router != "soft" or self.branch_lora):
            raise ValueError(
                "fusion 'head' is a soft gate a head before one shared o_proj; leave router and branch_lora"
            )
        if self.router == "add" and (self.fusion != "attention" or self.fusion_every > 1):
            raise ValueError("router 'add' would double the residual stream; it needs fusion after every attention")


def needs_every_frame(settings: Mapping[str, Any]) -> str | None:
    """Which of these settings, if any, rules out a shortlist."""
    if settings.get("selection") == "weighted":
        return "selection 'weighted'"
    two_streams = {
        "fusion": settings.get("fusion") in ("ffn", "output"),
        "fusion_every": settings.get("fusion_every", 1) != 1,
        "branch_lora": settings.get("branch_lora", 0) != 0,
    }
    return next((f"{name} {settings[name]!r}" for name, given in two_streams.items() if given), None)


def setting_names() -> list[str]:
    """The fields that are Divid's own, and not those of every transformers config."""
    inherited = {item.name for item in fields(PreTrainedConfig)}
    return [item.name for item in fields(DividConfig) if item.name not in inherited]


def _sub_config(given: Any, default_type: str) -> Any:
    if given is None or isinstance(given, dict):
        settings = dict(given or {})
        return AutoConfig.for_model(settings.pop("model_type", default_type), **settings)
    return given


def _check_integer(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}; it must be an integer of at least {least}")


def _check_choice(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(choices)}")
