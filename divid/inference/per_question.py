"""A video of which each question sees other frames."""

from collections.abc import Sequence
from typing import Any

from divid.inference.answer import Answer
from divid.inference.video import Chat, Video, checked


class PerQuestionVideo(Video):
    """A subclass says in `_seen_for` what the model reads for a text."""

    def ask_many(self, questions: Sequence[str], **options: Any) -> list[Answer]:
        asked = checked(questions, "question")
        return [self._told(self._seen_for(text).ask_many([text], **options)[0]) for text in asked]

    def ground_many(self, queries: Sequence[str], **generation: Any) -> list[Answer]:
        return [self._told(self._seen_for(query).ground(query, **generation)) for query in checked(queries, "query")]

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
