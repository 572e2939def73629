"""Grounding in an encoded video, for a model that does not write timestamps."""

import warnings
from functools import cached_property, partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from divid.inference.encoded_video import EncodedVideo
from divid.model.geometry import Framing
from divid.model.loading import Loaded
from divid.model.running import check_finite, unwrapped
from divid.model.verdict import FrameChecker
from divid.searching.calibration import Calibrations
from divid.searching.encoder import Matcher, as_looks
from divid.searching.engine import Footage, Found, described, find
from divid.searching.likeness import Floats
from divid.storage.files import StrPath


class Finders:
    """The encoder and the calibration that a video's moments are found with. Videos share the loaded `matchers`."""

    def __init__(
        self,
        owner: Loaded,
        encoder: StrPath | None = None,
        calibration: StrPath | None = None,
        matchers: dict[StrPath | None, Matcher] | None = None,
    ) -> None:
        self._owner, self.encoder, self._matchers = owner, encoder, {} if matchers is None else matchers
        self.calibrations = Calibrations(calibration)

    def matcher(self) -> Matcher:
        if self.encoder not in self._matchers:
            self._matchers[self.encoder] = Matcher(self.encoder, self._owner.model.device)
        return self._matchers[self.encoder]

    def matcher_at_hand(self, without: str) -> Matcher | None:
        """A machine that cannot get the default encoder does `without` it, and is told so."""
        try:
            return self.matcher()
        except FileNotFoundError as error:
            if self.encoder is not None:
                raise
            warnings.warn(f"{without}: {error}", stacklevel=1)
            return None


class Grounder:
    """One video's frames as the engine wants them. Nothing that it keeps depends on a query.

    The default encoder joins only a model that has been calibrated.
    """

    def __init__(self, owner: Loaded, finders: Finders, encoded: EncodedVideo) -> None:
        self._model, self._encoded, self._calibrations = unwrapped(owner.model), encoded, finders.calibrations
        self.checker, self.matcher = FrameChecker(owner), None
        if finders.encoder is not None or self._calibrations.fits(self.checker.ids[0]):
            self.matcher = finders.matcher_at_hand("grounding goes by the model's verdicts alone")

    def find(self, query: str, best_guess: bool) -> tuple[Found, list[tuple[float, float]]]:
        """What the engine found, and the spans of its moments."""
        query, footage = described(query), self.footage(by_encoder=self.matcher is not None)
        weights = self._calibrations.weights(self.checker.ids[0], self.matcher.ids[0] if self.matcher else None)
        found = find(query, footage, self.logits(query), partial(self.verdict, query), weights, best_guess=best_guess)
        return found, [moment.span(footage) for moment in found.moments]

    def footage(self, *, by_encoder: bool) -> Footage:
        timeline = self._encoded.timeline
        looks = as_looks(self._embeddings) if by_encoder else self._own_looks
        return Footage.of_frames(timeline.times, timeline.start, timeline.end, looks)

    def logits(self, query: str) -> Floats | None:
        return self.matcher.logits(self.matcher.embed_texts([query]), self._embeddings)[0] if self.matcher else None

    def verdict(self, query: str, frame: int) -> float:
        def see() -> tuple[Tensor, Framing]:
            in_full = self._model.frame_encoder.in_full(self._encoded.frames, [frame])
            return in_full[frame : frame + 1], self._encoded.prefix.framing

        return self.checker.verdict(query, self._encoded.frames.same_as[frame], see)

    @cached_property
    def _embeddings(self) -> np.ndarray:
        assert self.matcher is not None
        pictures = self._encoded.thumbnails.permute(0, 3, 1, 2)
        pictures = F.interpolate(pictures, self.matcher.size, mode="bilinear", antialias=True)
        return self.matcher.embed_frames(pictures.permute(0, 2, 3, 1).contiguous().numpy())

    @cached_property
    def _own_looks(self) -> Floats:
        """With no encoder, the model's coarse features say which frames are alike, on this video's own scale."""
        check_finite(features := self._encoded.frames.features)
        looks = features.flatten(1).float().cpu().numpy()
        return looks / (np.sqrt(2 * looks.var(0).sum()) or 1)
