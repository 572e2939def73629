"""Small videos in which every frame spells a number, so that a test knows which frame it was given."""

import itertools
from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)
QUALITY = {
    "libx264": {"bf": "3", "preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:scenecut=0:b-adapt=0:pools=none"},
    "libvpx": {"b": "200k", "keyint_min": "20", "deadline": "realtime"},
    "libvpx-vp9": {"b": "200k", "keyint_min": "20", "deadline": "realtime"},
}
COARSE = {"qmin": "4", "qmax": "4", "sc_threshold": "1000000000"}
OPEN_GOP = {"x264-params": "scenecut=0:b-adapt=0:open-gop=1"}
FASTSTART = {"movflags": "faststart"}


def picture(number, size=(64, 64)):
    """A 4x4 grid of black and white cells that hold 16 bits."""
    cells = (255 * (number >> np.arange(16) & 1)).astype(np.uint8).reshape(4, 4, 1).repeat(3, axis=2)
    return cells[np.ix_(np.arange(size[0]) * 4 // size[0], np.arange(size[1]) * 4 // size[1])]


def numbers(frames):
    """The number in each frame."""
    rows, columns = ((np.arange(1, 8, 2) * side) // 8 for side in frames.shape[1:3])
    bits = frames[:, rows][:, :, columns].mean(axis=-1).reshape(len(frames), 16) > 127
    return bits @ (1 << np.arange(16))


def steady(count, fps=25):
    """When each frame begins, then when the last one ends."""
    return [Fraction(number) / fps for number in range(count + 1)]


def held_for(milliseconds):
    return [total * MILLISECOND for total in itertools.accumulate(milliseconds, initial=0)]


def encode(
    path, edges, codec="libx264", *, first=0, offset=0, size=(64, 64), tick=None, options=None, muxer=None, setup=None
):
    """Write frames numbered from `first`, with a keyframe every 20. `offset` moves the stored timestamps."""
    step = edges[1] - edges[0]
    tick = tick or step
    lengths = {round((a + offset) / tick): round((b - a) / tick) for a, b in itertools.pairwise(edges)}
    with av.open(str(path), "w", options=muxer or {}) as file:
        settings = {"g": "20", "threads": "1", **QUALITY.get(codec, COARSE), **(options or {})}
        stream = file.add_stream(codec, rate=1 / step, options=settings)
        stream.height, stream.width = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.time_base = stream.codec_context.time_base = tick
        others = setup(file, stream) if setup else None
        packets = []
        for number, pts in enumerate(lengths, first):
            frame = av.VideoFrame.from_ndarray(picture(number, size), format="rgb24")
            frame.pts, frame.time_base = pts, tick
            packets += stream.encode(frame)
        for packet in packets + stream.encode(None):
            packet.duration = lengths.get(packet.pts, 0)
            file.mux(packet)
        file.mux(others or [])
    return path


def silence(seconds):
    """A `setup` that adds a sound track."""

    def add(file, _=None):
        stream = file.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.int16), format="s16", layout="mono")
        frame.sample_rate, frame.pts = 8000, 0
        return stream.encode(frame) + stream.encode(None)

    return add


def packet_positions(path):
    with av.open(str(path)) as file:
        return [packet.pos for packet in file.demux(video=0) if packet.size]


def assert_true_times(clip, edges, first=0):
    """Every frame is given once, with the time at which it was written."""
    shown = numbers(clip.frames) - first
    assert (np.diff(shown) > 0).all()
    assert shown[0] >= 0
    np.testing.assert_allclose(clip.times, np.array(edges, float)[shown], atol=1e-3)
