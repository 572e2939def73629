"""Coarse, then fine: the index makes a shortlist, the model checks each candidate, and its ends are sharpened."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from divid.data.prompts import check_text
from divid.hub.checkpoints import choose_device
from divid.hub.errors import ModelError
from divid.model.loading import Loaded, load_for_inference
from divid.model.running import evaluating
from divid.model.verdict import yes_against_no
from divid.progress import progress, track
from divid.searching.encoder import Floats, Matcher
from divid.searching.findings import Findings, Hit
from divid.searching.index import EVERY_S, Index, Profile
from divid.searching.passages import Passage, confirmed, passages, sharpened
from divid.searching.scoring import least_logit, score
from divid.storage.files import StrPath
from divid.video.read import read_at
from divid.video.types import Clip, Source

_FRAMES_CHECKED, _CHECKED_S = 3, 6.0


class Searcher:
    """The encoder and the model, loaded once for any number of searches. The arguments are those of `divid.search`."""

    def __init__(
        self,
        *,
        model: StrPath | Loaded | None = None,
        encoder: StrPath | None = None,
        check: bool = True,
        every: float = EVERY_S,
        device: str | None = None,
        cache: bool = True,
    ) -> None:
        place = model.model.device if isinstance(model, Loaded) and device is None else choose_device(device)
        self.matcher = Matcher(encoder, place)
        self._index = partial(Index, self.matcher, every=every, cache=cache)
        self._model = None
        if check:
            self._model = model if isinstance(model, Loaded) else Loaded(*load_for_inference(model, device, None))

    def search(self, files: Sequence[str], findings: Findings, top: int | None, min_score: float) -> None:
        """Add to `findings` what its queries find in these files."""
        with progress("Reading the queries"):
            texts = self.matcher.embed_texts([check_text(query, "a query") for query in findings.queries])
        sizes = dict.fromkeys(files, 0)
        for file in files:
            with suppress(OSError):  # Reading it will say why.
                sizes[file] = Path(file).stat().st_size
        with progress("Indexing", sum(sizes.values())) as advance:
            for file, size in sizes.items():
                with _noting(findings):
                    index = self._index(file)
                    findings.profiles[file] = index.profiles(texts, lambda share: advance(share * size))  # noqa: B023
                    findings.gaps += index.gaps

        for number, query in enumerate(findings.queries):
            own = {file: profiles[number] for file, profiles in findings.profiles.items()}
            findings.hits += islice(
                self._hits(query, texts[number], own, min_score, findings, ranked=top is not None), top
            )
        findings.hits.sort(key=lambda hit: -hit.score)

    def ground(
        self, source: Source, queries: Sequence[str], start: float, end: float
    ) -> list[tuple[list[tuple[float, float]], Profile]]:
        """For queries that are known to occur in this window: the spans of each one's hits, or else a best guess."""
        index, texts, results = self._index(source), self.matcher.embed_texts(queries), []
        for query, text, profile in zip(queries, texts, index.profiles(texts, window=(start, end)), strict=True):
            logits_at = partial(index.logits_at, text)
            scored = [
                (self._score(source, query, confirmed(each, profile, logits_at)), each)
                for each in passages(profile, least_logit(0.5, checked=self._model is not None))
            ]
            scored.sort(key=lambda pair: -pair[0])
            kept = [passage for value, passage in scored if value >= 0.5]
            kept = kept or [scored[0][1] if scored else next(passages(profile))]
            sharp = [sharpened(passage, profile, logits_at) for passage in kept]
            results.append(
                ([(min(max(each.start, start), end), max(min(each.end, end), start)) for each in sharp], profile)
            )
        return results

    def _hits(
        self,
        query: str,
        text: Floats,
        profiles: Mapping[str, Profile],
        min_score: float,
        findings: Findings,
        *,
        ranked: bool,
    ) -> Iterator[Hit]:
        """File by file; or `ranked` by the index, so that a search for the first few need not check the rest."""
        floor = least_logit(min_score, checked=self._model is not None)
        candidates = [(file, passage) for file, profile in profiles.items() for passage in passages(profile, floor)]
        if ranked:
            candidates.sort(key=lambda pair: -pair[1].logit)
        for file, passage in track(candidates, f"Checking {query}"):
            with _noting(findings):
                logits_at = partial(self._index(file).logits_at, text)
                best = confirmed(passage, profiles[file], logits_at)
                if best.logit >= floor and (value := self._score(file, query, best)) >= min_score:
                    sharp = sharpened(passage, profiles[file], logits_at)
                    start, end = round(sharp.start, 3), round(sharp.end, 3)
                    yield Hit(query=query, video=file, start=start, end=end, score=round(value, 4))

    def _score(self, source: Source, query: str, passage: Passage) -> float:
        """The model sees a few frames around the peak together, as one short video."""
        if self._model is None:
            return score(passage.logit)
        model, processor = self._model.model, self._model.processor
        start, end = max(passage.start, passage.peak - _CHECKED_S / 2), min(passage.end, passage.peak + _CHECKED_S / 2)
        moments = np.linspace(start, end, 2 * _FRAMES_CHECKED + 1)[1::2]
        clip = read_at(source, moments, size=processor.geometry.size_for)
        try:
            with evaluating(model):
                cache = model.encode_video(**processor("", Clip(clip.frames, moments - moments[0], end - start)))
                verdict = yes_against_no(model, processor, cache, processor.prompts.ask_presence(query))
        except ValueError as error:
            raise ModelError(str(error)) from error
        return score(passage.logit, verdict.item())


@contextmanager
def _noting(findings: Findings) -> Iterator[None]:
    """One bad file does not end a search."""
    try:
        yield
    except ModelError:
        raise
    except (ValueError, OSError) as error:
        if str(error) not in findings.failures:
            findings.failures.append(str(error))
