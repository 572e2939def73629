"""Answering many videos' questions in any number of processes, and resuming, for `divid eval` and `divid batch`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from divid.evaluation.groups import Group
from divid.evaluation.ranks import Ranks
from divid.evaluation.results import OutputFolder, VideoResults
from divid.progress import track
from divid.storage.files import remove


class Answerer(Protocol):
    def run(self, groups: Sequence[Group]) -> Iterator[VideoResults | str]:
        """Each group's results, or why its video cannot be read."""


@contextmanager
def answered(
    ranks: Ranks,
    answerer: Answerer,
    groups: Sequence[Group],
    folder: OutputFolder,
    record: Mapping[str, Any],
    *,
    stale: Sequence[Path] = (),
    **notes: object,
) -> Iterator[dict[str, str]]:
    """Put the results of every group that lacks them into `folder`, which stays claimed for the block.

    It yields why some groups have none, by their names. `record` is all that decides the answers, and the files that
    would go `stale` are removed first.
    """
    if any(other != record for other in ranks.gather(record)):
        raise ValueError("the ranks differ in their model, annotations or settings; give all of them the same")
    with ExitStack() as held:

        def begin() -> list[int]:
            held.enter_context(folder.claim(record, **notes))
            to_do = [index for index, group in enumerate(groups) if not folder.is_done(group)]
            remove(*stale)
            if len(to_do) < len(groups):
                print(f"resuming: {len(groups) - len(to_do):,} of {len(groups):,} videos are done", file=sys.stderr)
            return to_do

        share, problems = [groups[index] for index in ranks.from_first(begin)[ranks.index :: ranks.count]], {}
        for results, group in zip(track(answerer.run(share), "Answering", len(share)), share, strict=True):
            if isinstance(results, str):
                problems[group.name] = results
            else:
                folder.write(group, results)
        yield {name: problem for own in ranks.gather(problems) for name, problem in own.items()}
