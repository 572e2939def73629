"""Reading 128 frames of a 3-minute 720p H.264 video, against decord, in CPU seconds."""

import itertools
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from divid.storage.files import atomic_file
from divid.video import read_frames, video_file

FPS, SECONDS, HEIGHT, WIDTH, COUNT = 30, 180, 720, 1280, 128
GOP = 250  # x264's default.
SCENE = 2 * GOP


def texture(random, height, width):
    """Detail at every scale, as in a photograph."""
    layers = [
        np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)) * scale**0.6
        for scale in (2, 6, 20, 80)
        for noise in [random.integers(0, 256, (height // scale + 1, width // scale + 1, 3), np.uint8)]
    ]
    total = sum(layers)
    return (255 * (total - total.min()) / np.ptp(total)).astype(np.uint8)


def scene():
    """A camera pans unevenly over a landscape while things cross it."""
    random = np.random.default_rng(0)
    landscape = texture(random, 2 * HEIGHT, 2 * WIDTH)
    things = [texture(random, 200, 240) for _ in range(6)]
    for number in range(SCENE):
        top, left = (int(side * (1 + np.sin(number / pace)) / 2) for side, pace in ((HEIGHT, 170), (WIDTH, 110)))
        picture = landscape[top : top + HEIGHT, left : left + WIDTH].copy()
        for place, thing in enumerate(things):
            y, x = number * (place + 1) % (HEIGHT - 200), (number * (7 - place) + 170 * place) % (WIDTH - 240)
            picture[y : y + 200, x : x + 240] = thing
        yield av.VideoFrame.from_ndarray(picture, format="rgb24")


def three_minutes(config):
    """Two GOPs are encoded once and repeated, which costs a decoder the same as new ones would."""
    path = config.cache.mkdir("video_reading") / "720p.mp4"
    if not path.exists():
        with atomic_file(path) as partial, av.open(str(partial), "w") as file:
            stream = file.add_stream("libx264", rate=FPS, options={"preset": "veryfast", "sc_threshold": "0"})
            stream.width, stream.height, stream.thread_type = WIDTH, HEIGHT, "FRAME"
            packets = [packet for frame in itertools.chain(scene(), [None]) for packet in stream.encode(frame)]
            for shift in range(0, FPS * SECONDS, SCENE):
                for packet in packets[: FPS * SECONDS - shift]:
                    copy = av.Packet(bytes(packet))
                    copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, 1
                    copy.stream, copy.time_base, copy.is_keyframe = stream, Fraction(1, FPS), packet.is_keyframe
                    file.mux(copy)
    return path


@pytest.fixture(scope="module")
def video(request):
    return three_minutes(request.config)


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("size", [(224, 224), None], ids=["224", "720p"])
def test_reading_takes_at_most_four_fifths_of_decords_cpu_time(benchmark, report, video, size):
    decord = pytest.importorskip("decord")

    def ours():
        video_file.remembered.cache_clear()  # Indexing the file is part of the cost.
        return read_frames(video, COUNT, size=size)

    clip = benchmark.pedantic(ours, rounds=1)

    # One thread is decord's cheapest setting in CPU time.
    began = time.process_time()
    height, width = size or (HEIGHT, WIDTH)
    reader = decord.VideoReader(str(video), width=width, height=height, num_threads=1)
    theirs = reader.get_batch(np.searchsorted(reader.get_frame_timestamp(range(len(reader)))[:, 0], clip.times - 1e-3))
    theirs = theirs.asnumpy()
    decord_s = time.process_time() - began

    assert len(clip.frames) == COUNT
    # Both read the same frames; decord's coarser scaler alone puts it 4 levels away.
    assert all(np.abs(a.astype(np.int16) - b).mean() < 6 for a, b in zip(clip.frames, theirs, strict=True))
    if benchmark.enabled:
        ratio = benchmark.stats["min"] / decord_s
        benchmark.extra_info.update(decord_cpu_s=decord_s, ratio=ratio)
        row = {"size": f"{width}x{height}", "Divid (s)": benchmark.stats["min"], "decord (s)": decord_s, "ratio": ratio}
        report("CPU time to read 128 frames of a 3-minute 720p video", row)
        assert ratio <= 0.8
