"""The converted model on a lesson: it votes, sees its shortlist, and is led through the teacher's answers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divid.model.batch import IGNORED, Sequence, Text
from divid.model.frames import Frames
from divid.model.keyframes import encode_keyframes
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prefill import Ballot, Votes, ballots, prefill, run_voters, shortlist
from divid.model.processing import DividProcessor
from divid.model.shortlist import vote_logits
from divid.training.distill.lesson import Lesson
from divid.training.distill.questions import Question

_VOTE_SCALE = 4  # The vote's weights must grow larger than the others, at the same learning rate.


class Attempt(NamedTuple):
    """By question."""

    divergences: Tensor
    ballots: list[Ballot]
    shortlists: list[list[int]]


def attempt(
    model: DividForConditionalGeneration, processor: DividProcessor, lesson: Lesson, *, control: bool = False
) -> Attempt:
    """With `control`, the vote is as usual, and then each coarse frame is replaced by that of its nearest keyframe."""
    builder = processor.builder
    times = processor.reader.times(lesson.times, size=lesson.size, durations=[lesson.duration])
    shown = builder.video(times)
    video = Sequence.video_of(shown.ids, shown.lead_tokens, len(times), times.framing)
    coarse, full = (features.to(model.device, model.dtype) for features in (lesson.coarse, lesson.full))
    frames = Frames(coarse, [video], source=full)
    frames.full.put(list(video.frames), [full])

    asked = [np.array(builder.question(question.text).ids) for question in lesson.questions]
    prompts = [Text(tokens, np.ones(len(tokens), bool)) for tokens in asked]
    context = run_voters(model, [video.then(prompt) for prompt in prompts], frames, None)
    votes = ballots(context, context.neutral_scores)
    with torch.no_grad():
        shortlists = [
            shortlist(model, frames, Ballot(b.frames, b.attention.detach(), b.neutral.detach())) for b in votes
        ]
    neutral = {layer: scores.detach() for layer, scores in context.neutral_scores.items()}

    sequences = []
    for prompt, answer in zip(prompts, lesson.answers(), strict=True):
        sequence = video.then(prompt + Text(np.array(answer), np.zeros(len(answer), bool)))
        sequences.append(replace(sequence, labels=np.r_[np.full(len(sequence.tokens) - len(answer), IGNORED), answer]))

    def logits(own: list[Sequence], chosen: list[list[int]], seen: Frames) -> Tensor:
        with torch.no_grad():  # Nothing that learns is in the keyframes' pass.
            keyframes = encode_keyframes(model, own, frames, chosen, None)
        torch.clear_autocast_cache()
        predicted = prefill(model, own, seen, None, Votes(chosen, neutral), keyframes, np.zeros(0, np.int64))[
            0
        ].predicted
        assert predicted is not None
        return predicted

    if not control:
        return Attempt(lesson.divergences(logits(sequences, shortlists, frames)), votes, shortlists)
    each = []
    for sequence, chosen in zip(sequences, shortlists, strict=True):
        nearest = [min(chosen, key=lambda keyframe: abs(keyframe - frame)) for frame in video.frames]
        each.append(logits([sequence], [chosen], Frames(coarse[nearest], [video])))
    return Attempt(lesson.divergences(torch.cat(each)), votes, shortlists)


class Student(nn.Module):
    """What the trainer trains. The vote is a parameter here, and the model's buffer follows it."""

    def __init__(self, model: DividForConditionalGeneration, processor: DividProcessor, vote_weight: float) -> None:
        super().__init__()
        assert model.vote is not None
        self.model, self._processor, self._vote_weight = model, processor, vote_weight
        self.vote = nn.Parameter(model.vote.weight.float() / _VOTE_SCALE)

    def forward(self, lessons: list[Lesson]) -> dict[str, Tensor]:
        self.update_vote()
        losses = []
        for lesson in lessons:
            tried = attempt(self.model, self._processor, lesson)
            votes = [self._vote_loss(*pair) for pair in zip(lesson.questions, tried.ballots, strict=True)]
            losses.append(tried.divergences.mean() + self._vote_weight * torch.stack(votes).sum() / 4)
        return {"loss": torch.stack(losses).mean()}

    @torch.no_grad()
    def update_vote(self) -> None:
        assert self.model.vote is not None
        self.model.vote.weight.copy_(_VOTE_SCALE * self.vote)

    def _vote_loss(self, question: Question, ballot: Ballot) -> Tensor:
        log_probs = F.log_softmax(vote_logits(_VOTE_SCALE * self.vote, ballot.attention, ballot.neutral), 0)
        if question.kind == "open":
            return 0 * log_probs[0]
        wanted = question.decisive or [[-1]]
        return -torch.stack([log_probs[list(frames)].logsumexp(0) for frames in wanted]).mean()
