"""Limits far above real use, so that absurd input is refused at once and not by running out of memory."""

from divid.video.types import Size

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
