"""Finding moments in video files: the index gives every frame's logit, and the model checks a few frames in full."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divid.data.prompts import check_text
from divid.hub.checkpoints import choose_device
from divid.hub.errors import ModelError
from divid.model.geometry import Framing
from divid.model.loading import Loaded, load_for_inference
from divid.model.running import unwrapped
from divid.model.verdict import FrameChecker
from divid.progress import progress
from divid.searching.calibration import Calibrations, Weights
from divid.searching.encoder import Matcher, as_looks, brightened
from divid.searching.engine import Footage, Found, Moment, described, find
from divid.searching.findings import Findings, Hit, Profile
from divid.searching.index import EVERY_S, Index, Window
from divid.searching.likeness import Floats
from divid.speech.transcript import Transcript, find_phrase, spoken_part
from divid.storage.files import StrPath
from divid.video.types import Seconds

_SHARP_S = 0.5
_CLEAR_EDGE = 3.0  # The fall in the encoder's logit from which it can tell on which side of an edge a frame lies.


@dataclass(frozen=True)
class Result:
    """One query in one video. `spans` are those of the moments found, with sharpened ends."""

    footage: Footage
    found: Found
    spans: list[tuple[float, float]]


class Searcher:
    """An encoder, and the model that checks if there is one, for any number of searches."""

    def __init__(self, matcher: Matcher, model: Loaded | None, calibrations: Calibrations) -> None:
        self.matcher, self._model, self._calibrations = matcher, model, calibrations
        self._checker = None if model is None else FrameChecker(model)

    @classmethod
    def load(
        cls,
        model: StrPath | Loaded | None = None,
        encoder: StrPath | None = None,
        check: bool = True,
        device: str | None = None,
        calibration: StrPath | None = None,
    ) -> "Searcher":
        """The arguments are those of `divid.search`."""
        place = model.model.device if isinstance(model, Loaded) and device is None else choose_device(device)
        matcher, calibrations = Matcher(encoder, place), Calibrations(calibration)
        if check and not isinstance(model, Loaded):
            model = Loaded(*load_for_inference(model, device, None))
        return cls(matcher, model if check and isinstance(model, Loaded) else None, calibrations)

    def search(
        self,
        files: Sequence[str],
        findings: Findings,
        top: int | None,
        min_score: float,
        every: float = EVERY_S,
        cache: bool = True,
        hear: Callable[[str], Transcript] | None = None,
    ) -> None:
        """Add to `findings` what its queries find in these files, and in the transcripts that `hear` gives."""
        with progress("Reading the queries"):
            texts = self.matcher.embed_texts([described(check_text(query, "a query")) for query in findings.queries])
            self._weights()  # Another model's calibration is refused now, and not for each file.
        sizes = dict.fromkeys(files, 0)
        for file in files:
            with suppress(OSError):  # Reading it will say why.
                sizes[file] = Path(file).stat().st_size
        with progress("Searching", sum(sizes.values())) as advance:
            for file, size in sizes.items():
                with _noting(findings):
                    index = Index(self.matcher, file, every=every, cache=cache)
                    results = self.find(
                        index,
                        findings.queries,
                        texts,
                        advance=lambda share, size=size: advance(share * size),  # type: ignore[misc]
                        top=top,
                        min_score=min_score,
                    )
                    findings.gaps += index.gaps
                    findings.profiles[file] = [Profile(one.found.odds, *one.footage.edges[[0, -1]]) for one in results]
                    transcript = () if hear is None else hear(file)
                    for query, one in zip(findings.queries, results, strict=True):
                        findings.hits += _hits(query, file, one, transcript, min_score)

    def find(
        self,
        index: Index,
        queries: Sequence[str],
        texts: Floats | None = None,
        *,
        window: Window | None = None,
        advance: Callable[[float], object] = lambda share: None,
        min_score: float = 0.5,
        top: int | None = None,
        best_guess: bool = False,
    ) -> list[Result]:
        """Each query's result. `texts` are their embeddings, and the last three arguments are the engine's."""
        queries = [described(query) for query in queries]
        texts = self.matcher.embed_texts(queries) if texts is None else texts
        edges, rows = index.embeddings(advance, window)
        footage, results = Footage(edges, as_looks(rows)), []
        weights = self._weights()
        for query, text, logits in zip(queries, texts, self.matcher.logits(texts, rows), strict=True):
            if spoken_part(query) and not best_guess:
                results.append(Result(footage, Found.nowhere(len(rows)), []))
                continue
            ask = None if self._checker is None else partial(self._verdict, query, index, footage.times)
            found = find(query, footage, logits, ask, weights, min_score=min_score, top=top, best_guess=best_guess)
            spans = [sharpened(moment, footage, logits, partial(index.logits_at, text)) for moment in found.moments]
            results.append(Result(footage, found, spans))
        return results

    def _weights(self) -> Weights:
        return self._calibrations.weights(self._checker.ids[0] if self._checker else None, self.matcher.ids[0])

    def _verdict(self, query: str, index: Index, times: Seconds, frame: int) -> float:
        assert self._model is not None and self._checker is not None
        model, processor = unwrapped(self._model.model), self._model.processor

        def see() -> tuple[Tensor, Framing]:
            clip = index.frames_at(times[frame : frame + 1], processor.geometry.size_for(index.reel.size))
            pictures = torch.tensor(brightened(clip.frames)).permute(0, 3, 1, 2)
            pixels = torch.stack(list(processor.geometry.frames(pictures)))
            features = model.frame_encoder.connect(model.tower(pixels, model.tower.size))
            return features, processor.reader.times_of(clip).framing

        return self._checker.verdict(query, (index, float(times[frame])), see)


def _hits(query: str, video: str, seen: Result, transcript: Transcript, min_score: float) -> Iterator[Hit]:
    def hit(start: float, end: float, score: float, **heard: Any) -> Hit:
        return Hit(query=query, video=video, start=round(start, 3), end=round(end, 3), score=round(score, 4), **heard)

    yield from (hit(*span, moment.score) for moment, span in zip(seen.found.moments, seen.spans, strict=True))
    for (start, end, words), likeness in find_phrase(transcript, query):
        if likeness >= min_score and start < (last := float(seen.footage.edges[-1])):
            yield hit(max(start, 0), min(max(end, start + 0.1), last), likeness, source="heard", words=words)


def sharpened(
    moment: Moment, footage: Footage, logits: Floats, logits_at: Callable[[Seconds], Floats]
) -> tuple[float, float]:
    """The moment's span. Where the encoder sees an end clearly, the gap between the frames around it is halved."""
    ends, times = list(moment.span(footage)), footage.times
    for side, (inner, step) in enumerate([(moment.frames.start, -1), (moment.frames.stop - 1, 1)]):
        inside = float(times[inner])
        if 0 <= inner + step < len(times):
            outside, low = float(times[inner + step]), logits[inner + step]
        elif abs(ends[side] - inside) > _SHARP_S:  # Nobody has looked at the video's edge yet.
            outside, (low,) = ends[side], logits_at(np.array(ends[side : side + 1]))
        else:
            continue
        if logits[inner] - low >= _CLEAR_EDGE:
            while abs(inside - outside) > _SHARP_S:
                (logit,) = logits_at(np.array([middle := (inside + outside) / 2]))
                inside, outside = (middle, outside) if 2 * logit >= logits[inner] + low else (inside, middle)
            ends[side] = (inside + outside) / 2
    return ends[0], ends[1]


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
