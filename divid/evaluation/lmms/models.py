"""The two forms in which lmms-eval hands a model its requests: chat messages, or a text with its visuals."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from lmms_eval.api.instance import Instance
from lmms_eval.api.model import lmms

from divid.evaluation.lmms.answering import SharedVideo, cut, generation_options
from divid.evaluation.lmms.questions import Question, by_video, from_messages, from_text
from divid.inference.model import load
from divid.progress import progress
from divid.storage.versions import located


class _Model(lmms):
    """Takes `--model_args`.

    Args:
        pretrained: Whatever `divid.load` opens; by default its default.
        frames: How many frames to read from a video; by default the model's `num_frames`.
        focus: Whether each question on a long video gets its own frames, which are then not shared.
        batch_size: How many of a video's questions are answered together.
        settings: `dtype`, and any of `DividConfig`'s.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        frames: int | None = None,
        focus: bool = False,
        batch_size: int | str = 1,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise ValueError(f"batch_size is {batch_size!r}; give a number of at least 1")
        if device in (None, "cuda") and torch.cuda.is_available():
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        self._loaded = load(pretrained, device=device, **settings)
        self._frames, self._focus = frames, focus
        self.batch_size, self.device = int(batch_size), self._loaded.model.device

    def clean(self) -> None:
        """Make room for a judge."""
        self.__dict__.pop("_loaded", None)
        super().clean()

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        return self._answer(map(self._question, requests), [self._generation(request) for request in requests])

    def generate_until_multi_round(self, requests: Sequence[Instance]) -> list[list[str]]:
        return [self._rounds(request) for request in requests]

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        """Despite the name, lmms-eval wants the loss, and chooses the lowest."""
        scores: dict[int, tuple[float, bool]] = {}
        for video, group in self._videos(map(self._question, requests), len(requests)):
            targets = [(requests[index].args[1], self._document(requests[index])) for index in group]
            answers = [target if isinstance(target, str) else str(target(doc)) for target, doc in targets]
            with located(video.first.where):
                scores.update(zip(group, video.losses(list(group.values()), answers), strict=True))
        return [scores[index] for index in range(len(requests))]

    def _answer(self, questions: Iterable[Question], generation: Sequence[dict[str, Any]]) -> list[str]:
        texts: dict[int, str] = {}
        for video, group in self._videos(questions, len(generation)):
            while waiting := [index for index in group if index not in texts]:
                given = generation[waiting[0]]
                alike = [index for index in waiting if generation[index] == given]
                with located(video.first.where):
                    answers = video.answers([group[i] for i in alike], self.batch_size, generation_options(given))
                texts.update(zip(alike, (cut(answer, given.get("until")) for answer in answers), strict=True))
        return [texts[index] for index in range(len(generation))]

    def _videos(self, questions: Iterable[Question], count: int) -> Iterator[tuple[SharedVideo, dict[int, Question]]]:
        with progress("Answering", count) as advance:
            for group in by_video(questions):
                yield SharedVideo(self._loaded, next(iter(group.values())), self._frames, self._focus), group
                advance(len(group))

    def _rounds(self, request: Instance) -> list[str]:
        """The task makes each question from the answers so far, until it says that it is done."""
        question, generation = self._question(request), [self._generation(request)]
        answers, notes, number = self._answer([question], generation), None, 1
        while True:
            so_far = {"round_idx": number, "previous_output": answers, "previous_round_info": notes}
            following, answers, notes = self._next_round(request, so_far)
            if following is None:
                return list(answers)
            answers, number = [*answers, *self._answer([following], generation)], number + 1

    def _document(self, request: Instance) -> Any:
        number, task, split = request.args[-3:]
        return self.task_dict[task][split][number]

    def _question(self, request: Instance) -> Question:
        raise NotImplementedError

    def _generation(self, request: Instance) -> dict[str, Any]:
        raise NotImplementedError

    def _next_round(self, request: Instance, so_far: dict[str, Any]) -> tuple[Question | None, list[str], Any]:
        raise NotImplementedError


class ChatModel(_Model):
    """The default. A request is (context, doc_to_messages, generation_kwargs, document, task, split)."""

    is_simple = False

    def _question(self, request: Instance) -> Question:
        return from_messages(_where(request), request.args[1](self._document(request)))

    def _generation(self, request: Instance) -> dict[str, Any]:
        return request.args[2]

    def _next_round(self, request: Instance, so_far: dict[str, Any]) -> tuple[Question | None, list[str], Any]:
        messages, done, answers, notes = request.args[1](self._document(request), **so_far)
        return None if done else from_messages(_where(request), messages), answers, notes


class SimpleModel(_Model):
    """With `--force_simple`. A request is (context, generation_kwargs or a target, doc_to_visual, ...)."""

    def _question(self, request: Instance) -> Question:
        return from_text(_where(request), request.args[0], request.args[2](self._document(request)))

    def _generation(self, request: Instance) -> dict[str, Any]:
        return request.args[1]

    def _next_round(self, request: Instance, so_far: dict[str, Any]) -> tuple[Question | None, list[str], Any]:
        visuals, text, done, answers, notes = request.args[3](self._document(request), **so_far)
        return None if done else from_text(_where(request), text, visuals), answers, notes


def _where(request: Instance) -> str:
    return f"{request.task_name}, document {request.doc_id}"
