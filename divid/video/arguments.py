"""Checks on the numbers that callers pass. The limits lie far above real use, and refuse absurd input at once."""

import math
from numbers import Integral, Real

import numpy as np

from divid.video.types import Seconds, Size

MAX_COUNT = 2**16  # Frames in one call.
MAX_FRAME_PIXELS = 2**27  # Four times 8K.
MAX_CLIP_PIXELS = 2**32  # In one call: 12 GiB of RGB.
MAX_VIDEO_FRAMES = 2**23  # In one video: 77 hours at 30 frames a second.
MAX_PARTS = 2**12


def check_frame_size(name: str, size: Size) -> None:
    """Refuse a picture, stored or asked for, that has too many pixels."""
    if size[0] * size[1] > MAX_FRAME_PIXELS:
        raise ValueError(
            f"{name}: a frame {size[1]} wide and {size[0]} high is over the limit of {MAX_FRAME_PIXELS:,} pixels;"
            " use a smaller size"
        )


def check_frame_count(name: str, count: int) -> None:
    """Refuse a video that has too many frames to index."""
    if count > MAX_VIDEO_FRAMES:
        raise ValueError(f"{name}: is over the limit of {MAX_VIDEO_FRAMES:,} frames; split it")


def check_clip_size(name: str, count: int, size: Size) -> None:
    """Refuse a result that has too many pixels."""
    check_frame_size(name, size)
    if count * size[0] * size[1] > MAX_CLIP_PIXELS:
        raise ValueError(
            f"{name}: {count} frames of {size[1]}x{size[0]} are over the limit of {MAX_CLIP_PIXELS:,} pixels;"
            " ask for fewer frames or a smaller size"
        )


def _positive_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def checked_count(count: object) -> int:
    """A number of frames."""
    number = _positive_integer("count", count)
    if number > MAX_COUNT:
        raise ValueError(f"{number:,} frames are over the limit of {MAX_COUNT:,} in one call; ask for fewer")
    return number


def checked_size(size: object) -> Size | None:
    """(height, width), or None."""
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be (height, width) or None, got {size!r}")
    pair = _positive_integer("size's height", size[0]), _positive_integer("size's width", size[1])
    check_frame_size("size", pair)
    return pair


def checked_number(name: str, value: object) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def checked_rate(name: str, value: object) -> float:
    """Frames a second."""
    rate = checked_number(name, value)
    if rate == 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return rate


def checked_window(start: object, end: object, where: str = "") -> tuple[float, float]:
    """(start, end) in seconds; a missing end is infinite."""
    start_s = 0.0 if start is None else checked_number(f"{where}start", start)
    end_s = math.inf if end is None else checked_number(f"{where}end", end)
    if end_s <= start_s:
        raise ValueError(f"{where}end ({end_s:g} s) must come after start ({start_s:g} s)")
    return start_s, end_s


def checked_times(name: str, times: object) -> Seconds:
    """A flat list of finite seconds."""
    try:
        seconds = np.array(times, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name}: times must be a list of seconds ({error})") from None
    if seconds.ndim != 1 or not len(seconds) or not np.isfinite(seconds).all():
        raise ValueError(f"{name}: times must be a flat list of finite seconds, and not empty")
    return seconds
