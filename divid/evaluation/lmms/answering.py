"""Answering and scoring questions that see the same video, which is encoded once."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from divid.evaluation.lmms.questions import Question
from divid.inference.model import VideoModel
from divid.inference.video import Video
from divid.model.kv_cache import DividCache
from divid.model.messages import Media
from divid.model.prompt import Tokens, pad
from divid.model.running import evaluating
from divid.video.types import Clip

_ALWAYS = ("max_new_tokens", "min_new_tokens", "num_beams", "repetition_penalty", "no_repeat_ngram_size")
_SAMPLING = ("temperature", "top_p", "top_k")
_MAX_NEW_TOKENS = 1024


@dataclass
class SharedVideo:
    """What `first` shows, for it and for every other question that shows the same."""

    loaded: VideoModel
    first: Question
    frames: int | None
    focus: bool

    def answers(self, questions: Sequence[Question], batch_size: int, options: dict[str, Any]) -> list[str]:
        if not self.first.visuals:
            return [self._answer_unseen(question, options) for question in questions]
        if all(len(question.texts) == 1 for question in questions):
            texts = [question.texts[0] for question in questions]
            return [answer.text for answer in self._video.ask_many(texts, batch_size=batch_size, **options)]
        chats = (self._video.chat(list(zip(q.texts[:-1:2], q.texts[1::2], strict=True))) for q in questions)
        return [chat.ask(question.texts[-1], **options).text for chat, question in zip(chats, questions, strict=True)]

    def losses(self, questions: Sequence[Question], answers: Sequence[str]) -> Iterator[tuple[float, bool]]:
        """Each answer's mean loss, with the token that ends it, and whether greedy decoding would write it."""
        model, builder = self.loaded.model, self.loaded.processor.builder
        times = self.loaded.processor.reader.times_of(self._clip) if self.first.visuals else None
        for question, answer in zip(questions, answers, strict=True):
            tokens = builder.conversation(question.messages(), times, prompt=True)
            tokens.add(target := builder.answer(answer.lstrip(" "), ended=True))
            seen = tokens.lead_tokens + tokens.video_tokens
            new = pad([Tokens(tokens.ids[seen:], tokens.voters[seen:], tokens.labels[seen:])], [0], builder.pad_id)
            with evaluating(model):
                cache = self._cache.fork() if seen else None
                output = model(new["input_ids"], None, new["voter_mask"], cache=cache, logits_to_keep=len(target) + 1)
            logits, wanted = output.logits[0, :-1].float().cpu(), torch.tensor(target)
            yield float(F.cross_entropy(logits, wanted)), torch.equal(logits.argmax(-1), wanted)

    def _answer_unseen(self, question: Question, options: dict[str, Any]) -> str:
        model, processor = self.loaded.model, self.loaded.processor
        inputs = processor.apply_chat_template(question.messages(), add_generation_prompt=True, tokenize=True)
        with evaluating(model):
            tokens = model.generate(**inputs.to(model.device), **options)[0, inputs["input_ids"].shape[1] :]
        return processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    @cached_property
    def _video(self) -> Video:
        (source, start, end), *others = self.first.visuals
        if others:
            return self.loaded.open(self._clip, frames=len(self._clip.times), system=self.first.system)
        options: dict[str, Any] = {"frames": self.frames, "system": self.first.system, "focus": self.focus}
        return self.loaded.open(source, start=start, end=end, **options)

    @cached_property
    def _clip(self) -> Clip:
        """Several videos or images follow one another. An image lasts a second."""
        media = [Media(source, {"start": start, "end": end}) for source, start, end in self.first.visuals]
        clips = self.loaded.processor.reader.read_all(media, self.frames)
        starts = np.cumsum([0.0, *(clip.duration for clip in clips)])
        times = np.concatenate([start + clip.times for start, clip in zip(starts, clips, strict=False)])
        return Clip(np.concatenate([clip.frames for clip in clips]), times, float(starts[-1]))

    @cached_property
    def _cache(self) -> DividCache:
        *system, _ = Question("", system=self.first.system, texts=[""]).messages()
        messages = [*system, {"role": "user", "content": [{"type": "video", "video": self._clip}]}]
        inputs = self.loaded.processor.apply_chat_template(messages, tokenize=True, num_frames=len(self._clip.times))
        return self.loaded.model.encode_video(**inputs)


def generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, unless the task gives a temperature over 0 or asks to sample."""
    if unused := sorted(set(given) - {*_ALWAYS, *_SAMPLING, "do_sample", "until"}):
        warnings.warn(f"Divid does not use these generation_kwargs: {', '.join(unused)}", stacklevel=1)
    temperature = given.get("temperature")
    sampling = bool(given.get("do_sample", temperature)) and temperature != 0
    options = {name: given[name] for name in _ALWAYS + _SAMPLING * sampling if given.get(name) is not None}
    return {"max_new_tokens": _MAX_NEW_TOKENS, "do_sample": sampling, **options}


def cut(text: str, until: str | list[str] | None) -> str:
    """Up to the first stop. lmms-eval gives tasks that name none a blank line, which its Qwen models ignore too."""
    for stop in [until] if isinstance(until, str) else until or ():
        text = text if stop in ("", "\n\n") else text.partition(stop)[0]
    return text
