"""A video as AKS reads it: an image-text encoder scores its frames for a question, and the model sees those chosen."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divid.inference.answer import Answer
from divid.inference.encoded_video import encode, thumbnail
from divid.inference.grounding import Finders
from divid.inference.per_question import PerQuestionVideo
from divid.inference.speech import Speech
from divid.inference.video import Video
from divid.model.baselines.aks import choose_frames
from divid.model.frames import FrameCache
from divid.model.loading import Loaded
from divid.model.running import unwrapped
from divid.model.tower import same_as
from divid.storage.files import StrPath
from divid.video.read import read_frames
from divid.video.types import Clip


class ChosenVideo(PerQuestionVideo):
    """Each frame is scored once and goes through the tower at most once. An answer's `keyframes` are its choice."""

    def __init__(
        self,
        owner: Loaded,
        finders: Finders,
        clip: Clip,
        start: float | None,
        end: float | None,
        system: str | None,
        speech: Speech,
    ) -> None:
        self._belong_to(owner, finders)
        self._clip, self._where, self._speech = clip, (start, end, system), speech
        self._matcher = matcher = finders.matcher()
        self._model = unwrapped(owner.model)
        self._frames = list(owner.processor.geometry.frames(torch.tensor(clip.frames).permute(0, 3, 1, 2)))
        self._times = list(owner.processor.reader.times_of(clip))
        self._embeddings = matcher.embed_frames(read_frames(clip, len(clip.times), size=matcher.size).frames)
        threshold = self._model.config.change_threshold
        self._same_as = same_as(self._frames, torch.tensor(threshold) if threshold else None)
        self._features = FrameCache(len(self._frames))
        self._last: tuple[object, Video] | None = None

    @property
    def times(self) -> list[float]:
        return list(self._times)

    @property
    def duration(self) -> float:
        return float(self._clip.duration)

    @property
    def window(self) -> tuple[float, float]:
        return float(self._where[0] or 0), float(min(self._where[1] or self.duration, self.duration))

    @property
    def thumbnails(self) -> NDArray[np.uint8]:
        return torch.stack([thumbnail(frame) for frame in self._frames]).numpy()

    @property
    def nbytes(self) -> int:
        return self._clip.frames.nbytes + (0 if self._last is None else self._last[1].nbytes)

    def save(self, path: StrPath) -> None:
        raise ValueError(f"{path}: framework 'aks' encodes other frames for each question, so there is none to save")

    def _seen_for(self, text: str, before: str | None = None) -> Video:
        each = self._model.tower.geometry.pictures
        with self._running():
            (relevance,) = self._matcher.logits(self._matcher.embed_texts([text]), self._embeddings)
            relevance = np.maximum.reduceat(relevance, range(0, len(relevance), each))
            chosen = choose_frames(relevance, self._model.method.frames_read())
            speech = self._speech.text_for(text)
            if self._last is None or self._last[0] != (chosen, speech):
                pictures = np.isin(np.arange(len(self._clip.times)) // each, chosen)
                clip = Clip(self._clip.frames[pictures], self._clip.times[pictures], self._clip.duration)
                encoded = encode(
                    self._model, self._owner.processor, clip, *self._where, self._tower_features(chosen), speech
                )
                self._last = (chosen, speech), Video(self._owner, encoded, self._finders)
            return self._last[1]

    def _tower_features(self, chosen: list[int]) -> Tensor:
        """On a CPU frames go one at a time, so that no answer depends on the questions before it."""
        tower, firsts = self._model.tower, [self._same_as[frame] for frame in chosen]

        def see(frames: list[int]) -> list[Tensor]:
            return [tower(torch.stack([self._frames[frame] for frame in frames]), tower.size)]

        self._features.fill(
            self._features.missing(firsts), see, tower.chunk(tower.size) if self._model.device.type == "cuda" else 1
        )
        return self._features.tables[0][firsts]

    def _told(self, answer: Answer) -> Answer:
        scores = np.interp(self._times, answer.times, answer.scores).tolist() if answer.scores else []
        layers = self._model.config.text_config.num_hidden_layers
        return replace(answer, times=self.times, scores=scores, keyframes=[list(answer.times) for _ in range(layers)])
