"""Fitting the vote: a logistic regression from each head's attention to the frames that decide a question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from divid.model.shortlist import vote_gains, vote_logits
from divid.training.distill.lesson import Lesson
from divid.training.distill.student import Attempt

_PENALTIES = (3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
_FOLDS = 3


class Example(NamedTuple):
    """One question's `vote_gains`, and which of its frames are right. The last entry stands for none of them."""

    take: int
    gains: Tensor
    right: Tensor


def examples(take: int, lesson: Lesson, attempt: Attempt) -> Iterator[Example]:
    """One for each insert that a question names, and for each question about the whole video."""
    for question, ballot in zip(lesson.questions, attempt.vote()[0], strict=True):
        for frames in [[-1]] if question.kind == "whole" else question.decisive:
            right = torch.zeros(len(ballot.frames) + 1, dtype=torch.bool)
            right[list(frames)] = True
            yield Example(take, vote_gains(ballot.attention, ballot.neutral).cpu(), right)


def fit(known: Sequence[Example]) -> Tensor:
    """[layers, heads], under the weight decay that does best on takes that it has not seen."""

    def unseen_loss(penalty: float) -> float:
        total = 0.0
        for fold in range(_FOLDS):
            seen, unseen = ([one for one in known if (one.take % _FOLDS == fold) == out] for out in (False, True))
            total += float(_Examples(unseen).loss(_Examples(seen).solve(penalty))) if seen and unseen else 0
        return total

    return _Examples(known).solve(min(_PENALTIES, key=unseen_loss))


class _Examples:
    """Stacked by their number of frames."""

    def __init__(self, known: Sequence[Example]) -> None:
        groups = [[one for one in known if len(one.right) == size] for size in sorted({len(x.right) for x in known})]
        self._stacks = [(torch.stack([x.gains for x in own]), torch.stack([x.right for x in own])) for own in groups]
        self._shape = known[0].gains.shape[:2]

    def loss(self, weight: Tensor) -> Tensor:
        log_probs = [(F.log_softmax(vote_logits(weight, gains), 1), right) for gains, right in self._stacks]
        return -torch.cat([each.masked_fill(~right, -torch.inf).logsumexp(1) for each, right in log_probs]).mean()

    def solve(self, penalty: float) -> Tensor:
        weight = torch.zeros(self._shape, requires_grad=True)
        optimizer = torch.optim.LBFGS([weight], max_iter=100, line_search_fn="strong_wolfe")

        def step() -> Tensor:
            optimizer.zero_grad()
            (total := self.loss(weight) + penalty * weight.square().sum()).backward()
            return total

        with torch.autocast("cpu", enabled=False):
            optimizer.step(step)
        return weight.detach()
