"""Everything that defines a Divid model."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from divid.hub.auto import MODEL_AUTO_MAP
from divid.storage.versions import check_version

_FORMAT_VERSION = 4
LONGEST_JOINT_SHORTLIST = 64
PROMPT_SETTINGS = ("neutral_ids", "frame_end_ids", "frame_count_ids")


class DividConfig(PreTrainedConfig):
    """The configuration of `DividForConditionalGeneration`. The defaults are the paper's.

    Each value is checked here. Whether they go together is checked by the method and the tower that they ask for.

    Args:
        text_config: The language model's: Qwen2, Qwen3 or Llama.
        vision_config: The tower's: SigLIP, CLIP, BLIP-2's EVA-CLIP, SmolVLM's or Qwen-VL's.
        num_frames: How many frames are read from a video.
        num_keyframes: How many of them each layer sees in high resolution (k).
        temporal_grid: The side of a frame's grid of tokens in the temporal branch.
        keyframe_grid: The side of a keyframe's grid of tokens.
        contextual_keyframes: Whether a keyframe's K and V come from its own pass through the LLM, and not a projector.
        joint_keyframes: Whether the shortlist makes that pass together, as the source model's prompt for those frames.
        filler_frames: How many other frames join it in that pass, each as a copy of a keyframe beside it.
        distilled: Whether the model has what `divid distill` trains beside the routers: a correction of the coarse
            tokens, and a learned vote. Conversion sets it where Divid ships trained weights for the source.
        shortlist: How many frames a question may see in full, at least k; the rest are seen coarsely. 0 is every frame.
        coarse_size: The side, in pixels, of a frame that is seen coarsely; 0 is about half the tower's own.
        int8_tower: Whether a tower that is not learning multiplies in int8 on a CPU.
        change_threshold: A frame is not encoded again if it has changed by noise alone, and no 4 x 4 pixels have
            changed by more than this, on average, of 255. 0 encodes every frame.
        keyframe_memory_mb: The most that an encoded video keeps of projected keyframes, for further questions.
        spatial_gate: The spatial branch's weight before training.
        writes_timestamps: Whether the model was trained to write spans. `ground` uses frame scores if not.
        frame_token_id: The token that stands for a frame's tokens, inside the video range only.
        image_mean: What the tower expects to be subtracted from each channel, in [0, 1].
        image_std: What each channel is then divided by.
        tower_final_norm: Whether the tower's last norm is applied to its patches.
        pixel_shuffle: This many patches squared are joined into one before pooling, as in SmolVLM.
        pooling: "average" pools to the keyframe grid before the connector; "bilinear" resizes after it.
        connector: "mlp" or "linear".
        video_end_row: Whether one learned token follows the last frame, as in LLaVA-OneVision.
        framework: "divid", "literal" (as the paper writes it), or a rival: "full", "slow_fast", "aks", "tome", "aim".
        budget: The share of the frames that AKS keeps, or of a frame's tokens that ToMe and AIM do. None is a quarter.
        prune_layers: AIM's last layer to see all those tokens, and its first to see none, from 1. None is its paper's.
        selection: "top_k", "uniform", "weighted", "segment", "importance", "debiased", or a registered rule.
        router: "soft", "scalar" or "add".
        fusion: Where the branches meet: "attention", "head", "ffn" or "output".
        fusion_every: They meet after attention in every so many layers.
        branch_lora: The rank of each branch's own LoRA on Q, K, V and O; 0 shares them.
        neutral_ids: The tokens of the neutral question. Loading takes it and the next two from the processor.
        frame_end_ids: The tokens that follow each frame.
        frame_count_ids: How the prompt tells the number of frames, if it does: see `PromptBuilder.counts`.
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
    format_version: int = _FORMAT_VERSION
    contextual_keyframes: bool = False
    shortlist: int = 0
    coarse_size: int = 0
    int8_tower: bool = False
    change_threshold: float = 0.0
    keyframe_memory_mb: int = 1024
    budget: float | None = None
    prune_layers: list[int] | None = None
    joint_keyframes: bool = False
    filler_frames: int = 0
    distilled: bool = False
    frame_end_ids: list[int] | None = None
    frame_count_ids: list[list[int]] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if (kind := kwargs.get("model_type", self.model_type)) != self.model_type:
            raise ValueError(f"this is a {kind!r} model; convert it with divid.model.from_vlm or from_backbones")
        check_version(self.format_version, _FORMAT_VERSION, "model")
        self.format_version = _FORMAT_VERSION  # Each version has only added settings that are off by default.
        self.text_config = _sub_config(self.text_config, "qwen2")
        self.vision_config = _sub_config(self.vision_config, "blip_2_vision_model")
        self.image_mean, self.image_std = list(self.image_mean), list(self.image_std)
        self.tie_word_embeddings = bool(self.tie_word_embeddings or self.text_config.tie_word_embeddings)
        super().__post_init__(**kwargs | {"auto_map": dict(MODEL_AUTO_MAP)})
        self.check()

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, since a saved model imports the installed library."""

    def check(self) -> None:
        """Refuse a value that makes no sense. The model calls this again: `from_pretrained` sets overrides late."""
        for name in ("num_frames", "num_keyframes", "temporal_grid", "keyframe_grid", "pixel_shuffle", "fusion_every"):
            _check_integer(name, getattr(self, name), 1)
        for name in ("branch_lora", "shortlist", "filler_frames", "coarse_size", "keyframe_memory_mb"):
            _check_integer(name, getattr(self, name), 0)
        for name in ("contextual_keyframes", "joint_keyframes", "distilled", "int8_tower"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {getattr(self, name)!r}; it must be true or false")
        check_choice("pooling", self.pooling, ("average", "bilinear"))
        check_choice("connector", self.connector, ("mlp", "linear"))
        check_choice("router", self.router, ("soft", "scalar", "add"))
        check_choice("fusion", self.fusion, ("attention", "head", "ffn", "output"))
        if not 0 < self.spatial_gate < 1:
            raise ValueError(f"spatial_gate is {self.spatial_gate}; it must lie between 0 and 1")
        if not (isinstance(self.change_threshold, int | float) and 0 <= self.change_threshold < 255):
            raise ValueError(f"change_threshold is {self.change_threshold!r}; it must be at least 0 and under 255")
        if self.budget is not None and not (type(self.budget) in (int, float) and 0 < self.budget <= 1):
            raise ValueError(f"budget is {self.budget!r}; it must be a share over 0 and at most 1")
        self.shortlist = self.shortlist and max(self.shortlist, self.num_keyframes)

    def settings(self) -> dict[str, Any]:
        """The values of Divid's own settings, without the language model's and the tower's configs."""
        return {name: getattr(self, name) for name in SETTING_NAMES if name not in self.sub_configs}


SETTING_NAMES = [
    item.name for item in fields(DividConfig) if item.name not in {item.name for item in fields(PreTrainedConfig)}
]
"""The fields that are Divid's own, and not those of every transformers config."""


def _sub_config(given: PreTrainedConfig | dict[str, Any] | None, default_type: str) -> PreTrainedConfig:
    if given is None or isinstance(given, dict):
        settings = dict(given or {})
        return AutoConfig.for_model(settings.pop("model_type", default_type), **settings)
    return given


def _check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}; it must be an integer of at least {least}")


def check_choice(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(choices)}")
