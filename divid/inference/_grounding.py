"""Grounding for a model that cannot write timestamps: score each frame for the query, then find the best run."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from ..model import DividForConditionalGeneration, DividProcessor, Evidence
from ..model._tokens import pad
from ._encoded import Encoded, Timeline
from ._generating import choices


def query_scores(
    model: DividForConditionalGeneration, processor: DividProcessor, encoded: Encoded, query: str
) -> Tensor:
    inputs = pad([processor._turn(query), processor._turn(processor.prompts.neutral)], [0, 0], processor._pad_id)
    del inputs["labels"]
    model(**inputs, cache=encoded.cache.fork([0, 0]), logits_to_keep=1, evidence=(evidence := Evidence()))
    return (choices(evidence, 0)[0].log() - choices(evidence, 1)[0].log()).mean(0)


def best_span(scores: Sequence[float], timeline: Timeline) -> tuple[float, float]:
    """The run of frames with the greatest sum of (z-score - 0.5). A frame reaches halfway to its neighbours."""
    values = np.asarray(scores)
    if not values.std() > 0:
        return timeline.start, timeline.end
    sums = np.concatenate([[0], np.cumsum((values - values.mean()) / values.std() - 0.5)])
    stop = 1 + int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax())
    first = int(sums[:stop].argmin())
    edges = [timeline.start, *((a + b) / 2 for a, b in pairwise(timeline.times)), timeline.end]
    return max(edges[first], timeline.start), max(edges[stop], timeline.start)
