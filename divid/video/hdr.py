"""HDR, as phones record it, brought to the ordinary colours that vision towers were trained on.

swscale can do this too, but spends seconds on a table for every file. Here it runs on the scaled picture.
"""

import numpy as np
from numpy.typing import NDArray

from divid.video.types import Pixels

PQ, HLG = 16, 18  # FFmpeg's AVCOL_TRC_SMPTE2084 and AVCOL_TRC_ARIB_STD_B67.
_WHITE_NITS = 203  # Paper white, by ITU-R BT.2408.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_KNEE = 0.5  # Light below this share of white is kept exactly; highlights are squeezed into the rest.


def tone_mapped(rgb48: NDArray[np.uint16], transfer: int) -> Pixels:
    """16-bit BT.2100 RGB as 8-bit BT.709 RGB."""
    signal = rgb48.astype(np.float32) / 65535
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = np.maximum(nits @ _BT2020_TO_BT709.T, 0) / _WHITE_NITS
    peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)  # All channels scale alike, which keeps the hue.
    light *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)


def _pq_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    power = signal ** (1 / 78.84375)
    return 10000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2
