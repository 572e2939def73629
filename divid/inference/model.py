"""A model that is ready to open videos."""

import math
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from divid import __version__
from divid.inference.chosen_video import ChosenVideo
from divid.inference.encoded_video import EncodedVideo, check_fits, encode
from divid.inference.grounding import Finders
from divid.inference.identity import model_digest, weights_state
from divid.inference.long_video import LONG_S, LongVideo, too_sparse
from divid.inference.speech import Speech
from divid.inference.video import Video
from divid.inference.video_file import OtherModelError, cache_frames, read, write
from divid.model.backbones.language import head_dim, length_limit
from divid.model.conversion import reconfigured
from divid.model.loading import Loaded, load_for_inference
from divid.model.migration import EARLIER_DEFAULT, EARLIER_DEFAULT_WIDTH, earlier_conversions
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.ops.diagnosis import backend_for
from divid.searching.encoder import Matcher
from divid.searching.index import Index
from divid.speech.listener import Listener
from divid.speech.transcript import Transcript
from divid.storage.disk_cache import DeferredCache, cache_home, cache_limit_bytes, digest
from divid.storage.files import StrPath
from divid.video.fingerprint import fingerprint
from divid.video.sources import open_reel
from divid.video.stream import FrameStream
from divid.video.types import Clip, Source, Times


class LoadedAs(NamedTuple):
    """The arguments of `load`, and the `weights_state` that they gave."""

    name: StrPath | None
    settings: dict[str, Any]
    weights: object


class VideoModel(Loaded):
    """A model with its processor. `divid.load` makes one; so can you, from a model that you hold already."""

    def __init__(self, model: DividForConditionalGeneration, processor: DividProcessor) -> None:
        super().__init__(model, processor)
        self.loaded_as: LoadedAs | None = None
        self._earlier: list[VideoModel] = []  # the last that `reopen` has needed
        self._matchers: dict[StrPath | None, Matcher] = {}
        self._listeners: dict[StrPath | None, Listener] = {}
        self._deferred: DeferredCache | None = None

    @property
    def backend(self) -> str:
        """The operators' back end that this model runs on: "cuda", "cpu" or "torch"."""
        return backend_for(self.model.device, self.model.dtype, head_dim(self.model.config.text_config))

    def open(
        self,
        source: Source,
        *,
        frames: int | None = None,
        start: float | None = None,
        end: float | None = None,
        times: Times | None = None,
        reader: str = "pyav",
        system: str | None = None,
        cache: bool = False,
        focus: bool = True,
        encoder: StrPath | None = None,
        calibration: StrPath | None = None,
        speech: bool = True,
        subtitles: StrPath | None = None,
        speech_model: StrPath | None = None,
    ) -> Video:
        """Run the tower and the video's tokens once, for any number of questions.

        Args:
            source: Anything that `read_frames` takes, with its `start`, `end`, `times` and `reader`.
            frames: How many frames to read; by default the model's `num_frames`.
            system: A system message, which comes before the video.
            cache: Whether to keep the result on disk, and to look there first.
            focus: Whether to index a long video, whose frames would fall far apart, and give each question its own.
            encoder: The SigLIP model that scores frames: for `ground`, for that index, and for AKS.
            calibration: A file that `divid calibrate` wrote for this model and encoder.
            speech: Whether the model gets what is said, from the video's subtitles or else from its sound.
            subtitles: A file to take that from.
            speech_model: The Whisper that transcribes the sound.
        """
        if subtitles is not None and not speech:
            raise ValueError(f"{subtitles}: subtitles are given, but speech is turned off; leave one out")
        count, finders = self.processor.num_frames if frames is None else frames, self._finders(encoder, calibration)
        read = partial(self.processor.reader.stream, num_frames=count, start=start, end=end, reader=reader)
        room = self._room(stream := read(source, times=times), system)
        heard = (
            self.listener(speech_model).transcript(source, start, end, subtitles=subtitles, cache=cache)
            if speech
            else ()
        )
        said = Speech(heard, self.processor, room)
        if self.model.method.chooses_frames:
            return ChosenVideo(self, finders, stream.clip(), start, end, system, said)

        def encoded(source: Source, speech: str, stream: FrameStream | None = None) -> EncodedVideo:
            def fresh() -> EncodedVideo:
                return encode(self.model, self.processor, stream or read(source), start, end, system, speech=speech)

            if not cache:
                return fresh()
            how = fingerprint(source, times=times if stream else None), count, start, end, reader, system, speech
            return self._cached(fresh, stream.warnings if stream else (), *how)

        window, index = _window(start, end, stream.duration), None
        # Frames in memory are the caller's own choice already.
        if focus and stream.duration > LONG_S and not isinstance(source, np.ndarray | Clip):
            problem = too_sparse(open_reel(source, times=times, reader=reader), *window, count)
            if problem and (
                matcher := finders.matcher_at_hand(f"{problem}, and stay so, because it cannot be indexed")
            ):
                remedy = "so each question sees the passages that it finds and an even spread"
                warnings.warn(
                    f"{problem}, {remedy}; --no-focus or focus=False asks for the even spread alone", stacklevel=2
                )
                index = Index(matcher, source, times=times, cache=cache)
        if index is not None or said.is_too_long:
            return LongVideo(self, finders, index, window, stream.clip(), said, encoded)
        return Video(self, replace(encoded(source, said.text_for(), stream), transcript=heard), finders)

    def open_clip(
        self,
        clip: Clip,
        start: float | None = None,
        end: float | None = None,
        system: str | None = None,
        encoder: StrPath | None = None,
        transcript: Transcript = (),
        speech: str = "",
    ) -> Video:
        """Open frames that `processor.reader` has read from `start` to `end`. `open` would sample them again.

        `speech` is text that follows the frames, for a caller that has a wording of its own and no `transcript`.
        """
        finders, said = self._finders(encoder), Speech(transcript, self.processor, self._room(clip, system), speech)
        if self.model.method.chooses_frames:
            return ChosenVideo(self, finders, clip, start, end, system, said)

        def encoded(clip: Clip, speech: str) -> EncodedVideo:
            return encode(self.model, self.processor, clip, start, end, system, speech=speech)

        if said.is_too_long:
            return LongVideo(self, finders, None, _window(start, end, clip.duration), clip, said, encoded)
        return Video(self, replace(encoded(clip, said.text_for()), transcript=transcript), finders)

    @contextmanager
    def caching_last(self) -> Iterator[None]:
        """What is opened with `cache` in this block goes to disk only at its end, after the answers."""
        self._deferred = _video_cache()
        try:
            with self._deferred.deferring():
                yield
        finally:
            self._deferred = None

    def _finders(self, encoder: StrPath | None = None, calibration: StrPath | None = None) -> Finders:
        return Finders(self, encoder, calibration, self._matchers)

    def _room(self, frames: Clip | FrameStream, system: str | None) -> int:
        """How many tokens may follow these frames. Too many are refused, unless the method chooses among them."""
        if self.model.method.chooses_frames:
            return length_limit(self.model.config.text_config)[0] // 2
        return check_fits(self.model, self.processor, frames, system)

    def listener(self, name: StrPath | None = None) -> Listener:
        """What makes transcripts, with the Whisper of this `name`."""
        return self._listeners.setdefault(name, Listener(name, self.model.device))

    def _cached(self, fresh: Callable[[], EncodedVideo], told: Container[str], *identity: object) -> EncodedVideo:
        model_hash = model_digest(self.model, self.processor)
        key = digest(__version__, model_hash, self.model.device.type, *identity)
        disk = self._deferred or _video_cache()
        if (encoded := disk.get(key, lambda path: read(path, self.model, model_hash, told))) is None:
            made = encoded = fresh()
            disk.put(key, lambda path: write(made, model_hash, path))
        cache_frames(encoded.frames, disk, key)
        return encoded

    def reopen(self, path: StrPath, *, encoder: StrPath | None = None, calibration: StrPath | None = None) -> Video:
        """Read what `Video.save` wrote. It must come from this very model.

        A file from an earlier release's conversion of this VLM, or from its default model, answers as it did then.
        So does one from this model in float32, when it is now in int8. The other arguments are those of `open`.
        """
        if not Path(path).is_file():
            raise FileNotFoundError(f"{path}: no such file")
        finders = self._finders(encoder, calibration)
        try:
            return Video(self, read(Path(path), self.model, model_digest(self.model, self.processor)), finders)
        except OtherModelError as error:
            if self.model.in_int8 and error.model_hash == model_digest(self.model, self.processor, in_float=True):
                return VideoModel(reconfigured(self.model), self.processor).reopen(
                    path, encoder=encoder, calibration=calibration
                )
            for earlier in self._earlier_models(error.width) if error.is_earlier else ():
                with suppress(OtherModelError):
                    video = Video(
                        earlier,
                        read(Path(path), earlier.model, model_digest(earlier.model, earlier.processor)),
                        finders,
                    )
                    self._earlier = [earlier]
                    return video
            raise

    def _earlier_models(self, width: int) -> Iterator["VideoModel"]:
        """What the call that loaded this model gave in earlier releases, for a video whose features have `width`."""
        if self.loaded_as is None or self.loaded_as.weights != weights_state(self.model):
            return
        yield from self._earlier
        name, settings = self.loaded_as.name, self.loaded_as.settings
        if name is None and width != EARLIER_DEFAULT_WIDTH:  # Spares a download.
            return
        for model, processor in earlier_conversions(name or EARLIER_DEFAULT, self.model.dtype, settings):
            yield VideoModel(model.to(self.model.device).eval(), processor)


def _window(start: float | None, end: float | None, duration: float) -> tuple[float, float]:
    return float(start or 0), float(min(end or math.inf, duration))


def _video_cache() -> DeferredCache:
    return DeferredCache(cache_home() / "videos", cache_limit_bytes())


def load(
    model: StrPath | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    **settings: Any,
) -> VideoModel:
    """Load a model to ask videos questions.

    Args:
        model: A folder or a hub id, of a Divid model or of a VLM that converts; by default SmolVLM2-500M.
        device: By default a GPU if there is one.
        dtype: By default bfloat16 on a GPU that has it, and "int8" on a CPU. Then the weights are float32, and answers
            come from quantised copies of the LLM's. "float32" does without those.
        settings: Any of `DividConfig`'s, such as `num_keyframes`. As in transformers' `from_pretrained`, also
            `device_map`, `max_memory`, `offload_folder`, `attn_implementation` and `quantization_config`.
    """
    loaded = VideoModel(*load_for_inference(model, device, dtype, **settings))
    loaded.loaded_as = LoadedAs(model, settings, weights_state(loaded.model))
    return loaded
