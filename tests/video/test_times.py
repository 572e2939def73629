"""Each frame carries the time at which a player shows it."""

import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from divid.video import VideoInfo, probe, read_frames, video_file
from divid.video.read import frame_times, read_at
from tests.video.clips import (
    MILLISECOND,
    OPEN_GOP,
    assert_true_times,
    encode,
    held_for,
    numbers,
    silence,
    steady,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEADY = steady(100)
UNEVEN = held_for([33, 41, 25, 34, 67, 30] * 15)
KINDS = {
    "b_frames.mp4": {},
    "b_frames.mkv": {},
    "b_frames.flv": {},
    "b_frames.avi": {},
    "b_frames.asf": {},
    "ntsc.mov": {"edges": steady(100, Fraction(30000, 1001))},
    "open_gop.mp4": {"options": OPEN_GOP},
    "open_gop.ts": {"options": OPEN_GOP},
    "open_gop.avi": {"options": OPEN_GOP},
    "one_keyframe.mp4": {"options": {"g": "1000"}},
    "intra_refresh.mp4": {"options": {"x264-params": "intra-refresh=1", "bf": "0"}},
    "interlaced.ts": {"options": {"x264-params": "interlaced=1"}},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "late_clock.ts": {"offset": 600},
    "late_clock.mkv": {"offset": 600},
    "wrapping_clock.ts": {"offset": 95442},
    "uneven.mkv": {"edges": UNEVEN, "tick": MILLISECOND},
    "uneven.mp4": {"edges": UNEVEN, "tick": MILLISECOND, "options": {"bf": "0"}},
    "no_index.webm": {"edges": UNEVEN, "codec": "libvpx", "tick": MILLISECOND, "muxer": {"live": "1"}},
    "uneven.gif": {"edges": held_for([100, 50, 70] * 10), "codec": "gif", "tick": Fraction(1, 100)},
    "hevc.mp4": {"codec": "libx265"},
    "hevc_layers.mp4": {"codec": "libx265", "options": {"x265-params": "log-level=none:temporal-layers=3"}},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg"},
    "windows.wmv": {"codec": "wmv2"},
    "long_sound.mkv": {"setup": silence(10)},
    "long_sound.mov": {"setup": silence(10)},
    "take2: café 视频 %03d.mp4": {},
}


@pytest.mark.parametrize("name", KINDS)
def test_frames_of_every_kind_of_file_carry_their_true_times(tmp_path, monkeypatch, name):
    recipe = {"edges": STEADY, **KINDS[name]}
    edges = recipe["edges"]
    encode(tmp_path / name, **recipe)
    monkeypatch.chdir(tmp_path)
    assert probe(name) == VideoInfo(pytest.approx(float(edges[-1]), abs=2e-3), len(edges) - 1, 64, 64)

    everything = read_frames(name, 1000)
    assert len(everything.frames) == len(edges) - 1
    assert_true_times(everything, edges)
    for count in (1, 3, 13):
        clip = read_frames(name, count)
        assert len(clip.frames) == count
        assert_true_times(clip, edges)
        # Skipping packets must not change one pixel.
        np.testing.assert_array_equal(clip.frames, everything.frames[numbers(clip.frames)])


def test_a_bare_stream_warns_that_its_rate_is_assumed(tmp_path):
    edges = steady(60, 24)
    with pytest.warns(UserWarning, match="bare.h264: has no timestamps.* 24 frames"):
        assert_true_times(read_frames(encode(tmp_path / "bare.h264", edges), 9), edges)


@pytest.mark.parametrize("second_clock", [3, 10, 5000])
def test_joined_recordings_play_one_after_the_other(tmp_path, second_clock):
    one = encode(tmp_path / "one.ts", steady(50), offset=10)
    two = encode(tmp_path / "two.ts", steady(50), first=50, offset=second_clock, size=(96, 128))
    with pytest.warns(UserWarning, match="clock jumps"):
        clip = read_frames(one.read_bytes() + two.read_bytes(), 16)
    assert clip.frames.shape == (16, 64, 64, 3)
    assert clip.duration == pytest.approx(4)
    assert_true_times(clip, STEADY)


def test_frames_hidden_by_an_edit_list_are_never_returned(tmp_path):
    path = encode(tmp_path / "trimmed.mp4", steady(130), offset=Fraction(-30, 25))
    clip = read_frames(path, 1000)
    assert numbers(clip.frames).tolist() == list(range(30, 130))
    assert_true_times(clip, STEADY, first=30)


def test_zero_is_where_the_sound_starts(tmp_path):
    path = encode(tmp_path / "late.mkv", steady(50), offset=2, setup=silence(5))
    clip = read_frames(path, 10)
    assert_true_times(clip, [2 + edge for edge in steady(50)])
    assert (len(clip.frames), clip.duration) == (10, pytest.approx(4))
    with pytest.raises(ValueError, match="first frame appears at 2 s"):
        read_frames(path, 4, end=1)


def test_packets_stamped_in_decoding_order_get_their_times_from_the_decoder(tmp_path):
    source = encode(tmp_path / "source.mp4", STEADY)
    with av.open(str(source)) as old, av.open(str(tmp_path / "remux.mp4"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux() if packet.size):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            new.mux(packet)
    assert_true_times(read_frames(tmp_path / "remux.mp4", 23), STEADY)


def test_a_still_in_another_stream_is_not_the_video(tmp_path):
    def thumbnail(file, _):
        stream = file.add_stream("mjpeg", width=1024, height=1024, pix_fmt="yuvj420p")
        return stream.encode(av.VideoFrame(1024, 1024, "yuvj420p")) + stream.encode(None)

    assert_true_times(read_frames(encode(tmp_path / "two.mkv", STEADY, setup=thumbnail), 8), STEADY)


def test_a_window_keeps_the_times_of_the_whole_video(tmp_path):
    clip = read_frames(encode(tmp_path / "v.mp4", steady(400)), 4, start=12, end=13.6)
    assert numbers(clip.frames).tolist() == [305, 315, 325, 335]
    assert clip.times.tolist() == pytest.approx([12.2, 12.6, 13.0, 13.4])
    assert clip.duration == 16


def test_read_at_gives_the_frame_on_screen_at_each_moment(tmp_path):
    path = encode(tmp_path / "v.mkv", held_for([40, 3000, 40, 40]), tick=MILLISECOND)
    clip = read_at(path, [3.04, -1, 2.9, 0.04, 99])
    assert numbers(clip.frames).tolist() == [2, 0, 1, 1, 3]
    assert clip.times.tolist() == [3.04, 0, 0.04, 0.04, 3.08]
    assert frame_times(path).tolist() == [0, 0.04, 3.04, 3.08]


def test_a_rewritten_file_is_indexed_again(tmp_path):
    assert probe(encode(tmp_path / "v.mp4", steady(10))).frame_count == 10
    assert probe(encode(tmp_path / "v.mp4", steady(30))).frame_count == 30


@pytest.mark.parametrize("name", ["v.mp4", "v.ts"])
def test_threads_change_nothing(tmp_path, monkeypatch, name):
    path = encode(tmp_path / name, steady(400), options=OPEN_GOP)
    alone = read_frames(path, 11)
    monkeypatch.setattr(video_file, "_PIXELS_PER_THREAD", 1)
    monkeypatch.setattr(video_file, "_thread_limit", lambda: 3)
    np.testing.assert_array_equal(read_frames(path, 11).frames, alone.frames)


def test_the_shared_fixtures_are_all_read_correctly(shared, request):
    command = [sys.executable, "-B", shared / "videos" / "check.py"]
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
