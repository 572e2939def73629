"""Writing video files, atomically, and frames for a page."""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from divid.storage.files import StrPath, atomic_file, check_not_an_input
from divid.video.arguments import checked_rate, checked_size
from divid.video.local import LocalFile, local_path
from divid.video.read import frames_at, probe, read_at
from divid.video.sampling import TOLERANCE_S
from divid.video.sources import files_of, open_reel
from divid.video.stills import is_still
from divid.video.types import Pixels, Samples, Size, Source, Times

SOUND_RATE = 48_000

_H264 = "libx264", {"crf": "18", "preset": "veryfast"}
_ENCODERS = {
    ".mp4": _H264,
    ".mov": _H264,
    ".mkv": _H264,
    ".webm": ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "8"}),
}
_TICK = Fraction(1, 90000)
_CHUNK_PIXELS = 2**26  # Read at a time while copying.
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's AVCOL_SPC_BT709 and AVCOL_RANGE_MPEG.


def write_video(path: StrPath, frames: Iterable[Pixels], fps: float | Fraction) -> None:
    """Encode uint8 RGB frames, each [height, width, 3], at a constant rate. The suffix picks the format."""
    rate = Fraction(checked_rate("fps", fps)).limit_denominator(1001)
    _encode(path, ((frame, number, 1) for number, frame in enumerate(frames)), 1 / rate, rate, {})


def save_video(
    path: StrPath, source: Source, *, size: Size | None = None, sound: Iterable[Samples] | None = None
) -> None:
    """Write any source, such as a list of parts, as one file in which every frame keeps its time.

    With no `size`, an odd side grows by a pixel: 4:2:0, which is all that most players take, needs even ones.
    `sound` is stereo at `SOUND_RATE`, from the video's start on.
    """
    size = checked_size(size)
    reel = open_reel(source)
    check_not_an_input(path, files_of(source))
    size = size or (reel.size[0] + reel.size[0] % 2, reel.size[1] + reel.size[1] % 2)
    tick = _TICK if Path(path).suffix.lower() in (".mp4", ".mov") else Fraction(1, 1000)
    # Rounding up keeps a part's first frame out of the previous part's span.
    edges = [math.ceil((seconds - TOLERANCE_S / 2) / tick) for seconds in (0.0, *reel.times[1:], reel.duration)]
    step = max(_CHUNK_PIXELS // (size[0] * size[1]), 1)

    def timed() -> Iterator[tuple[Pixels, int, int]]:
        for first in range(0, len(reel.times), step):
            clip = frames_at(reel, reel.times[first : first + step], size)
            for number, frame in enumerate(clip.frames, first):
                if edges[number + 1] > edges[number]:
                    yield frame, edges[number], edges[number + 1] - edges[number]

    rate = Fraction(len(reel.times) / reel.duration).limit_denominator(1001)
    # With B-frames, MP4 loses the length of an uneven last frame.
    _encode(path, timed(), tick, rate, {"bf": "0"}, sound)


def cut_clip(path: StrPath, video: StrPath, start: float, end: float) -> None:
    """Write a stretch of a file, with its sound."""
    from divid.video.sound import has_sound, sound

    notes, file = list[str](), None if local_path(video).is_dir() else LocalFile.of(video)
    heard = file is not None and not is_still(file) and has_sound(file)
    pieces = sound(file, SOUND_RATE, notes, start, end, "stereo") if file and heard else None
    save_video(path, [{"path": video, "start": start, "end": end}], sound=pieces)
    for note in notes:
        warnings.warn(note, stacklevel=1)


def thumbnails(source: Source, moments: Times, height: int) -> list[str]:
    """The frames at these moments as JPEGs in base64, for a page. None is over twice as wide or as high as square."""
    from PIL import Image

    info, encoded = probe(source), []
    width = int(np.clip(height * info.width / info.height, height / 2, height * 2))
    for picture in read_at(source, moments, size=(height, width)).frames:
        Image.fromarray(picture).save(data := io.BytesIO(), "JPEG", quality=80)
        encoded.append(base64.b64encode(data.getvalue()).decode())
    return encoded


def _encode(
    path: StrPath,
    timed: Iterator[tuple[Pixels, int, int]],
    tick: Fraction,
    rate: Fraction,
    options: dict[str, str],
    sound: Iterable[Samples] | None = None,
) -> None:
    """Encode (picture, start, length), with times in ticks."""
    import av

    suffix = Path(path).suffix.lower()
    if suffix not in _ENCODERS:
        raise ValueError(f"{path}: cannot write this kind of file; use one of {', '.join(_ENCODERS)}")
    if (first := next(timed, None)) is None:
        raise ValueError(f"{path}: there are no frames to write")
    shape = np.shape(first[0])
    if len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise ValueError(f"{path}: frames must be [height, width, 3], got {shape}")
    codec, quality = _ENCODERS[suffix]

    # One thread and no date or random id, so that the same frames give the same bytes.
    with (
        atomic_file(path, media=True) as target,
        av.open(str(target.absolute()), "w", options={"fflags": "+bitexact"}) as file,
    ):
        stream = file.add_stream(codec, rate=rate, options={**quality, **options, "threads": "1"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = shape[:2]
        stream.pix_fmt = "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"  # 4:2:0 needs even sides.
        stream.time_base = stream.codec_context.time_base = tick
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT709, _LIMITED_RANGE
        scaler = av.video.reformatter.VideoReformatter()
        lengths: dict[int | None, int] = {}

        track: Any = None if sound is None else file.add_stream("libopus" if suffix == ".webm" else "aac", SOUND_RATE)
        pieces, samples = iter(sound or ()), 0

        def send(frame: av.VideoFrame | None) -> None:
            nonlocal samples
            until = math.inf if frame is None else (frame.pts or 0) * tick * SOUND_RATE  # The two stay interleaved.
            while samples <= until and (piece := next(pieces, None)) is not None:
                heard = av.AudioFrame.from_ndarray(np.ascontiguousarray(piece), "fltp", "stereo")
                heard.sample_rate, heard.pts, samples = SOUND_RATE, samples, samples + piece.shape[1]
                file.mux(track.encode(heard))
            for packet in stream.encode(frame):
                packet.duration = lengths.pop(packet.pts)
                file.mux(packet)

        for picture, start, length in chain([first], timed):
            picture = np.ascontiguousarray(picture)
            if picture.shape != shape or picture.dtype != np.uint8:
                raise ValueError(f"{path}: every frame must be uint8 {shape}, got {picture.dtype} {picture.shape}")
            frame = scaler.reformat(
                av.VideoFrame.from_ndarray(picture, format="rgb24"),
                format=stream.pix_fmt,
                dst_colorspace=av.video.reformatter.Colorspace.ITU709,
                dst_color_range=_LIMITED_RANGE,
                threads=1,
            )
            frame.pts, frame.time_base, lengths[start] = start, tick, length
            send(frame)
        send(None)
        if track is not None:
            file.mux(track.encode())
