"""What the reader takes and gives."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

from divid.storage.files import StrPath

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels: TypeAlias = NDArray[np.uint8]
Seconds: TypeAlias = NDArray[np.float64]
Samples: TypeAlias = NDArray[np.float32]  # of sound: [channels, samples]
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Size: TypeAlias = tuple[int, int]  # (height, width)
Pictures: TypeAlias = Generator[tuple[int, Pixels], None, None]  # Each with its frame's number.
Times: TypeAlias = Sequence[float] | NDArray[Any]


@dataclass(frozen=True, eq=False)
class Clip:
    """Frames of a video, in time order.

    Attributes:
        frames: uint8 RGB, [frames, height, width, 3].
        times: The second at which each frame appears, counted from the start of the whole video.
        duration: The second at which the whole video's last frame ends.
    """

    frames: Pixels
    times: Seconds
    duration: float


@dataclass(frozen=True)
class VideoInfo:
    """A video's duration in seconds, how many frames a player shows, and the size at which it shows them."""

    duration: float
    frame_count: int
    width: int
    height: int


Part: TypeAlias = StrPath | Mapping[str, Any]
Source: TypeAlias = Union[StrPath, bytes, "Image", Pixels, Clip, Sequence[Part]]


class Reel(Protocol):
    """Any source, once opened: numbered frames whose times are known before their pixels are."""

    name: str
    times: Seconds  # Strictly rising, and never empty.
    duration: float
    size: Size
    presampled: bool  # The frames are already someone's choice, so none is dropped without need.
    lost: Mask  # Frames that turned out to have no picture.
    told: list[str]  # The notes that were raised as warnings.

    @property
    def notes(self) -> Sequence[str]:
        """What the user must be told, each as a warning's text. Decoding may add to them."""

    def pictures(self, frames: Indices, size: Size) -> Pictures:
        """Yield each of these rising frame numbers with its picture, or else mark it in `lost`."""


def tell(reel: Reel) -> Reel:
    """Raise each new note as a warning. Decoding may run on another thread, so it never does this itself."""
    for note in reel.notes:
        if note not in reel.told:
            reel.told.append(note)
            warnings.warn(note, stacklevel=2)
    return reel


def leaves_out(note: str) -> bool:
    """Whether one of a reel's notes says that some footage is not read."""
    return "are left out" in note or "is cut off" in note
