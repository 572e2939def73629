"""A model that is ready to open videos."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from divid import __version__
from divid.inference.chosen_video import ChosenVideo
from divid.inference.encoded_video import EncodedVideo, check_fits, encode
from divid.inference.identity import model_digest, weights_state
from divid.inference.long_video import LONG_S, LongVideo, too_sparse
from divid.inference.video import Video
from divid.inference.video_file import OtherModelError, cache_frames, read, write
from divid.model.backbones.language import head_dim
from divid.model.conversion import reconfigured
from divid.model.loading import Loaded, load_for_inference
from divid.model.migration import EARLIER_DEFAULT, EARLIER_DEFAULT_WIDTH, earlier_conversions
from divid.model.modeling import DividForConditionalGeneration
from divid.model.processing import DividProcessor
from divid.ops.diagnosis import backend_for
from divid.searching.encoder import Matcher
from divid.searching.index import Index
from divid.storage.disk_cache import DeferredCache, cache_home, cache_limit_bytes, digest
from divid.storage.files import StrPath
from divid.video.fingerprint import fingerprint
from divid.video.sources import open_reel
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
    ) -> Video:
        """Run the tower and the video's tokens once, for any number of questions.

        Args:
            source: Anything that `read_frames` takes, with its `start`, `end`, `times` and `reader`.
            frames: How many frames to read; by default the model's `num_frames`.
            system: A system message, which comes before the video.
            cache: Whether to keep the result on disk, and to look there first.
            focus: Whether to index a long video, whose frames would fall far apart, and give each question its own.
            encoder: The SigLIP model that indexes it, as in `divid.search`, or that scores the frames for AKS.
        """
        count = self.processor.num_frames if frames is None else frames
        if self.model.method.chooses_frames:
            clip = self.processor.reader.read(source, count, start=start, end=end, times=times, reader=reader)
            return self.open_clip(clip, start, end, system, encoder)
        encoded = partial(self._encoded, count=count, reader=reader, system=system, cache=cache, start=start, end=end)
        in_memory = isinstance(source, np.ndarray | Clip)  # Those frames are the caller's own choice already.
        reel = open_reel(source, times=times, reader=reader) if focus and not in_memory else None
        if reel is not None and reel.duration > LONG_S:
            stream = self.processor.reader.stream(source, count, start=start, end=end, times=times, reader=reader)
            check_fits(self.model, self.processor, stream, system)
            window = float(start or 0), float(min(end or math.inf, reel.duration))
            if (advice := too_sparse(reel, *window, count)) and (matcher := self._matcher(encoder, advice)):
                index = Index(matcher, source, times=times, cache=cache)
                return LongVideo(self, index, window, stream.clip(), partial(encoded, times=None))
        return Video(self, encoded(source, times=times))

    def open_clip(
        self,
        clip: Clip,
        start: float | None = None,
        end: float | None = None,
        system: str | None = None,
        encoder: StrPath | None = None,
    ) -> Video:
        """Open frames that `processor.reader` has read from `start` to `end`. `open` would sample them again."""
        if self.model.method.chooses_frames:
            return ChosenVideo(self, self._loaded_matcher(encoder), clip, start, end, system)
        return Video(self, encode(self.model, self.processor, clip, start, end, system))

    @contextmanager
    def caching_last(self) -> Iterator[None]:
        """What is opened with `cache` in this block goes to disk only at its end, after the answers."""
        self._deferred = _video_cache()
        try:
            with self._deferred.deferring():
                yield
        finally:
            self._deferred = None

    def _loaded_matcher(self, name: StrPath | None) -> Matcher:
        if name not in self._matchers:
            self._matchers[name] = Matcher(name, self.model.device)
        return self._matchers[name]

    def _matcher(self, name: StrPath | None, problem: str) -> Matcher | None:
        """Say what is done about the `problem`. A machine that cannot get the default encoder does without."""
        try:
            self._loaded_matcher(name)
            remedy = "so each question sees the passages that it finds and an even spread"
        except FileNotFoundError as error:
            if name is not None:
                raise
            remedy = f"and stay so, because it cannot be indexed: {error}"
        warnings.warn(f"{problem}, {remedy}; --no-focus or focus=False asks for the even spread alone", stacklevel=3)
        return self._matchers.get(name)

    def _encoded(
        self,
        source: Source,
        count: int,
        times: Times | None,
        reader: str,
        system: str | None,
        cache: bool,
        start: float | None,
        end: float | None,
    ) -> EncodedVideo:
        def fresh() -> EncodedVideo:
            stream = self.processor.reader.stream(source, count, start=start, end=end, times=times, reader=reader)
            return encode(self.model, self.processor, stream, start, end, system)

        if not cache:
            return fresh()
        model_hash, how = model_digest(self.model, self.processor), (count, start, end, reader, system)
        key = digest(__version__, model_hash, self.model.device.type, fingerprint(source, times=times), *how)
        disk = self._deferred or _video_cache()
        if (encoded := disk.get(key, lambda path: read(path, self.model, model_hash))) is None:
            made = encoded = fresh()
            disk.put(key, lambda path: write(made, model_hash, path))
        cache_frames(encoded.frames, disk, key)
        return encoded

    def reopen(self, path: StrPath) -> Video:
        """Read what `Video.save` wrote. It must come from this very model.

        A file from an earlier release's conversion of this VLM, or from its default model, answers as it did then.
        So does one from this model in float32, when it is now in int8.
        """
        if not Path(path).is_file():
            raise FileNotFoundError(f"{path}: no such file")
        try:
            return Video(self, read(Path(path), self.model, model_digest(self.model, self.processor)))
        except OtherModelError as error:
            if self.model.in_int8 and error.model_hash == model_digest(self.model, self.processor, in_float=True):
                return VideoModel(reconfigured(self.model), self.processor).reopen(path)
            for earlier in self._earlier_models(error.width) if error.is_earlier else ():
                with suppress(OtherModelError):
                    video = Video(
                        earlier, read(Path(path), earlier.model, model_digest(earlier.model, earlier.processor))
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
