"""A lesson: one clip as the student gets it, some questions, and the teacher's answers. Its file is safetensors."""

import json
from dataclasses import astuple, dataclass, field, fields
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from divid.model.geometry import Size
from divid.storage.files import atomic_file
from divid.storage.versions import check_version
from divid.training.distill.questions import Question

_VERSION = 1
_HEADER = "divid_lesson"
_nothing = partial(torch.empty, 0)


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """The tensors about answers hold all answers' tokens, one answer after the other.

    A drill is a lesson for the vote alone. It has no answers, and no frames in full.
    """

    times: list[float]  # of the pictures
    duration: float
    size: Size
    questions: list[Question]
    coarse: Tensor  # the connector's output [frames, tokens, hidden]
    full: Tensor = field(default_factory=_nothing)
    lengths: list[int] = field(default_factory=list)  # of the answers
    tokens: Tensor = field(default_factory=_nothing)
    top_tokens: Tensor = field(default_factory=_nothing)  # [tokens, the teacher's likeliest]
    top_log_probs: Tensor = field(default_factory=_nothing)
    fewer_frames: list[float] = field(default_factory=list)  # if held out, the teacher's divergences on fewer frames

    def write(self, path: Path) -> None:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        tensors = {name: value.cpu().contiguous() for name, value in values.items() if isinstance(value, Tensor)}
        header = {name: value for name, value in values.items() if name not in tensors}
        header |= {"version": _VERSION, "questions": [astuple(question) for question in self.questions]}
        with atomic_file(path) as staged:
            save_file(tensors, staged, {_HEADER: json.dumps(header)})

    @classmethod
    def read(cls, path: Path) -> "Lesson":
        with safe_open(path, "pt") as file:
            values = json.loads(file.metadata()[_HEADER])
            check_version(values.pop("version"), _VERSION, "lesson")
            values |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return cls(**values | {"questions": [Question(*question) for question in values["questions"]]})

    def answers(self) -> list[list[int]]:
        return [answer.tolist() for answer in self.tokens.split(self.lengths)]

    def divergences(self, logits: Tensor) -> Tensor:
        """Each answer's mean KL divergence from the teacher, given logits [tokens, vocabulary].

        All tokens but the teacher's likeliest count as one.
        """
        log_probs = logits.float().log_softmax(1)
        top, theirs = self.top_tokens.to(logits.device), self.top_log_probs.to(logits.device)
        rest = log_probs.scatter(1, top, -1e9).logsumexp(1)
        their_rest = (1 - theirs.exp().sum(1)).clamp(min=0)
        each = (theirs.exp() * (theirs - log_probs.gather(1, top))).sum(1) + torch.xlogy(their_rest, their_rest)
        return torch.stack([answer.mean() for answer in (each - their_rest * rest).split(self.lengths)])
