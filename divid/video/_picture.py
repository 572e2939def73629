"""From a decoded frame to the RGB picture that a player shows."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from ._hdr import HLG, PQ, tone_mapped
from ._types import Pixels, Size

# Without the last three, swscale halves the colour resolution and rounds about one level too dark.
_SCALING = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)


class Orientation(NamedTuple):
    """Any quarter turn or mirror image: a transpose, then flips."""

    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: VideoFrame) -> "Orientation":
        """Read the display matrix, which sends the pixel (x, y) to (ax + cy, bx + dy)."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)


def shown_size(frame: VideoFrame, pixel_aspect: Fraction | None) -> Size:
    """(height, width) once the pixels are square and the picture is upright."""
    size = frame.height, max(round(frame.width * (pixel_aspect or 1)), 1)
    return (size[1], size[0]) if Orientation.of(frame).transposed else size


class Painter:
    """Scales frames to one size, converting by each frame's own colour matrix and range. Not for sharing by threads."""

    def __init__(self, size: Size, orientation: Orientation) -> None:
        self._height, self._width = size[::-1] if orientation.transposed else size
        self._orientation = orientation
        self._scaler = VideoReformatter()

    def __call__(self, frame: VideoFrame) -> Pixels:
        """The frame as [height, width, 3]."""
        hdr = frame.color_trc in (PQ, HLG)
        rgb = self._scaler.reformat(
            frame,
            self._width,
            self._height,
            "rgb48le" if hdr else "rgb24",
            interpolation=_SCALING,
            src_color_range=frame.color_range,
            threads=1,
        )
        values: NDArray[Any] = rgb.to_ndarray()
        picture = tone_mapped(values, frame.color_trc) if hdr else values
        transposed, flip_rows, flip_columns = self._orientation
        picture = picture.swapaxes(0, 1) if transposed else picture
        return picture[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1].copy()  # The frame may be reused.
