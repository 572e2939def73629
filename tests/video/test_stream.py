"""Frames that are decoded ahead, on another thread."""

import threading
import warnings

import numpy as np
import pytest
from PIL import Image

from divid.video import read_frames, video_file
from divid.video.read import stream_frames
from tests.video.clips import FASTSTART, OPEN_GOP, assert_true_times, encode, packet_positions, picture, steady

EDGES = steady(200)


@pytest.fixture(params=[1, 3], ids=["one decoder", "three decoders"], autouse=True)
def decoders(request, monkeypatch):
    monkeypatch.setattr(video_file, "_thread_limit", lambda: request.param)
    monkeypatch.setattr(video_file, "_PIXELS_PER_THREAD", 1)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("stream") / "v.mp4", EDGES, options=OPEN_GOP, muxer=FASTSTART)


def streamed(source, count, **options):
    with stream_frames(source, count, ahead=2, **options) as stream:
        times, pictures = zip(*stream, strict=True)
    return stream, list(times), np.stack(pictures)


@pytest.mark.parametrize("options", [{}, {"start": 1.3, "end": 6, "size": (16, 24)}])
@pytest.mark.parametrize("count", [1, 23, 999])
def test_a_stream_gives_the_frames_of_read_frames_and_knows_their_times_first(video, count, options):
    clip = read_frames(video, count, **options)
    stream, times, frames = streamed(video, count, **options)
    assert times == clip.times.tolist() == stream.times.tolist()
    assert (stream.duration, stream.warnings) == (clip.duration, [])
    np.testing.assert_array_equal(frames, clip.frames)


@pytest.mark.parametrize("count", [7, 40, 200])
def test_damage_found_half_way_is_told_in_the_callers_thread_and_kept_as_text(video, count, monkeypatch):
    data, positions = bytearray(video.read_bytes()), packet_positions(video)
    for position in positions[81:120]:
        data[position : position + 4] = b"\x7f\xff\xff\xff"  # Only a decoder sees this.
    with pytest.warns(UserWarning, match="damaged from") as caught:
        clip = read_frames(bytes(data), count)
    assert_true_times(clip, EDGES)
    assert clip.times[0] < 1 and clip.times[-1] > 7

    threads = []
    monkeypatch.setattr(warnings, "warn", lambda *_, **__: threads.append(threading.current_thread()))
    stream, times, frames = streamed(bytes(data), count)
    assert times == clip.times.tolist() != stream.times.tolist()
    assert len(times) <= len(stream.times)
    assert stream.warnings == [str(warning.message) for warning in caught]
    assert threads == [threading.current_thread()]
    np.testing.assert_array_equal(frames, clip.frames)


def test_a_caller_that_fails_leaves_no_thread(video):
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), stream_frames(video, 200, ahead=2) as stream:
        next(iter(stream))
        assert set(threading.enumerate()) > before
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before


def test_a_frame_that_cannot_be_read_fails_in_its_turn(tmp_path):
    for number in range(6):
        Image.fromarray(picture(number)).save(tmp_path / f"{number}.png")
    (tmp_path / "4.png").write_bytes((tmp_path / "4.png").read_bytes()[:60])
    times = []
    with pytest.raises(ValueError, match=r"4\.png"), stream_frames(tmp_path, 6, times=range(6)) as stream:
        times.extend(time for time, _ in stream)
    assert times == [0, 1, 2, 3]
