"""Grounding for a model that cannot write timestamps: ask each frame if it shows the query, and find the best run."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from divid.inference.encoded_video import EncodedVideo, Timeline
from divid.model.frames import Frames
from divid.model.geometry import FrameTimes, FrameTokens
from divid.model.modeling import DividForConditionalGeneration
from divid.model.prefill import encode_stills
from divid.model.processing import DividProcessor
from divid.model.running import check_finite, unwrapped
from divid.model.verdict import yes_against_no
from divid.progress import track

_FRAMES_A_BATCH = 16
_SHARE_SEEN_IN_FULL = 3 / 8


class FrameScorer:
    """Frames as pictures by themselves, in high resolution: encoded once, for all queries.

    A model with a shortlist asks only the frames that differ most from each other, and infers the others' scores from
    how alike they look. Asking the coarse frames themselves tells next to nothing.

    Attributes:
        asked: The frames that are seen in full.
    """

    def __init__(
        self,
        model: DividForConditionalGeneration,
        processor: DividProcessor,
        encoded: EncodedVideo,
        likely: Sequence[int] = (),
    ) -> None:
        """The frames that are `likely` to show a query are asked in any case."""
        self._model, self._processor = model, processor
        config, frames = model.config, encoded.frames
        self.asked, self._likeness = list(range(len(frames))), None
        if 0 < config.shortlist < len(frames):
            check_finite(frames.features)
            self._likeness = Likeness(frames.features.flatten(1).cpu())
            self.asked = self._likeness.most_telling(
                max(config.shortlist, round(_SHARE_SEEN_IN_FULL * len(frames))), likely
            )
        in_full = unwrapped(model).frame_encoder.in_full(frames, self.asked)[self.asked]
        whole = FrameTokens(per_frame=in_full.shape[1], end_rows=int(config.video_end_row))
        framing = encoded.prefix.framing.still()
        still = replace(processor.builder, frame_tokens=whole).video(FrameTimes([0.0], framing)).ids
        self._batches = [
            encode_stills(unwrapped(model), still, Frames(features), whole, framing)
            for features in track(in_full.split(_FRAMES_A_BATCH), "Looking at each frame")
        ]

    def scores(self, query: str) -> list[float]:
        """Each frame's logit of yes against no."""
        question = self._processor.prompts.ask_presence(query)
        verdicts = (yes_against_no(self._model, self._processor, cache, question) for cache in self._batches)
        scores = [score for batch in verdicts for score in batch.tolist()]
        return scores if self._likeness is None else self._likeness.spread(self.asked, scores)


def best_span(scores: Sequence[float], timeline: Timeline, *, fitted: bool = False) -> tuple[float, float]:
    """The run of frames that stands out. A frame reaches halfway to its neighbours.

    `fitted` takes the run for which one level inside and a lower one outside fit the scores best, so it may be of any
    length. Models without a shortlist keep the run that they always gave: the greatest sum of (z-score - 0.5).
    """
    values = np.asarray(scores)
    if not values.std() > 0:
        return timeline.start, timeline.end
    sums = np.concatenate([[0], np.cumsum((values - values.mean()) / values.std() - (0 if fitted else 0.5))])
    if fitted:
        firsts, stops = np.triu_indices(len(sums), 1)
        inside = stops - firsts
        best = ((sums[stops] - sums[firsts]) / np.sqrt(inside * np.maximum(len(values) - inside, 1))).argmax()
        first, stop = int(firsts[best]), int(stops[best])
    else:
        stop = 1 + int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax())
        first = int(sums[:stop].argmin())
    edges = [timeline.start, *((a + b) / 2 for a, b in pairwise(timeline.times)), timeline.end]
    return max(edges[first], timeline.start), max(edges[stop], timeline.start)


_NOISE = 0.02  # The share of a score's variance that looks do not explain.
_OFFSET = 4  # The variance of a level that all frames share.


class Likeness:
    """Scores for all frames from those of a few: a Gaussian process over how alike the coarse frames look.

    Nothing here depends on a query, so all queries share the frames that are seen in full.
    """

    def __init__(self, looks: Tensor) -> None:
        """`looks` is [frames, width]."""
        distances = torch.cdist(looks.double(), looks.double(), compute_mode="donot_use_mm_for_euclid_dist").square()
        typical = distances[distances > 0].mean() if distances.any() else 1
        self._kernel = (-distances / typical).exp()

    def most_telling(self, count: int, first: Sequence[int] = ()) -> list[int]:
        """At most `count` frames: the `first`, then each that those before it say least about, like a brief event."""
        rest, chosen = self._kernel.clone(), list[int]()
        left = torch.ones(len(rest), dtype=torch.bool)
        while len(chosen) < count and left.any():
            least_known = int(rest.diagonal().masked_fill(~left, -1).argmax())
            chosen.append(frame := next((frame for frame in first if left[frame]), least_known))
            rest -= rest[frame].outer(rest[frame]) / (rest[frame, frame] + _NOISE)
            left &= self._kernel[frame] < 1
        return sorted(chosen)

    def spread(self, frames: Sequence[int], scores: Sequence[float]) -> list[float]:
        """Every frame's score, given those of `frames`. These, and frames that look the same, keep theirs."""
        known, rows = torch.tensor(scores, dtype=torch.float64), self._kernel[list(frames)]
        covariance = rows[:, list(frames)] + _OFFSET + _NOISE * torch.eye(len(known))
        inferred = known.mean() + torch.linalg.solve(covariance, known - known.mean()) @ (rows + _OFFSET)
        likeness, nearest = rows.max(0)
        return torch.where(likeness == 1, known[nearest], inferred).tolist()
