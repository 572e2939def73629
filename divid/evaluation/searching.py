"""Answering one video's queries with `divid search`, in place of the model's own grounding."""

from collections.abc import Iterator, Sequence
from functools import partial

from divid.data.prompts import Prompts
from divid.evaluation.groups import Group, unless_unreadable
from divid.evaluation.results import Result, VideoResults
from divid.searching.index import Index
from divid.searching.searcher import Searcher
from divid.video.read import stream_frames


class SearchAsker:
    """It serves as an `Asker`. A benchmark's queries do occur, so a search that finds nothing gives its best guess."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    def run(self, groups: Sequence[Group]) -> Iterator[VideoResults | str]:
        """Each group's results, or why its video cannot be read."""
        return (unless_unreadable(group, partial(self._search, group)) for group in groups)

    def _search(self, group: Group) -> VideoResults:
        first, queries = group.first, [str(sample.query) for sample in group.samples]
        assert first.source is not None
        stamp = group.stamp()
        duration = stream_frames(first.source, 1, start=first.start, end=first.end).duration  # It checks the window.
        index, window = Index(self._searcher.matcher, first.source), (first.start or 0, first.end or duration)
        found = self._searcher.find(index, queries, window=window, best_guess=True)
        results = [
            Result(
                id=sample.id,
                question=query,
                text=Prompts().answer_grounding(one.spans),
                truncated=False,
                spans=one.spans,
                source="scores",
                scores=one.found.odds.tolist(),
            )
            for sample, query, one in zip(group.samples, queries, found, strict=True)
        ]
        times = found[0].footage.times.tolist()
        return VideoResults(stamp=stamp, duration=duration, times=times, results=results)
