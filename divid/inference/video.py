"""An encoded video, and the questions that reuse it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divid.data.prompts import check_text
from divid.data.spans import parse_spans
from divid.inference.answer import Answer, word_gates
from divid.inference.encoded_video import EncodedVideo
from divid.inference.generating import Reply, check_options, choices, generate
from divid.inference.grounding import Finders, Grounder
from divid.inference.identity import model_digest, weights_state
from divid.inference.video_file import write
from divid.model.backbones.language import check_length
from divid.model.context import Evidence
from divid.model.kv_cache import DividCache
from divid.model.loading import Loaded
from divid.model.prompt import PromptBuilder, Tokens
from divid.model.running import check_finite, evaluating
from divid.progress import track
from divid.searching.engine import Found
from divid.speech.transcript import Cue, find_phrase, spoken_part
from divid.storage.files import StrPath, atomic_file
from divid.storage.versions import located

Stream = Callable[[str], object]

_GROUNDING_TOKENS = 96
_BATCH_SIZE = 16


class Begun(NamedTuple):
    """An answer whose prompt has been read, for a caller that decodes it together with others."""

    cache: DividCache
    logits: Tensor  # [vocabulary], for the first token
    prompt: list[int]  # all tokens so far
    video_tokens: int  # how many of those belong to the encoded video
    finish: Callable[[list[int], bool], Answer] | None  # from the new tokens, and whether they were cut short


class Video:
    """A video that the model has read. Every question reads its KV cache in place; `VideoModel.open` makes one.

    Where a method takes `generation`, that is any option of transformers' `generate`. The default is greedy.
    `max_new_tokens` is 256 by default, or 1,024 for a model that is asked to think first. With `schema`, a JSON
    Schema or a pydantic model, the answer is JSON that obeys it.
    """

    def __init__(self, owner: Loaded, encoded: EncodedVideo, finders: Finders | None = None) -> None:
        self._belong_to(owner, finders)
        self._encoded = encoded

    def _belong_to(self, owner: Loaded, finders: Finders | None) -> None:
        self._owner, self._finders = owner, finders or Finders(owner)
        self._lock = threading.RLock()  # Questions write to the video's KV cache. Other videos need not wait.
        self._weights_then = weights_state(owner.model)

    @property
    def times(self) -> list[float]:
        """When each frame that the model saw appears, in seconds of the whole video."""
        return list(self._encoded.timeline.times)

    @property
    def duration(self) -> float:
        """The whole video's length in seconds, also where a window of it was opened."""
        return self._encoded.timeline.duration

    @property
    def window(self) -> tuple[float, float]:
        """The start and end, in seconds, of the part that was opened."""
        return self._encoded.timeline.start, self._encoded.timeline.end

    @property
    def thumbnails(self) -> NDArray[np.uint8]:
        """The frames that the model saw, small: RGB [frames, height, width, 3]."""
        return self._encoded.thumbnails.numpy()

    @property
    def transcript(self) -> list[Cue]:
        """What is said in the part that was opened, as (start, end, words)."""
        return list(self._encoded.transcript)

    @property
    def nbytes(self) -> int:
        """The memory that it takes now. Questions add to that."""
        return self._encoded.nbytes + (vars(self)["_grounder"].checker.nbytes if "_grounder" in vars(self) else 0)

    def thumbnails_of(self, answer: Answer) -> NDArray[np.uint8]:
        """One for each of an answer's `times`. In a long video, each question sees other frames."""
        return self.thumbnails

    def ask(
        self, question: str, *, max_new_tokens: int | None = None, stream: Stream | None = None, **generation: Any
    ) -> Answer:
        """Answer one question. `stream` is called with each new piece of the text."""
        return self.chat().ask(question, max_new_tokens=max_new_tokens, stream=stream, **generation)

    def ask_many(
        self,
        questions: Sequence[str],
        *,
        max_new_tokens: int | None = None,
        batch_size: int = _BATCH_SIZE,
        **generation: Any,
    ) -> list[Answer]:
        """Answer each question by itself, `batch_size` at a time."""
        questions = checked(questions, "question")
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; it must be at least 1")
        processor, answers = self._owner.processor, []
        for first in track(range(0, len(questions), batch_size), "Answering"):
            batch = questions[first : first + batch_size]
            prompts = [processor.builder.question(question) for question in batch]
            with self._running():
                cache, seen = self._encoded.lend(len(batch)), self._encoded.tokens
                replies = generate(
                    self._owner, cache, seen, batch, prompts, max_new_tokens=max_new_tokens, **generation
                )
                del cache  # Frees its slots for the next batch.
            answers += [self._answer(q, p.ids, reply) for q, p, reply in zip(batch, prompts, replies, strict=True)]
        return answers

    def ground(self, query: str, *, best_guess: bool = False, **generation: Any) -> Answer:
        """Find each time that `query` happens or is said. The spans come best first, and there may be none.

        Args:
            best_guess: Whether the query is known to occur, as in a benchmark, so that there is always a span.
        """
        return self.ground_many([query], best_guess=best_guess, **generation)[0]

    def ground_many(self, queries: Sequence[str], *, best_guess: bool = False, **generation: Any) -> list[Answer]:
        """`ground` for each query: from the model's text if it writes timestamps, and else from frame scores."""
        queries, prompts = checked(queries, "query"), self._owner.processor.prompts
        check_options(generation)
        heard = {query: [cue for cue, _ in find_phrase(self.transcript, query)] for query in queries}
        shown = [query for query in heard if not spoken_part(query) or (best_guess and not heard[query])]
        written = self._write_spans(shown, generation) if self._owner.model.config.writes_timestamps else {}
        answers = {}
        for query, said in track(heard.items(), "Grounding"):
            answer = written.get(query)
            if answer is None or not answer.spans:
                with self._running():
                    answer = (
                        self._score_frames(query, best_guess and not said) if query in shown else self._not_seen(query)
                    )
            spans = [(max(a, self.window[0]), min(b, self.window[1])) for a, b, _ in said] + answer.spans
            text = answer.text or (prompts.answer_grounding(spans) if spans else "Not found.")
            answers[query] = replace(answer, text=text, spans=spans, heard=said)
        return [answers[query] for query in queries]

    def _write_spans(self, queries: list[str], generation: dict[str, Any]) -> dict[str, Answer]:
        processor = self._owner.processor
        thinks = processor.builder.invites_thinking(processor.prompts.grounding)
        options: dict[str, Any] = {"max_new_tokens": None if thinks else _GROUNDING_TOKENS} | generation
        written = self.ask_many([processor.prompts.ask_grounding(query) for query in queries], **options)
        return {query: replace(answer, question=query) for answer, query in zip(written, queries, strict=True)}

    @cached_property
    def _grounder(self) -> Grounder:
        return Grounder(self._owner, self._finders, self._encoded)

    def _score_frames(self, query: str, best_guess: bool) -> Answer:
        found, spans = self._grounder.find(query, best_guess)
        return self._scored(query, spans, self.times, found.odds.tolist(), [self.times[at] for at in found.verdicts])

    def _not_seen(self, query: str) -> Answer:
        return self._scored(query, [], self.times, Found.nowhere(len(self.times)).odds.tolist(), [])

    def _scored(
        self, query: str, spans: list[tuple[float, float]], times: list[float], odds: list[float], checked: list[float]
    ) -> Answer:
        layers = range(self._owner.model.config.text_config.num_hidden_layers)
        evidence = {"times": times, "scores": odds, "keyframes": [sorted(checked) for _ in layers], "gates": []}
        return Answer(question=query, text="", spans=spans, source="scores", **evidence)  # type: ignore[arg-type]

    def likeliest_tokens(self, question: str, answer: Sequence[int]) -> list[int]:
        """The model's first choice for each token of `answer`, given the question and the tokens before it."""
        asked = self._owner.processor.builder.question(question).ids
        tokens = torch.tensor([[*asked, *answer[:-1]]])
        voters = torch.arange(tokens.shape[1])[None] < len(asked)
        with self._running():
            output = self._owner.model(tokens, None, voters, cache=self._encoded.lend(), logits_to_keep=len(answer))
        check_finite(output.logits)
        return output.logits[0].argmax(1).tolist()

    def chat(self, earlier: Sequence[tuple[str, str]] = ()) -> "Chat":
        """Start a conversation in which each question sees the turns before it.

        Args:
            earlier: (question, answer) pairs that count as said already.
        """
        return Chat(self, earlier)

    def save(self, path: StrPath) -> None:
        """Write the encoded video to a file for `VideoModel.reopen`."""
        with located(str(path)), self._running(), atomic_file(path) as partial:
            write(self._encoded, model_digest(self._owner.model, self._owner.processor), partial)

    def begin(self, question: str, earlier: Sequence[tuple[str, str]], max_new_tokens: int) -> Begun:
        """Read a question after the `earlier` turns, and make room for its answer. It is what a server calls."""
        builder, evidence, shown = self._owner.processor.builder, Evidence(), self._encoded.tokens
        new, turn = _turns(builder, earlier), builder.question(checked([question], "question")[0], bool(earlier))
        new.add(turn.ids, voting=True)
        check_length(self._owner.model.config.text_config, len(shown) + len(new.ids) + max_new_tokens)
        with self._running():
            cache = self._encoded.lend(room=len(new.ids) + max_new_tokens + 1)
            inputs = torch.tensor([new.ids]), None, torch.tensor([new.voters])
            logits = self._owner.model(*inputs, cache=cache, logits_to_keep=1, evidence=evidence).logits[0, 0]
        (chosen,) = choices(evidence, 1)

        def finish(tokens: list[int], truncated: bool) -> Answer:
            return self._answer(question, turn.ids, Reply(tokens, truncated, *chosen), bool(earlier))

        return Begun(cache, logits, shown + new.ids, len(shown), finish)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, evaluating(self._owner.model):
            if weights_state(self._owner.model) != self._weights_then:
                raise ValueError("the model has changed since this video was opened; open it again")
            yield

    def _answer(self, question: str, voters: list[int], reply: Reply, later_turn: bool = False) -> Answer:
        processor, timeline = self._owner.processor, self._encoded.timeline
        text = processor.tokenizer.decode(reply.tokens, skip_special_tokens=True).strip()
        spans = parse_spans(text, duration=timeline.end)
        own = processor.builder.own_words(later_turn)
        gates = reply.gates.mean(0)[own].tolist()
        return Answer(
            question=question,
            text=text,
            spans=[(max(start, timeline.start), end) for start, end in spans if end >= timeline.start],
            truncated=reply.truncated,
            times=self.times,
            scores=reply.scores.tolist(),
            keyframes=[[timeline.times[frame] for frame in layer] for layer in reply.keyframes],
            gates=word_gates(processor.tokenizer, voters[own], gates) if gates else [],
        )


class Chat:
    """A conversation about a video. A turn that fails or is interrupted leaves it as it was.

    Attributes:
        history: The answers so far, each with its question.
    """

    def __init__(self, video: Video, earlier: Sequence[tuple[str, str]] = ()) -> None:
        self.history: list[Answer] = []
        self._video = video
        self._cache = video._encoded.lend()
        self._seen = video._encoded.tokens  # what the cache holds
        self._unseen = _turns(video._owner.processor.builder, earlier)  # what arrives with the next question

    def ask(
        self, question: str, *, max_new_tokens: int | None = None, stream: Stream | None = None, **generation: Any
    ) -> Answer:
        """The next turn. The arguments are those of `Video.ask`."""
        owner, later_turn = self._video._owner, bool(self.history or self._unseen.ids)
        processor = owner.processor
        turn = processor.builder.question(checked([question], "question")[0], later_turn)
        new = Tokens(ids=self._unseen.ids + turn.ids, voters=self._unseen.voters + turn.voters)
        new.labels = self._unseen.labels + turn.labels
        with self._video._running():
            cache = self._cache.fork()
            options = {"max_new_tokens": max_new_tokens, **generation}
            (reply,) = generate(owner, cache, self._seen, [question], [new], stream, **options)
        answer = self._video._answer(question, turn.ids, reply, later_turn)

        builder = processor.builder
        new.add(reply.tokens + ([] if reply.tokens[-1] == builder.stop_id else builder.answer_end))
        if len(cache.sequences) == 1:  # After a beam search the cache is not the winner's, so the turn runs again.
            used = cache.columns - len(self._seen)
            self._cache, self._seen = cache, self._seen + new.ids[:used]
            new = Tokens(ids=new.ids[used:], voters=new.voters[used:], labels=new.labels[used:])
        self._unseen = new
        self.history.append(answer)
        return answer


def _turns(builder: PromptBuilder, earlier: Sequence[tuple[str, str]]) -> Tokens:
    tokens = Tokens()
    for turn, (question, answer) in enumerate(earlier):
        tokens.add(builder.question(check_text(question, "a question"), turn > 0).ids, voting=True)
        tokens.add(builder.answer(check_text(answer, "an answer"), ended=True))
    return tokens


def checked(texts: Sequence[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"give a list of texts, not the one {name} {texts!r}")
    checked = [check_text(text, f"the {name}") for text in texts]
    if not all(text.strip() for text in checked):
        raise ValueError(f"the {name} is empty")
    return checked
