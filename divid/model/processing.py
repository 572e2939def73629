"""From chat messages and videos to the model's inputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from divid.data.prompts import Prompts
from divid.hub.auto import PROCESSOR_AUTO_MAP, write_auto_code
from divid.model.backbones.qwen_geometry import QwenGeometry
from divid.model.config import LONGEST_JOINT_SHORTLIST, DividConfig
from divid.model.geometry import FrameReader, FrameTokens, Geometry
from divid.model.messages import Media, Message, read_messages
from divid.model.prompt import PLAIN_TEMPLATE, ChatFormat, PromptBuilder, SafeTokenizer, pad
from divid.model.registry import method_of
from divid.storage.files import StrPath
from divid.storage.versions import check_version
from divid.video.types import Clip

_FORMAT_VERSION = 3


class _NoFeatures:
    """Stands where a feature extractor would. With none, a pipeline's collator fails on `pixel_values`."""

    padding_value = 0

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        """A pipeline that is saved saves each of its parts."""


class DividProcessor(ProcessorMixin):
    """Reads videos, writes a timestamp before each frame, and marks the tokens that vote.

    Args:
        tokenizer: The language model's.
        chat_template: By default the tokenizer's, or a plain one if it has none.
        prompts: The wording of timestamps, questions and answers, where it differs from the default.
        frame_template: How a frame is written, around `{timestamp}` and `{frame}`.
        video_suffix: What separates the last frame from the question. The pieces of a list are tokenized apart.
        video_prefix: What comes before the first frame, as part of the lead.
        video_intro: What comes before each video, around `{frames}` in words and `{duration}`. With one, each video
            is followed by `video_suffix`.
        video_mark: What the chat template writes for a video, where that changes the text around it.
        num_frames, frame_size, frame_token_id, video_rows, cutting: The model's own; `match` sets them.
    """

    feature_extractor = _NoFeatures()

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
        prompts: Prompts | Mapping[str, Any] | None = None,
        frame_template: str = "{timestamp}{frame}",
        video_suffix: str | Sequence[str] = "\n",
        num_frames: int = 128,
        frame_size: int = 224,
        frame_token_id: int = 0,
        video_rows: Mapping[str, int] | None = None,
        format_version: int = _FORMAT_VERSION,
        video_prefix: str = "",
        cutting: Mapping[str, Any] | None = None,
        video_intro: str = "",
        video_mark: str = "",
    ) -> None:
        check_version(format_version, _FORMAT_VERSION, "processor")
        if frame_template.count("{frame}") != 1:
            raise ValueError(f"frame_template is {frame_template!r}; it must hold {{frame}} once")
        template = chat_template or tokenizer.chat_template or PLAIN_TEMPLATE
        super().__init__(tokenizer, chat_template=template["default"] if isinstance(template, dict) else template)
        self.prompts = prompts if isinstance(prompts, Prompts) else Prompts.from_dict(prompts or {})
        self.frame_template, self.video_suffix = frame_template, video_suffix
        self.video_prefix, self.num_frames, self.frame_token_id = video_prefix, num_frames, frame_token_id
        self.video_intro, self.video_mark = video_intro, video_mark
        self.frame_tokens = FrameTokens(**(video_rows or {"per_frame": 16}))
        self.geometry = Geometry(size=frame_size) if cutting is None else QwenGeometry.from_dict(frame_size, cutting)

    def match(self, config: DividConfig) -> Self:
        """Take the frames' number, size and tokens from `config`."""
        method = method_of(config)
        self.num_frames, self.frame_token_id = config.num_frames, config.frame_token_id
        self.geometry, self.frame_tokens = method.kind.geometry.of(config), method.frame_tokens()
        return self

    def prompt_settings(self) -> dict[str, Any]:
        """The settings of `DividConfig` that depend on the tokenizer and the wording. Loading passes them itself."""
        builder = self.builder
        return {
            "neutral_ids": builder.question(self.prompts.neutral).ids,
            "frame_end_ids": builder.safe.markup(self.frame_template.partition("{frame}")[2]),
            "frame_count_ids": builder.counts(LONGEST_JOINT_SHORTLIST),
        }

    @property
    def frame_size(self) -> int:
        return self.geometry.size

    @property
    def reader(self) -> FrameReader:
        return FrameReader(self.geometry, self.num_frames, "{timestamp}" in self.frame_template, bool(self.video_intro))

    @property
    def builder(self) -> PromptBuilder:
        return PromptBuilder(
            safe=self._safe,
            chat=self._format,
            reader=self.reader,
            prompts=self.prompts,
            frame_template=self.frame_template,
            video_prefix=self.video_prefix,
            video_intro=self.video_intro,
            video_suffix=[self.video_suffix] if isinstance(self.video_suffix, str) else self.video_suffix,
            frame_token_id=self.frame_token_id,
            frame_tokens=self.frame_tokens,
            pad_token_id=self.tokenizer.pad_token_id,
        )

    def save_pretrained(self, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
        self.auto_map = dict(PROCESSOR_AUTO_MAP)
        write_auto_code(save_directory)
        return super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, since a saved processor imports the installed library."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "format_version": _FORMAT_VERSION,
            "prompts": self.prompts.to_dict(),
            "frame_size": self.frame_size,
            "video_rows": asdict(self.frame_tokens),
            "cutting": self.geometry.to_dict(),
        }

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "voter_mask", "video_layout", *self.geometry.input_names]

    def __call__(
        self, text: str | Sequence[str], videos: Any = None, *, images: Any = None, **options: Any
    ) -> BatchFeature:
        """Inputs that ask each question of `text`, about one video or about one of the list `videos` each."""
        if videos is not None and images is not None:
            raise ValueError("give videos or images; to show both at once, use apply_chat_template")
        videos = images if videos is None else videos  # An image is a video of one frame.
        questions = [text] if isinstance(text, str) else list(text)
        sources = videos if isinstance(videos, list | tuple) else [videos] * len(questions)
        if len(sources) != len(questions):
            raise ValueError(f"there are {len(questions)} questions and {len(sources)} videos; give one a question")
        if any(
            isinstance(q, str) and q.startswith(self._format.opening) and q.endswith(self._format.asked)
            for q in questions
        ):
            raise ValueError("text is a whole prompt, not a question; use apply_chat_template(messages, tokenize=True)")
        conversations = []
        for question, source in zip(questions, sources, strict=True):
            video = [] if source is None else [{"type": "video", "video": source}]
            conversations.append([{"role": "user", "content": [*video, {"type": "text", "text": question}]}])
        return self.apply_chat_template(conversations, add_generation_prompt=True, tokenize=True, **options)

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = False,
        return_dict: bool = True,
        return_tensors: str | None = "pt",
        return_labels: bool = False,
        padding: bool | str = True,
        padding_side: str = "left",
        num_frames: int | None = None,
        continue_final_message: bool = False,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """One conversation or a batch of them, as text or, with `tokenize`, as the model's padded inputs.

        The first user message may hold `{"type": "video", "path": ...}`, optionally with `start` and `end`, and
        `{"type": "image", "path": ...}`. Conversations on the same videos share their frames. `return_labels` adds
        labels on the assistant's messages. `continue_final_message` leaves the last of them open. Nothing is ever
        truncated. `processor_kwargs`, which pipelines pass on, may hold `num_frames`.
        """
        if unknown := sorted(set(processor_kwargs or ()) - {"num_frames"}):
            raise ValueError(f"processor_kwargs has {unknown[0]!r}; it takes only num_frames")
        num_frames = (processor_kwargs or {}).get("num_frames", num_frames)
        if return_tensors not in ("pt", None) or padding not in (True, False, "longest"):
            raise ValueError('the processor returns PyTorch tensors, padded to the longest: return_tensors="pt"')
        batched = bool(conversation) and isinstance(conversation[0], list | tuple)
        dialogues = [read_messages(messages) for messages in (conversation if batched else [conversation])]  # type: ignore[arg-type]
        builder, reader, clips = self.builder, self.reader, list[Clip]()
        known: dict[object, tuple[int, list[float]]] = {}  # first frame and times
        sequences, first_frames = [], []
        for dialogue in dialogues:
            key = tuple(map(_identity, dialogue.media))
            if key not in known:
                read = reader.read_all(dialogue.media, num_frames)
                known[key] = sum(len(times) for _, times in known.values()), reader.times_of(*read)
                clips += read
            first_frames.append(known[key][0])
            spell = builder.continued if continue_final_message else builder.dialogue
            sequences.append(spell(dialogue, known[key][1], add_generation_prompt))
        if not tokenize:
            texts = [self.tokenizer.decode(sequence.ids) for sequence in sequences]
            return texts if batched else texts[0]
        inputs = pad(sequences, first_frames, builder.pad_id, padding_side)
        if not return_labels:
            del inputs["labels"]
        if clips:
            inputs["pixel_values"] = reader.pixels_of(*clips)
        return BatchFeature(inputs) if return_dict else inputs["input_ids"]

    def count_tokens(self, messages: Sequence[Message], times: Sequence[float] | None = None) -> int:
        """The length of a conversation of text, on a video whose frames stand at `times`. Nothing is decoded."""
        return len(self.builder.conversation(messages, times).ids)

    @cached_property
    def _safe(self) -> SafeTokenizer:
        return SafeTokenizer(self.tokenizer)

    @cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat.of(self.tokenizer, self.chat_template, self._safe, self.video_mark)


def _identity(media: Media) -> object:
    source = os.fspath(media.source) if isinstance(media.source, str | os.PathLike) else id(media.source)
    return source, media.options.get("start"), media.options.get("end"), id(media.options.get("times"))
