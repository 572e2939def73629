"""From a decoded frame to the RGB picture that a player shows."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from divid.video.hdr import HLG, PQ, tone_mapped
from divid.video.stills import as_shown
from divid.video.types import Pixels, Size

# Without the last three, swscale halves the colour resolution and rounds about one level too dark.
_SCALING = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
_LAYOUTS = {"rgb": ("rgb24", "rgb48le"), "rgba": ("rgba", "rgba64le")}  # Ordinary, and HDR.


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


def has_alpha(frame: VideoFrame) -> bool:
    """Whether some of the frame may be transparent."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


class FrameConverter:
    """Scales frames to one size, converting by each frame's own colour matrix and range. Not for sharing by threads."""

    def __init__(self, size: Size, orientation: Orientation) -> None:
        self._height, self._width = size[::-1] if orientation.transposed else size
        self._orientation = orientation
        self._scalers = {channels: VideoReformatter() for channels in _LAYOUTS}

    def __call__(self, frame: VideoFrame) -> Pixels:
        """The frame as [height, width, 3]."""
        if has_alpha(frame):  # Before scaling, which would bleed hidden colours into the edges.
            flat = as_shown(Image.fromarray(self._convert(frame, "rgba", frame.width, frame.height)))
            frame = VideoFrame.from_ndarray(np.asarray(flat), format="rgb24")
        picture = self._convert(frame, "rgb", self._width, self._height)
        transposed, flip_rows, flip_columns = self._orientation
        picture = picture.swapaxes(0, 1) if transposed else picture
        return picture[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1].copy()  # The frame may be reused.

    def _convert(self, frame: VideoFrame, channels: str, width: int, height: int) -> Pixels:
        hdr = frame.color_trc in (PQ, HLG)
        layout, scaler = _LAYOUTS[channels][hdr], self._scalers[channels]
        converted = scaler.reformat(
            frame, width, height, layout, interpolation=_SCALING, src_color_range=frame.color_range, threads=1
        )
        values: NDArray[Any] = converted.to_ndarray()
        if hdr:
            return np.dstack([tone_mapped(values[..., :3], frame.color_trc), (values[..., 3:] >> 8).astype(np.uint8)])
        return values
