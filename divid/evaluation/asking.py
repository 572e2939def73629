"""Putting one video's questions to a model, all on one encoding."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from divid.data.samples import Sample
from divid.data.tasks import recast, to_messages
from divid.evaluation.candidate import seeded
from divid.evaluation.groups import Group, system_message, unless_unreadable
from divid.evaluation.official_prompts import CGBenchPrompts, Wording
from divid.evaluation.results import Result, VideoResults
from divid.inference.answer import Answer
from divid.inference.encoded_video import check_fits
from divid.inference.long_video import are_far_apart
from divid.inference.model import VideoModel
from divid.inference.video import Video
from divid.model.running import evaluating
from divid.storage.versions import located
from divid.video.types import Clip

Messages = list[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Asker:
    """A model and how it is asked. A group's results depend on these and on nothing that came before it."""

    candidate: VideoModel
    frames: int
    max_new_tokens: int
    batch_size: int
    official: CGBenchPrompts | Wording | None = None  # In place of the model's own prompts.
    speech: bool = False

    def run(self, groups: Sequence[Group]) -> Iterator[VideoResults | str]:
        """Each group's results, or why its video cannot be read. While one is answered, a thread decodes the next."""
        with ThreadPoolExecutor(1, "divid-decoder") as thread:
            decoding = [thread.submit(self._read, group) for group in groups[:1]]
            for index, group in enumerate(groups):
                decoding += [thread.submit(self._read, after) for after in groups[index + 1 : index + 2]]
                read = unless_unreadable(group, decoding.pop(0).result)
                yield read if isinstance(read, str) else self.answer(group, *read)

    def answer(self, group: Group, stamp: str, clip: Clip | None) -> VideoResults:
        """Answer every question of the group."""
        first = group.first
        with located(first.where), seeded(self.candidate.model.device):  # Some rules of selection draw at random.
            if clip is None:
                return VideoResults(stamp=stamp, results=[self._answer_without_video(first)])
            video = self.candidate.open_clip(
                clip, first.start, first.end, self._system(first), **self._said(first, clip)
            )
            if are_far_apart(self.frames, video.window[1] - video.window[0]):
                unlike = "as benchmarks prescribe, where divid ask would choose frames for each question"
                warnings.warn(f"long videos get evenly spaced frames, {unlike}", stacklevel=1)
            answers = self._answers(video, group.samples)
        results = [_result(sample, answers[sample.id]) for sample in group.samples]
        return VideoResults(stamp=stamp, duration=video.duration, times=video.times, results=results)

    def _said(self, sample: Sample, clip: Clip) -> dict[str, Any]:
        """What `open_clip` is told of the speech: a transcript if that was asked for, or the protocol's subtitles."""
        if self.speech and sample.source is not None:
            hear = self.candidate.listener().transcript
            return {"transcript": hear(sample.source, sample.start, sample.end, subtitles=sample.subtitles)}
        times = self.candidate.processor.reader.times_of(clip)
        return {"speech": self.official.subtitles(sample, times)} if isinstance(self.official, Wording) else {}

    def _system(self, sample: Sample) -> str | None:
        if not isinstance(self.official, Wording) or self.official.system is None:
            return system_message(sample)
        try:
            self.candidate.processor.builder.video([0.0], self.official.system)
        except ValueError as error:
            warnings.warn(f"{error}, so the benchmark's instruction stands only in each prompt", stacklevel=1)
            return None
        return self.official.system

    def _read(self, group: Group) -> tuple[str, Clip | None]:
        """The stamp comes first, so that a file which is replaced meanwhile cannot vouch for the old one's results."""
        return group.stamp(), self._decode(group.first)

    def _decode(self, sample: Sample) -> Clip | None:
        if sample.source is None:
            return None
        stream = self.candidate.processor.reader.stream(sample.source, self.frames, start=sample.start, end=sample.end)
        if not self.candidate.model.method.chooses_frames:  # It shows the model only those that it chooses.
            check_fits(self.candidate.model, self.candidate.processor, stream, self._system(sample))
        return stream.clip()

    def _answers(self, video: Video, samples: list[Sample]) -> dict[str, Answer]:
        options: dict[str, Any] = {"max_new_tokens": self.max_new_tokens, "batch_size": self.batch_size}
        if isinstance(self.official, Wording):
            return self._worded_answers(self.official, video, samples)
        if self.official is not None:
            return self._official_answers(self.official, video, samples, options)
        chats = {sample.id: self._chat(sample) for sample in samples if sample.query is None}
        questions = {id: chat[-1]["content"] for id, chat in chats.items() if not _has_history(chat)}
        answers = dict(zip(questions, video.ask_many(list(questions.values()), **options), strict=True))
        answers |= {id: self._continue(video, chat) for id, chat in chats.items() if _has_history(chat)}

        queries = {sample.id: query for sample in samples if (query := self._query(sample))}
        for id, found in zip(
            queries, video.ground_many(list(queries.values()), best_guess=True, **options), strict=True
        ):
            answers[id] = _with_evidence(answers[id], found) if id in answers else found
        return answers

    def _worded_answers(self, wording: Wording, video: Video, samples: list[Sample]) -> dict[str, Answer]:
        opening = self.candidate.processor.builder.answer(wording.opening) if wording.opening else []
        answers = {}
        for first in range(0, len(samples), self.batch_size):
            batch = samples[first : first + self.batch_size]
            replies = video.ask_many(
                [wording.write(sample) for sample in batch],
                max_new_tokens=len(opening) + self.max_new_tokens,
                batch_size=self.batch_size,
                logits_processor=[_Opening(opening)],
            )
            for sample, reply in zip(batch, replies, strict=True):
                answers[sample.id] = replace(reply, text=wording.kept(reply.text))
        return answers

    def _official_answers(
        self, prompts: CGBenchPrompts, video: Video, samples: list[Sample], options: dict[str, Any]
    ) -> dict[str, Answer]:
        """One prompt for each answer, and another for its clues."""
        answers = video.ask_many([prompts.write("long_acc", sample, video.times) for sample in samples], **options)
        if self._grounded_apart(samples[0]):
            clues = video.ground_many([str(sample.question) for sample in samples], best_guess=True, **options)
        else:
            clues = video.ask_many([prompts.write("miou", sample, video.times) for sample in samples], **options)
        return dict(zip((sample.id for sample in samples), map(_with_evidence, answers, clues), strict=True))

    def _grounded_apart(self, sample: Sample) -> bool:
        """A model that cannot write timestamps only answers the question; its frame scores give the span."""
        return sample.task == "grounded_qa" and not self.candidate.model.config.writes_timestamps

    def _query(self, sample: Sample) -> str | None:
        return sample.question if self._grounded_apart(sample) else sample.query

    def _chat(self, sample: Sample) -> Messages:
        """The words of training, without the answer."""
        asked = recast(sample, "qa") if self._grounded_apart(sample) else sample
        return to_messages(asked, self.candidate.processor.prompts)[:-1]

    def _continue(self, video: Video, chat: Messages) -> Answer:
        """The last turn of a chat. Earlier turns keep the sample's own answers."""
        *earlier, question = (message["content"] for message in chat if message["role"] != "system")
        turns = list(zip(earlier[::2], earlier[1::2], strict=True))
        return video.chat(turns).ask(question, max_new_tokens=self.max_new_tokens)

    def _answer_without_video(self, sample: Sample) -> Result:
        model, processor, chat = self.candidate.model, self.candidate.processor, self._chat(sample)
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True).to(model.device)
        stop = model.generation_config.eos_token_id or processor.builder.stop_id
        options = {"do_sample": False, "eos_token_id": stop, "pad_token_id": processor.builder.pad_id}
        with evaluating(model):
            output = model.generate(**inputs, max_new_tokens=self.max_new_tokens, **options)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text = processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        stopped = tokens[-1] in (stop if isinstance(stop, list) else [stop])
        return Result(id=sample.id, question=chat[-1]["content"], text=text, truncated=not stopped)


class _Opening:
    """A logits processor that makes the answers of one batch begin with these tokens."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (token := next(self._tokens, None)) is not None:
            scores = torch.full_like(scores, -torch.inf)
            scores[:, token] = 0
        return scores


def _has_history(chat: Messages) -> bool:
    return any(message["role"] == "assistant" for message in chat)


def _with_evidence(answer: Answer, found: Answer) -> Answer:
    truncated = answer.truncated or found.truncated
    return replace(answer, spans=found.spans, source=found.source, scores=found.scores, truncated=truncated)


def _result(sample: Sample, answer: Answer) -> Result:
    places = {time: index for index, time in enumerate(answer.times)}
    keyframes = [[places[time] for time in layer] for layer in answer.keyframes]
    return Result.model_validate(vars(answer) | {"id": sample.id, "keyframes": keyframes})
