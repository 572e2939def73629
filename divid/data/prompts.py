"""The wording of every prompt and answer. Training, inference and evaluation share it, and a model saves its own."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from divid.storage.versions import check_version

_VERSION = 1
_MAX_CHARACTERS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Prompts:
    """Templates for `str.format`. User text is only ever a value, so braces in it stay text."""

    timestamp: str = "{time:.1f} second"
    span: str = "{start:.1f} to {end:.1f} seconds"
    span_separator: str = " and "
    grounding: str = 'When does this happen in the video: "{query}"? Give the start and end in seconds.'
    grounding_answer: str = "From {spans}."
    captioning: str = "Describe what happens from {spans}."
    detailed_captioning: str = "Describe what happens from {spans} in detail."
    option: str = "({letter}) {text}"
    choice: str = "Answer with the option's letter."
    evidence: str = "Then give the start and end, in seconds, of the part of the video that shows it."
    evidence_answer: str = "{answer}\nFrom {spans}."
    neutral: str = "Describe the video."
    frame_question: str = 'Does this frame show "{query}"? Answer yes or no.'
    frame_yes: str = "Yes"
    frame_no: str = "No"
    # With less, SmolVLM2 misquotes the words. Without "frames", it says that the transcript gives no colour.
    transcript: str = "Transcript:\n{cues}\n\nBased on the video frames and the exact words of the transcript: "
    cue: str = '{time:mm:ss} "{text}"'

    def __post_init__(self) -> None:
        for field in fields(self):
            template = getattr(self, field.name)
            if not isinstance(template, str):
                raise TypeError(f"prompt {field.name!r} must be text, not {template!r}")
            if (given := _blanks(template)) != (wanted := _blanks(str(field.default))):
                raise ValueError(f"prompt {field.name!r} has the blanks {sorted(given)}; it needs {sorted(wanted)}")

    def write_timestamp(self, time_s: float) -> str:
        """The text before a frame. Besides a number's formats, `{time:mm:ss}` gives whole minutes and seconds."""
        return self.timestamp.format(time=_Seconds(time_s))

    def write_transcript(self, cues: Sequence[tuple[float, float, str]]) -> str:
        """What follows the frames of a video in which these (start, end, words) are said."""
        lines = (self.cue.format(time=_Seconds(max(start, 0)), text=text) for start, _, text in cues)
        return self.transcript.format(cues="\n".join(lines)) if cues else ""

    def write_spans(self, spans: Sequence[Sequence[float]]) -> str:
        """Spans as they stand inside a prompt or an answer."""
        return self.span_separator.join(self.span.format(start=start, end=end) for start, end in spans)

    def ask_grounding(self, query: str) -> str:
        """The question that asks when `query` happens."""
        return self.grounding.format(query=query.strip())

    def answer_grounding(self, spans: Sequence[Sequence[float]]) -> str:
        """The answer to `ask_grounding`."""
        return self.grounding_answer.format(spans=self.write_spans(spans))

    def ask_presence(self, query: str) -> str:
        """The question, for yes or no, whether a few frames show `query`."""
        return self.frame_question.format(query=query.strip())

    def ask_caption(self, spans: Sequence[Sequence[float]], *, detailed: bool = False) -> str:
        """The question of timestamp-guided captioning."""
        return (self.detailed_captioning if detailed else self.captioning).format(spans=self.write_spans(spans))

    def ask_question(self, question: str, options: Sequence[str] = (), *, grounded: bool = False) -> str:
        """A question, with its lettered options if it has any, and a request for evidence if `grounded`."""
        if len(options) > len(string.ascii_uppercase):
            raise ValueError(f"{len(options)} options are more than there are letters")
        lettered = zip(string.ascii_uppercase, options, strict=False)
        lines = [question.strip(), *(self.option.format(letter=letter, text=text) for letter, text in lettered)]
        return "\n".join(lines + [self.choice] * bool(options) + [self.evidence] * grounded)

    def answer_question(self, answer: str, spans: Sequence[Sequence[float]] = ()) -> str:
        """The answer to `ask_question`: a letter or free text, then the evidence if there is any."""
        return self.evidence_answer.format(answer=answer, spans=self.write_spans(spans)) if spans else answer

    def to_dict(self) -> dict[str, Any]:
        """The stored form. Stored runs know their prompts by it, so the newer templates count only if changed."""
        unchanged = [name for name in ("transcript", "cue") if getattr(self, name) == getattr(Prompts, name)]
        return {"version": _VERSION} | {name: text for name, text in asdict(self).items() if name not in unchanged}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read the stored form. A template that it lacks keeps its default."""
        templates = dict(stored)
        check_version(templates.pop("version", 1), _VERSION, "set of prompts")
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(templates) - set(known)):
            raise ValueError(f"unknown prompt {unknown[0]!r}; the prompts are {', '.join(known)}")
        return cls(**templates)


class _Seconds(float):
    def __format__(self, spec: str) -> str:
        return "{:02}:{:02}".format(*divmod(int(self), 60)) if spec == "mm:ss" else super().__format__(spec)


def check_text(text: str, name: str) -> str:
    """Refuse text that a tokenizer would choke on."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text, not {text!r}")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters; the limit is {_MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start}; save it as UTF-8") from None
    return str.__str__(text)


def _blanks(template: str) -> set[str]:
    return {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}
