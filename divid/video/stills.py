"""Sources whose frames are separate pictures: images, folders of frames and arrays."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import starmap, zip_longest
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from divid.storage.endings import IMAGE_ENDINGS, is_image, is_video
from divid.storage.versions import check_version, located
from divid.video.arguments import MAX_FRAME_PIXELS, check_frame_size, checked_number, checked_rate, checked_times
from divid.video.local import LocalFile
from divid.video.types import Indices, Pictures, Pixels, Seconds, Size, Times

STILL_S = 1.0  # How long a lone picture lasts.
TIMES_FILE, TIMES_VERSION = "times.json", 1
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "AVIF")  # FFmpeg reads GIF, as a video.


class Stills:
    """Pictures that are loaded one at a time, by number."""

    presampled = True

    def __init__(
        self, name: str, load: Callable[[int], Image.Image], size: Size, times: Seconds, duration: float | None = None
    ) -> None:
        check_frame_size(name, size)
        if duration is None:  # The last picture lasts as long as a typical one.
            duration = times[-1] + (np.median(np.diff(times)) if len(times) > 1 else STILL_S)
        self.name, self.size, self.times, self.duration = name, size, times, float(duration)
        self.told: list[str] = []
        self.lost = np.zeros(len(times), bool)
        self.notes: list[str] = []
        self._load = load

    def pictures(self, frames: Indices, size: Size) -> Pictures:
        """Load and scale each picture."""
        for frame in frames.tolist():
            yield frame, np.asarray(self._load(frame).resize(size[::-1], Image.Resampling.BICUBIC))


def from_array(array: Pixels, times: Times | None, duration: float | None = None) -> Stills:
    """Frames [frames, height, width, 3] with their times, or one image [height, width, 3]."""
    name = f"<array of shape {array.shape}>"
    frames = array[None] if array.ndim == 3 else array
    if array.dtype != np.uint8:
        raise TypeError(f"{name}: must be uint8 RGB, got {array.dtype}")
    if frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"{name}: must be [frames, height, width, 3] or [height, width, 3], and not empty")
    if times is None and len(frames) > 1:
        raise ValueError(f"{name}: an array has no times; pass times=, for example np.arange({len(frames)}) / fps")
    seconds = _rising(name, [0.0] if times is None else times, len(frames))
    if duration is not None and checked_number(f"{name}: duration", duration) <= seconds[-1]:
        raise ValueError(f"{name}: the duration, {duration:g} s, is not after the last frame, at {seconds[-1]:g} s")
    size = frames.shape[1], frames.shape[2]
    return Stills(name, lambda frame: Image.fromarray(frames[frame]), size, seconds, duration)


def from_image(image: Image.Image) -> Stills:
    """A one-frame video."""
    if not image.width * image.height:
        raise ValueError("<PIL image>: has no pixels")
    return Stills("<PIL image>", lambda _: as_shown(image), _shown_size(image), np.zeros(1))


def from_file(file: LocalFile) -> Stills | None:
    """A still or animated image, or None if the file is something else."""
    if file.name.lower().endswith((".mjpeg", ".mjpg")):  # Many JPEGs end to end; Pillow would see only the first.
        return None
    try:
        with _opened(file) as image:
            size, edges = _shown_size(image), np.cumsum([0.0, *_lengths_s(image)])
    except UnidentifiedImageError:
        return None
    return Stills(file.name, lambda frame: _load(file, frame), size, edges[:-1], edges[-1])


def is_still(file: LocalFile) -> bool:
    return from_file(file) is not None


def from_folder(folder: Path, times: Times | None, fps: float | None = None) -> Stills:
    """A folder's images, at the given times, else at those of its times.json, else at `fps`."""
    paths = frame_files(folder)
    if len(paths) == 1 and (video := min(filter(is_video, folder.glob("[!.]*")), default=None)):
        raise ValueError(f"{folder}: is no folder of frames, but holds a video and one picture; name {video}")
    if times is None and (folder / TIMES_FILE).exists():
        times = _stored_times(folder / TIMES_FILE, len(paths))
    elif times is None and fps is not None:
        times = np.arange(len(paths)) / fps
    stills = from_files(paths, np.arange(len(paths)) if times is None else times, str(folder))
    if times is None and len(paths) > 1:
        stills.notes.append(
            f"{folder}: the frames have no times, so they are taken to be one second apart;"
            f' put {{"fps": RATE}} or {{"times": [SECONDS]}} in a {TIMES_FILE} beside them'
        )
    return stills


def from_files(paths: list[Path], times: Times, name: str | None = None) -> Stills:
    """Images in the order given, each at its time."""
    name = name or f"{paths[0]} and {len(paths) - 1} more"
    seconds = _rising(name, times, len(paths))
    with _opened(LocalFile.of(paths[0])) as first:
        size = _shown_size(first)
    return Stills(name, lambda frame: _load(LocalFile.of(paths[frame])), size, seconds)


def frame_files(folder: Path) -> list[Path]:
    """A folder's images in the order of the numbers in their names: 2.jpg comes before 10.jpg, 0.25 before 0.5."""
    paths = [path for path in folder.iterdir() if is_image(path) and not path.name.startswith(".")]
    if not paths:
        raise ValueError(f"{folder}: is a folder with no images ({' '.join(IMAGE_ENDINGS)}); name a video file")
    pieces = {path: re.split(r"(\d+)(?:\.(\d+))?", path.stem.lower()) for path in paths}  # Text, whole, after the dot.
    columns = list(zip_longest(*pieces.values()))
    counted = {place for place in range(2, len(columns), 3) if _is_counter({*columns[place]} - {None})}

    def value(place: int, piece: str | None) -> float | str | None:
        if place % 3 == 0:
            return piece
        return int(piece or -1) if place % 3 == 1 or place in counted else float(f"0.{piece or 0}")

    return sorted(paths, key=lambda path: (list(starmap(value, enumerate(pieces[path]))), path.name))


def _is_counter(after_dots: set[str]) -> bool:
    """Whether the digits after a dot count frames, as in 1.9 and 1.10, and are not the decimals of 0.25 and 0.5."""
    if any(len(digits) > 1 and digits.startswith("0") for digits in after_dots):
        return False
    # Decimals end in 0 only where all have one width, and then both orders agree.
    steps = np.diff(sorted(map(int, after_dots)))
    return any(len(digits) > 1 and digits.endswith("0") for digits in after_dots) or len(steps) > 1 == len(set(steps))


def _rising(name: str, times: object, count: int) -> Seconds:
    seconds = checked_times(name, times)
    if len(seconds) != count:
        raise ValueError(f"{name}: {len(seconds)} times for {count} frames; give one for each")
    if seconds[0] < 0 or (np.diff(seconds) <= 0).any():
        raise ValueError(f"{name}: times must not be negative, and each must be later than the one before")
    return seconds


def _stored_times(path: Path, count: int) -> Seconds:
    try:
        stored = json.loads(path.read_bytes())  # Given bytes, json detects UTF-16 and byte order marks.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: is not JSON ({error})") from None
    if isinstance(stored, dict):
        with located(str(path)):
            check_version(stored.pop("version", TIMES_VERSION), TIMES_VERSION, "list of times")
    match stored:
        case {"fps": rate, **rest} if not rest:
            with suppress(ValueError):
                rate = float(rate) if isinstance(rate, str) else rate
            return np.arange(count) / checked_rate(f"{path}: fps", rate)
        case {"times": times, **rest} if not rest:
            return _rising(str(path), times, count)
    raise ValueError(f'{path}: must hold either {{"fps": RATE}} or {{"times": [SECONDS]}}')


@contextmanager
def _opened(file: LocalFile) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(file.handle(), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            check_frame_size(file.name, (image.height, image.width))
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{file.name}: the image is over the limit of {MAX_FRAME_PIXELS:,} pixels") from None
    except (UnidentifiedImageError, PermissionError):
        raise
    except (OSError, SyntaxError, EOFError) as error:  # Pillow's ways of saying that a file is broken.
        raise ValueError(f"{file.name}: the image is damaged ({error})") from None


def _load(file: LocalFile, frame: int = 0) -> Image.Image:
    with _opened(file) as image:
        image.seek(frame)
        return as_shown(image)


def _lengths_s(image: Image.Image) -> list[float]:
    if image.format not in ("PNG", "WEBP", "AVIF") or not getattr(image, "is_animated", False):
        return [STILL_S]
    lengths = []
    for frame in ImageSequence.Iterator(image):
        frame.load()  # WebP tells a frame's length only once it is decoded.
        lengths.append((frame.info.get("duration") or 100) / 1000)  # Browsers play no delay as 100 ms.
    return lengths


def _shown_size(image: Image.Image) -> Size:
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.width, image.height) if turned else (image.height, image.width)  # Pillow turns a TIFF's size itself.


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with white behind anything transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
