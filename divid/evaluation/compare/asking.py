"""One method on one case."""

from collections.abc import Sequence
from contextlib import nullcontext

from pydantic import BaseModel

from divid.evaluation.candidate import seeded
from divid.evaluation.compare.cases import PLAIN_QUESTIONS, Case
from divid.evaluation.compare.feature_cache import FeatureCache
from divid.inference.model import VideoModel
from divid.inference.video import Video
from divid.timing import model_clock
from divid.video.types import Clip

_PLAIN_TOKENS = 32


class Outcome(BaseModel):
    """Only a video's first case has more than `replies`."""

    replies: list[str]  # one for each of the case's questions
    wait_s: float | None = None  # the latency of the first of them
    plain_replies: list[str] = []  # the source's
    tokens: list[list[int]] = []  # the method's first choice at each token of those


class Asker:
    """How every method is asked."""

    def __init__(self, loaded: Sequence[VideoModel], max_new_tokens: int, encoder: str | None) -> None:
        self._most, self._encoder, self.memory = max_new_tokens, encoder, FeatureCache()
        for one in loaded:
            self.memory.serve(one.model.tower)
        self._cold = list(loaded)

    def outcome(self, loaded: VideoModel, case: Case, clip: Clip, source: Outcome | None) -> Outcome:
        """`source` is the source's own outcome, unless this is it."""
        builder, questions = loaded.processor.builder, [one.worded(loaded.processor.prompts) for one in case.questions]
        clip = loaded.processor.reader.read(clip, min(len(clip.times), loaded.processor.num_frames))
        opened, replies = list[Video](), list[str]()

        def open_and_ask() -> None:
            opened.append(loaded.open_clip(clip, case.start, case.end, encoder=self._encoder))
            replies.append(opened[0].ask(questions[0], max_new_tokens=self._most).text)

        with seeded(loaded.model.device):
            if case.first and loaded in self._cold:
                self._warm_up(loaded, clip, questions[0])
            with self.memory.set_aside() if case.first else nullcontext():
                wait_s = model_clock(loaded.model.device)(open_and_ask)
            (video,) = opened
            replies += [answer.text for answer in video.ask_many(questions[1:], max_new_tokens=self._most)]
            if not case.first:
                return Outcome(replies=replies)
            if source is None:
                plain = [answer.text for answer in video.ask_many(PLAIN_QUESTIONS, max_new_tokens=_PLAIN_TOKENS)]
            else:
                plain = source.plain_replies
            pairs = zip(PLAIN_QUESTIONS, plain, strict=True)
            tokens = [
                video.likeliest_tokens(question, builder.answer(reply) or [builder.stop_id])
                for question, reply in pairs
            ]
        return Outcome(replies=replies, wait_s=wait_s, plain_replies=plain, tokens=tokens)

    def _warm_up(self, loaded: VideoModel, clip: Clip, question: str) -> None:
        """What is done once, such as quantising a tower or loading AKS's encoder, is no part of the latency."""
        with self.memory.set_aside():
            one_frame = Clip(clip.frames[:1], clip.times[:1], clip.duration)
            loaded.open_clip(one_frame, encoder=self._encoder).ask(question, max_new_tokens=2)
        self._cold.remove(loaded)
