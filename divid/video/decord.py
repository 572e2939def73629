"""decord as the decoder, for the files on which it is right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from av.video.frame import PictureType, VideoFrame
from PIL import Image

from divid.extras import require
from divid.video.decoder import Decoder, Run
from divid.video.local import LocalFile
from divid.video.picture import Orientation, has_alpha
from divid.video.types import Indices, Pictures, Size
from divid.video.video_file import Video

_FORMATS = ("mov", "matroska")
_CODECS = ("h264", "hevc", "vp8", "vp9", "mpeg4")
_TURNS = (Orientation(), Orientation(True, True, False), Orientation(False, True, True), Orientation(True, False, True))
_AGREEMENT_S = 1e-3
_ALIGNMENT = 32  # decord fails on a batch of other widths.


class DecordVideo(Video):
    """Times still come from the packets. decord is asked only where its idea of the video is the same."""

    def __init__(self, file: LocalFile) -> None:
        self._decord = require("decord", extra="decord", purpose='reader="decord"')
        super().__init__(file)
        index = self.index
        # These come first because decord hangs or crashes on some such files.
        if index.notes or len(self.times) != len(index.table):
            self._refuse("some of its frames are hidden or lost, or their times are guessed")
        if index.format not in _FORMATS or index.codec not in _CODECS or index.video_streams > 1:
            self._refuse(f"it is not a single stream of {', '.join(_CODECS)} in MP4, MOV, MKV or WebM")
        if self.orientation not in (_TURNS if index.format == "mov" else _TURNS[:1]):
            self._refuse("decord would not show it upright")
        if (np.diff(index.table["pts"][index.packet_of_frame]) < 0).any():
            self._refuse("its timestamps are in the wrong order")
        if (index.packet_of_frame[index.keys] != index.keys).any() or not self._last_keyframe_is(_intra):
            self._refuse("it has open GOPs or intra refresh, in which decord seeks to the wrong frame")
        if self._last_keyframe_is(has_alpha):
            self._refuse("decord would ignore its alpha channel")

    def _last_keyframe_is(self, test: Callable[[VideoFrame], bool]) -> bool:
        run = Run(len(self.index.keys) - 1, [int(self.index.keys[-1])])
        with Decoder(self.file, self.index) as decoder:
            return any(decoder.decode(run, test).found.values())

    def pictures(self, frames: Indices, size: Size) -> Pictures:
        """Decode these frames, once decord's times have been checked."""
        padded = size[0] + -size[0] % _ALIGNMENT, size[1] + -size[1] % _ALIGNMENT
        with self._reader(padded) as reader:
            theirs = reader.get_frame_timestamp(range(len(reader)))[:, 0]
            # decord keeps its times as float32.
            if theirs.shape != self.times.shape or not np.allclose(theirs, self.times, rtol=1e-6, atol=_AGREEMENT_S):
                self._refuse("decord's times for it are wrong")
            batch = reader.get_batch(frames.tolist())
            pictures = batch.asnumpy() if hasattr(batch, "asnumpy") else np.asarray(batch)  # It has a global "bridge".
        for frame, picture in zip(frames.tolist(), pictures, strict=True):
            yield frame, np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BICUBIC))

    @contextmanager
    def _reader(self, size: Size) -> Iterator[Any]:
        try:
            yield self._decord.VideoReader(
                self.file.handle(), height=size[0], width=size[1], num_threads=1, fault_tol=0
            )
        except (RuntimeError, self._decord.DECORDError, self._decord.DECORDLimitReachedError):
            self._refuse("decord failed on it")

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f'{self.name}: cannot be read with decord: {reason}; use reader="pyav"')


def _intra(frame: VideoFrame) -> bool:
    return frame.pict_type == PictureType.I
