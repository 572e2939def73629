"""A video's transcript as the model gets it: after the frames, and in part where the whole would not fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from divid.model.processing import DividProcessor
from divid.speech.transcript import Cue, Transcript, passages_for

_MOST_TOKENS = 2048  # About eight minutes of steady talk. More would take longer to read than the frames do.


@dataclass(frozen=True)
class Speech:
    """`room` is how many tokens the model's context has left after the video. Half stay free for the dialogue."""

    transcript: Transcript
    processor: DividProcessor
    room: int
    worded: str = ""  # A caller's own text, in place of a transcript.

    @property
    def is_too_long(self) -> bool:
        return bool(self.transcript) and not self._fits(self.transcript)

    def text_for(self, question: str = "") -> str:
        cues = passages_for(self.transcript, question, self._fits) if self.is_too_long else self.transcript
        return self.worded or self.processor.prompts.write_transcript(cues)

    def _fits(self, cues: Sequence[Cue]) -> bool:
        most = min(self.room // 2, _MOST_TOKENS)
        return (
            len(cues) <= most
            and len(self.processor.builder.safe(self.processor.prompts.write_transcript(cues))) <= most
        )
