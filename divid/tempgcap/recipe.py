"""What a TempGCap recipe may say. The defaults are the paper's, where it gives any."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from divid.data.datasets.catalogue import DATASETS
from divid.data.values import choose, to_seconds, to_text
from divid.recipes.schema import Recipe, Section, as_list
from divid.storage.files import as_path

SUBSETS = {
    "sub1": "Reannotated untrimmed videos",
    "sub2": "Clips in their untrimmed videos",
    "sub3": "Stitched clips",
}

JUDGE_PROMPT = """\
Below is a caption of a video clip. Rate how much of it is static content: scenery, objects and looks, as opposed to \
actions, motion and events.

0 means that it tells only of what happens. 3 means about as much of each. 5 means that nothing happens in it at all.

Caption: {caption}

Reply with "Score: " and one digit from 0 to 5."""

SHOT_CHANGE_PHRASES = (
    *("cuts to", "cuts back", "cut to", "jump cut"),
    *("switches to", "switches back", "transitions to", "transitions back"),
    *("scene changes", "scene shifts", "scene switches", "scene transitions", "scene cuts", "shot changes"),
    *("camera switches", "camera cuts", "view changes", "view shifts", "next scene", "next shot", "new scene"),
    *("another scene", "another shot", "different scene", "final scene", "fades to"),
)


def _not_blank(text: str) -> str:
    if not any(character.isalnum() for character in text):
        raise ValueError(f"{text!r} holds no letter or digit")
    return text


def _to_path(value: object) -> Any:
    return value if isinstance(value, Path) else as_path(to_text(value))


_Text = Annotated[str, BeforeValidator(to_text), AfterValidator(_not_blank)]
_Texts = Annotated[tuple[_Text, ...], BeforeValidator(as_list)]
_Path = Annotated[Path, BeforeValidator(_to_path)]
_Paths = Annotated[tuple[_Path, ...], BeforeValidator(as_list)]
_Seconds = Annotated[float, BeforeValidator(to_seconds), Field(ge=0)]
_Cosine = Annotated[float, Field(ge=-1, le=1)]
_Frames = Annotated[int, Field(ge=1, le=1024)]
_Side = Annotated[int, Field(ge=16, le=8192)]


class Source(Section):
    """One data set: a row of the paper's Table 19."""

    name: _Text
    format: Literal["samples", "tarsier", "didemo", "activitynet_captions", "hacs", "qvhighlights"] = "samples"
    annotations: Annotated[_Paths, Field(min_length=1)]
    videos: _Path | None = None  # By default, the folder of the first annotation file.
    domain: str = ""
    split: _Text = "train"
    recaption: bool | None = None  # By default only for HACS, which has labels and no captions.
    detailed: bool | None = None  # By default for a captioner's and Tarsier's captions, and as each of our rows says.

    @property
    def recaptions(self) -> bool:
        """Whether the captioner writes this source's captions."""
        return self.format == "hacs" if self.recaption is None else self.recaption

    @property
    def folder(self) -> Path:
        """Where its videos are."""
        first = self.annotations[0]
        return self.videos or (first if first.is_dir() else first.parent)


class Subset(Section):
    """What the three subsets have in common. One with no sources is left out."""

    sources: Annotated[tuple[Source, ...], BeforeValidator(as_list)] = ()

    @cached_property
    def by_name(self) -> dict[str, Source]:
        """The sources, by their names."""
        return {source.name: source for source in self.sources}

    @field_validator("sources")
    @classmethod
    def _check_sources(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        names = [source.name for source in sources]
        for source in sources:
            if names.count(source.name) > 1 or "/" in source.name:
                raise ValueError(f"each source needs a name of its own, with no slash, and {source.name!r} is not one")
            if source.recaptions and cls is not Sub1:
                raise ValueError(f"{source.name} needs the captioner, which only sub1 runs")
        return sources


class Sub1(Subset):
    """Reannotating untrimmed videos that have spans."""

    frames: _Frames = 8
    prompt: _Text = "Describe the video in detail."
    max_new_tokens: int = Field(default=384, ge=1, le=8192)
    max_words: int = Field(default=200, ge=1)
    shot_change_phrases: Annotated[_Texts, Field(min_length=1)] = SHOT_CHANGE_PHRASES
    max_shot_changes: int = Field(default=2, ge=0)
    judge_prompt: _Text = JUDGE_PROMPT
    max_static_score: int = Field(default=3, ge=0, le=5)
    filter_given_captions: bool = False

    @field_validator("judge_prompt")
    @classmethod
    def _check_blank(cls, prompt: str) -> str:
        if "{caption}" not in prompt:
            raise ValueError("it needs the blank {caption}")
        return prompt


class Sub2(Subset):
    """Recovering untrimmed contexts."""

    min_video_s: _Seconds = 5.0
    min_similarity: _Cosine = 0.9
    max_shift_s: Annotated[_Seconds, Field(le=60)] = 1.5
    step_s: _Seconds = 0.0  # The least time between two frames that count as neighbours.


class Sub3(Subset):
    """Synthesising pseudo-untrimmed videos."""

    min_distractors: int = Field(default=2, ge=1, le=64)
    max_distractors: int = Field(default=4, ge=1, le=64)
    max_text_similarity: _Cosine = 0.5
    max_visual_similarity: _Cosine = 0.4
    frames: _Frames = 8
    max_same_caption: int = Field(default=1, ge=1)
    max_distractor_uses: int = Field(default=6, ge=1)
    max_draws: int = Field(default=64, ge=1, le=4096)
    mix_sources: bool = False
    write_videos: bool = False
    video_size: tuple[_Side, _Side] | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.min_distractors > (most := min(self.max_distractors, self.max_draws)):
            raise ValueError(f"min_distractors is {self.min_distractors}; max_distractors and max_draws allow {most}")
        if self.video_size and not self.write_videos:
            raise ValueError("video_size is the size of written videos; set write_videos too")
        return self


class Leakage(Section):
    """What must stay out of the data."""

    excluded_sources: _Texts = ("Charades", "Charades-Ego", "Ego4D", "TGIF")
    benchmarks: dict[str, _Path] = Field(default_factory=dict)  # A data set's name, and its annotations.
    id_lists: _Paths = ()

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        known = [name for name, splits in DATASETS.items() if splits.keys() - {"train"}]
        return {choose(name, known, "benchmark"): path for name, path in given.items() if path is not None}


class Models(Section):
    """Hub ids or folders. Only those that a recipe's sources need are loaded."""

    captioner: _Text = "omni-research/Tarsier-7b"
    judge: _Text = "Qwen/Qwen2-7B-Instruct"
    text_encoder: _Text = "sentence-transformers/all-MiniLM-L6-v2"
    visual_encoder: _Text = "google/vit-base-patch16-224"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"


class TempGCapRecipe(Recipe):
    """A whole recipe."""

    output: _Path
    cache: _Path | None = None  # By default, `cache` in the output folder.
    seed: int = Field(default=0, ge=0)
    workers: int = Field(default=1, ge=1, le=1024)
    threads: int = Field(default=1, ge=1, le=1024)
    devices: _Texts = ()
    batch_size: int = Field(default=16, ge=1, le=4096)
    check_frames: _Frames = 32
    audit_samples: int = Field(default=12, ge=0, le=1000)
    models: Models = Models()
    leakage: Leakage = Leakage()
    sub1: Sub1 = Sub1()
    sub2: Sub2 = Sub2()
    sub3: Sub3 = Sub3()

    @property
    def subsets(self) -> dict[str, Subset]:
        """The subsets that have sources."""
        return {name: subset for name in SUBSETS if (subset := getattr(self, name)).sources}

    @field_validator("sub1", "sub2", "sub3", "leakage", mode="before")
    @classmethod
    def _empty_section(cls, given: Any) -> Any:
        return {} if given is None else given

    @model_validator(mode="after")
    def _check_some_source(self) -> Self:
        if not self.subsets:
            raise ValueError("there is nothing to build; give sub1, sub2 or sub3 some sources")
        return self
