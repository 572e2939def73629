"""An answer, with the evidence for it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from divid.speech.transcript import Cue

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What the model said, and why. Times are seconds of the whole video.

    Attributes:
        question: The question, or the query of `ground`.
        text: The model's words. Where `source` is "scores" it wrote none, and this spells the spans.
        spans: The (start, end) pairs found. Those of `ground` come best first, and there may be none.
        source: Whether the spans come from the "text" or from the frames' "scores".
        truncated: Whether `max_new_tokens` cut the text short.
        times: When each frame that the model saw appears.
        scores: One for each frame: the log-odds that it shows the query, or else how much the question points at it.
        keyframes: For each layer, the times of the frames that it saw in high resolution.
        gates: Each word of the prompt with the spatial branch's weight for it, averaged over layers.
        heard: The (start, end, words) of those spans of `ground` in which the query is said, and not seen.
    """

    question: str
    text: str
    spans: list[tuple[float, float]]
    source: Literal["text", "scores"] = "text"
    truncated: bool = False
    times: list[float]
    scores: list[float]
    keyframes: list[list[float]]
    gates: list[tuple[str, float]]
    heard: list[Cue] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """The same as data for JSON."""
        return {"version": _VERSION, **asdict(self)}


def word_gates(tokenizer: Any, tokens: Sequence[int], gates: Sequence[float]) -> list[tuple[str, float]]:
    """Join tokens into words, each with the mean gate of its tokens."""
    starts = [0]
    for index, pair in enumerate(pairwise(tokens), start=1):
        first, both = tokenizer.decode(pair[:1]), tokenizer.decode(pair)
        if first[-1:].isspace() or both[len(first) :][:1].isspace():
            starts.append(index)
    words = ((tokenizer.decode(tokens[a:b]).strip(), gates[a:b]) for a, b in pairwise([*starts, len(tokens)]))
    return [(word, fmean(own)) for word, own in words if word]
