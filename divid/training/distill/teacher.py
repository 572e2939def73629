"""The source model, which sees every frame in full, and turns clips into lessons."""

import hashlib
import re
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from divid.model.batch import Sequence
from divid.model.conversion import reconfigured
from divid.model.frames import Frames
from divid.model.generation.decode import decode
from divid.model.geometry import FrameTimes
from divid.model.kv_cache import DividCache
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prefill import encode_video
from divid.model.processing import DividProcessor
from divid.model.prompt import Tokens, pad
from divid.training.distill.lesson import Lesson
from divid.training.distill.questions import NAME_IT, Question
from divid.video.types import Clip

_TOP_TOKENS = 64
_FULL = {"framework": "full", "selection": "top_k", "shortlist": 0, "filler_frames": 0}
_FULL |= dict.fromkeys(("contextual_keyframes", "joint_keyframes", "distilled"), False)


class Teacher:
    """It runs on the student's frozen weights, and remembers each frame's features until `forget`."""

    def __init__(self, student: DividForConditionalGeneration, processor: DividProcessor, answer_tokens: int) -> None:
        self._student, self._model = student, reconfigured(student, fresh=True, **_FULL).eval()
        if student.in_int8:
            self._model.use_int8()
        self._reader, self._most = processor.reader, answer_tokens
        self._builder = replace(processor.builder, frame_tokens=self._model.method.frame_tokens())
        self._seen: dict[tuple[bytes, int], Tensor] = {}

    def forget(self) -> None:
        self._seen.clear()

    @torch.inference_mode()
    def drill(self, clip: Clip, questions: list[Question]) -> Lesson:
        return Lesson(
            times=clip.times.tolist(),
            duration=float(clip.duration),
            size=(clip.frames.shape[1], clip.frames.shape[2]),
            questions=questions,
            coarse=self._features(clip, self._student.tower.coarse_size),
        )

    @torch.inference_mode()
    def lesson(self, clip: Clip, questions: list[Question], *, held_out: bool) -> Lesson:
        tower, times = self._student.tower, self._reader.times_of(clip)
        full, texts = self._features(clip, tower.size), [question.text for question in questions]
        answers, logits = self._answer(full, times, texts, self._most)
        top = logits.float().log_softmax(1).topk(min(_TOP_TOKENS, logits.shape[1]))
        lesson = replace(
            self.drill(clip, questions),
            lengths=list(map(len, answers)),
            full=full,
            tokens=torch.tensor([token for answer in answers for token in answer]),
            top_tokens=top.indices,
            top_log_probs=top.values,
        )
        if not held_out:
            return lesson
        count = min(frames_of_equal_cost(self._student), len(times))
        few = ((2 * np.arange(count) + 1) * len(times) // (2 * count)).tolist()
        framing = tower.geometry.part(times.framing, few)
        few_times = FrameTimes([times[frame] for frame in few], framing, [(count, clip.duration)])
        _, logits = self._answer(full[few], few_times, texts, self._most, answers)
        return replace(lesson, fewer_frames=lesson.divergences(logits).tolist())

    @torch.inference_mode()
    def name(self, picture: Image.Image) -> str:
        """A few words for what the picture shows."""
        clip = self._reader.read(picture)
        (answer,), _ = self._answer(
            self._features(clip, self._student.tower.size), self._reader.times_of(clip), [NAME_IT], 6
        )
        words = re.findall(r"\w+", self._builder.safe.decode(answer).lower())
        return " ".join([word for word in words if word not in ("a", "an", "the")][:3]) or "picture"

    def _features(self, clip: Clip, size: int) -> Tensor:
        tower = self._student.tower
        frames = list(tower.geometry.frames(torch.tensor(clip.frames).permute(0, 3, 1, 2)))
        keys = [(hashlib.sha256(frame.contiguous().numpy().data).digest(), size) for frame in frames]
        new = list({key: frame for key, frame in zip(keys, frames, strict=True) if key not in self._seen}.items())
        for first in range(0, len(new), count := tower.chunk(size)):
            chunk = dict(new[first : first + count])
            features = self._student.frame_encoder.connect(tower(torch.stack(list(chunk.values())), size))
            self._seen.update(zip(chunk, features, strict=True))
        return torch.stack([self._seen[key] for key in keys])

    def _answer(
        self, features: Tensor, times: FrameTimes, questions: list[str], most: int, given: list[list[int]] | None = None
    ) -> tuple[list[list[int]], Tensor]:
        """The greedy answers, or those that are `given`, and the logits before each of their tokens."""
        model, shown = self._model, self._builder.video(times)
        video = Sequence.video_of(shown.ids, shown.lead_tokens, len(times), times.framing)
        cache: DividCache = encode_video(model, [video], Frames(features, [video]), 0).fork([0] * len(questions))
        asked: list[Tokens] = [self._builder.question(question) for question in questions]
        inputs = pad(asked, [0] * len(asked), self._builder.pad_id)
        masks = inputs["attention_mask"], inputs["voter_mask"]
        logits = model(inputs["input_ids"], *masks, cache=cache, logits_to_keep=1).logits[:, 0]
        answers, steps, open_ = [list[int]() for _ in asked], [list[Tensor]() for _ in asked], list(range(len(asked)))
        while True:
            for index, own in zip(open_, logits, strict=True):
                answers[index].append(int(own.argmax()) if given is None else given[index][len(answers[index])])
                steps[index].append(own)
            going = [
                at for at, i in enumerate(open_) if answers[i][-1] != self._builder.stop_id and len(answers[i]) < most
            ]
            if not going:
                return answers, torch.stack([step for own in steps for step in own])
            if len(going) < len(open_):
                cache, open_ = cache.fork(going), [open_[at] for at in going]
            logits = decode(model, [cache], torch.tensor([answers[index][-1] for index in open_]))


def frames_of_equal_cost(student: DividForConditionalGeneration) -> int:
    """How many frames in full cost the tower about as many FLOPs as the student's coarse frames and its shortlist."""
    tower, vision = student.tower, student.config.vision_config

    def flops(size: int) -> int:
        patches = (size // vision.patch_size) ** 2
        return patches * (6 * (tower.width // student.config.pixel_shuffle**2) + patches)

    coarse = student.method.frames_read() * flops(tower.coarse_size) / flops(tower.size)
    return student.config.shortlist + round(coarse)
