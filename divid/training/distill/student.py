"""The converted model on a lesson: it sees a shortlist for each question, and is led through the teacher's answers."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from divid.model.batch import IGNORED, Sequence, Text
from divid.model.frames import Frames
from divid.model.keyframes import encode_keyframes
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prefill import Ballot, Votes, ballots, prefill, run_voters, shortlist
from divid.model.processing import DividProcessor
from divid.model.running import evaluating
from divid.model.shortlist import covering_shortlist
from divid.training.distill.lesson import Lesson


class Attempt:
    """The passes of `model` on one lesson. Lists go by question."""

    def __init__(self, model: DividForConditionalGeneration, processor: DividProcessor, lesson: Lesson) -> None:
        builder = processor.builder
        times = processor.reader.times(lesson.times, size=lesson.size, durations=[lesson.duration])
        shown = builder.video(times)
        self._model, self._lesson = model, lesson
        self._video = Sequence.video_of(shown.ids, shown.lead_tokens, len(times), times.framing)
        coarse, full = (features.to(model.device, model.dtype) for features in (lesson.coarse, lesson.full))
        self._frames = Frames(coarse, [self._video], source=full)
        if len(full):
            self._frames.full.put(list(self._video.frames), [full])
        asked = [np.array(builder.question(question.text).ids) for question in lesson.questions]
        self._prompts = [Text(tokens, np.ones(len(tokens), bool)) for tokens in asked]

    def vote(self) -> tuple[list[Ballot], Votes]:
        """As when the model answers."""
        with evaluating(self._model):
            context = run_voters(self._model, list(map(self._video.then, self._prompts)), self._frames, None)
            cast = ballots(context, context.neutral_scores)
            return cast, Votes([shortlist(self._model, self._frames, one) for one in cast], context.neutral_scores)

    def ideal_votes(self) -> Votes:
        """Those of a vote that finds every insert. Every third question about one goes without it instead.

        The temporal branch alone then shows what is asked about, so it cannot learn to be ignored.
        """
        config, questions, frames = self._model.config, self._lesson.questions, self._frames
        inserts = sorted({run[0] for question in questions for run in question.decisive})
        usual, found = (
            covering_shortlist(singled_out, frames.unlike(self._video.frames), frames.same_as, config.shortlist)
            for singled_out in ([], inserts)
        )
        shortlists = [found if one.decisive and at % 3 else usual for at, one in enumerate(questions)]
        if config.num_keyframes < config.shortlist:  # Layers choose, and compare with the neutral question to do so.
            return Votes(shortlists, {layer: x.clone() for layer, x in self.vote()[1].neutral_scores.items()})
        alike = torch.ones(1, len(frames), device=frames.device)
        return Votes(shortlists, dict.fromkeys(range(config.text_config.num_hidden_layers), alike))

    def divergences(self, votes: Votes, *, control: bool = False) -> Tensor:
        """From the teacher. With `control`, each coarse frame is replaced by that of its nearest keyframe."""
        sequences = []
        for prompt, answer in zip(self._prompts, self._lesson.answers(), strict=True):
            sequence = self._video.then(prompt + Text(np.array(answer), np.zeros(len(answer), bool)))
            labels = np.r_[np.full(len(sequence.tokens) - len(answer), IGNORED), answer]
            sequences.append(replace(sequence, labels=labels))
        if not control:
            return self._lesson.divergences(self._logits(sequences, votes, self._frames))
        logits = dict[int, Tensor]()
        for chosen in set(map(tuple, votes.shortlists)):
            own = [at for at, other in enumerate(votes.shortlists) if tuple(other) == chosen]
            nearest = [min(chosen, key=lambda keyframe: abs(keyframe - frame)) for frame in self._video.frames]
            copies = Frames(self._frames.features[nearest], [self._video])
            each = self._logits(
                [sequences[at] for at in own], replace(votes, shortlists=[[*chosen]] * len(own)), copies
            )
            logits.update(zip(own, each.split([self._lesson.lengths[at] for at in own]), strict=True))
        return self._lesson.divergences(torch.cat([logits[at] for at in sorted(logits)]))

    def _logits(self, sequences: list[Sequence], votes: Votes, seen: Frames) -> Tensor:
        with evaluating(self._model):  # Nothing that learns is in the keyframes' pass.
            keyframes = encode_keyframes(self._model, sequences, self._frames, votes.shortlists, None)
        torch.clear_autocast_cache()
        keyframes = replace(keyframes, tables=[table.clone() for table in keyframes.tables])
        logits, _ = prefill(self._model, sequences, seen, None, votes, keyframes, np.zeros(0, np.int64))
        assert logits.predicted is not None
        return logits.predicted


class Student(nn.Module):
    """What the trainer trains. Its loss is the mean KL divergence from the teacher."""

    def __init__(self, model: DividForConditionalGeneration, processor: DividProcessor) -> None:
        super().__init__()
        self.model, self._processor = model, processor

    def forward(self, lessons: list[Lesson]) -> dict[str, Tensor]:
        attempts = [Attempt(self.model, self._processor, lesson) for lesson in lessons]
        return {"loss": torch.stack([one.divergences(one.ideal_votes()).mean() for one in attempts]).mean()}
