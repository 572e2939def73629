"""A video of which each question sees other frames."""

from collections.abc import Sequence
from typing import Any

from divid.inference.answer import Answer
from divid.inference.speech import Speech
from divid.inference.video import Begun, Chat, Video, checked
from divid.speech.transcript import Cue


class PerQuestionVideo(Video):
    """A subclass says in `_seen_for` what the model reads for a text."""

    _speech: Speech

    def ask_many(self, questions: Sequence[str], **options: Any) -> list[Answer]:
        asked = checked(questions, "question")
        return [self._told(self._seen_for(text).ask_many([text], **options)[0]) for text in asked]

    def begin(self, question: str, earlier: Sequence[tuple[str, str]], max_new_tokens: int) -> Begun:
        video = self._seen_for(checked([question], "question")[0], earlier[-1][0] if earlier else None)
        begun = video.begin(question, earlier, max_new_tokens)
        return begun._replace(video_tokens=0, finish=lambda *reply: self._told(begun.finish(*reply)))  # type: ignore[misc]

    def _score_frames(self, query: str, best_guess: bool) -> Answer:
        return self._told(self._seen_for(query)._score_frames(query, best_guess))

    @property
    def transcript(self) -> list[Cue]:
        return list(self._speech.transcript)

    def likeliest_tokens(self, question: str, answer: Sequence[int]) -> list[int]:
        return self._seen_for(question).likeliest_tokens(question, answer)

    def chat(self, earlier: Sequence[tuple[str, str]] = ()) -> Chat:
        return _Chat(self, earlier)

    def _seen_for(self, text: str, before: str | None = None) -> Video:
        """`before` is the question of the turn before, in a chat."""
        raise NotImplementedError

    def _told(self, answer: Answer) -> Answer:
        """The answer as the caller gets it."""
        return answer


class _Chat(Chat):
    """Each turn has frames of its own, on which the turns before it are read again."""

    def __init__(self, whole: PerQuestionVideo, earlier: Sequence[tuple[str, str]]) -> None:
        self.history = []
        self._whole, self._earlier = whole, list(earlier)

    def ask(self, question: str, **options: Any) -> Answer:
        turns = self._earlier + [(answer.question, answer.text) for answer in self.history]
        video = self._whole._seen_for(checked([question], "question")[0], turns[-1][0] if turns else None)
        self.history.append(self._whole._told(video.chat(turns).ask(question, **options)))
        return self.history[-1]
