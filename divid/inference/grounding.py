"""Grounding for a model that cannot write timestamps: ask each frame if it shows the query, and find the best run."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from divid.inference.encoded.encoding import Encoded, Timeline
from divid.inference.encoded.verdict import check_finite, yes_against_no
from divid.inference.likeness import Likeness
from divid.model.generation.encoding import encode_stills
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing.cutting import FrameTimes
from divid.model.processing.processor import DividProcessor
from divid.model.processing.script import Script
from divid.model.rows.frames import Frames, VideoRows
from divid.model.running import unwrapped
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
        encoded: Encoded,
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
        in_full = frames.whole(unwrapped(model), self.asked)[self.asked]
        whole = VideoRows(per_frame=in_full.shape[1], end_rows=int(config.video_end_row))
        framing = encoded.framing and encoded.framing.still()
        still = Script(processor).video(FrameTimes.of([0.0], framing), rows=whole).ids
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
