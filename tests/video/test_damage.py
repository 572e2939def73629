"""A cut or damaged file gives the frames that survive, at their true times, and says so."""

import random
import warnings

import pytest

from divid.video import read_frames
from tests.video.clips import FASTSTART, assert_true_times, encode, numbers, packet_positions, steady

EDGES = steady(100)
KINDS = {
    "v.mp4": {"muxer": FASTSTART},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "vp9.mp4": {"codec": "libvpx-vp9", "muxer": FASTSTART},
    "v.mkv": {"muxer": {"cluster_time_limit": "500"}},
    "v.webm": {"codec": "libvpx"},
    "v.flv": {},
    "v.avi": {},
    "mpeg4.avi": {"codec": "mpeg4"},
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Each kind's bytes, and where its packets begin."""
    folder = tmp_path_factory.mktemp("whole")
    paths = {name: encode(folder / name, EDGES, **recipe) for name, recipe in KINDS.items()}
    return {name: (path.read_bytes(), packet_positions(path)) for name, path in paths.items()}


@pytest.mark.parametrize("extra_bytes", [0, 12])
@pytest.mark.parametrize("name", KINDS)
def test_a_cut_file_ends_where_its_data_does(tmp_path, whole, name, extra_bytes):
    data, positions = whole[name]
    (tmp_path / name).write_bytes(data[: positions[60] + extra_bytes])
    with pytest.warns(UserWarning, match=f"{name}: is .*(cut off|damaged)"):
        clip = read_frames(tmp_path / name, 12)
    assert (len(clip.frames), clip.duration) == (12, pytest.approx(2.4))
    assert_true_times(clip, EDGES)


@pytest.mark.parametrize("filler", [bytes, random.Random(0).randbytes], ids=["zeros", "noise"])
@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "mpeg4.avi"])
def test_frames_after_a_hole_keep_their_times(whole, name, filler):
    data, positions = whole[name]
    begin, end = positions[20], positions[35]
    with pytest.warns(UserWarning, match="damaged"):
        clip = read_frames(data[:begin] + filler(end - begin) + data[end:], 100)
    assert clip.duration == pytest.approx(4)
    assert set(numbers(clip.frames)) >= set(range(60, 100))
    assert not set(numbers(clip.frames)) & set(range(20, 40))
    assert_true_times(clip, EDGES)


def test_zeros_are_reported_even_if_no_sample_falls_on_them(whole):
    data, positions = whole["v.mp4"]
    with pytest.warns(UserWarning, match="damaged from 3.20 s"):
        read_frames(data[: positions[80]] + bytes(positions[81] - positions[80]) + data[positions[81] :], 1)


@pytest.mark.parametrize("name", KINDS)
def test_random_damage_gives_frames_or_a_clear_error(tmp_path, whole, name):
    chance, path = random.Random(name), tmp_path / name
    for _ in range(15):
        data = bytearray(whole[name][0])
        for _ in range(chance.choice([1, 10])):
            place = chance.randrange(len(data))
            data[place : place + 4] = chance.randbytes(4)
        path.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                clip = read_frames(path, 6, size=(8, 8))
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
        else:
            assert clip.times.tolist() == sorted(set(clip.times))
            assert 0 <= clip.times[0] <= clip.times[-1] < clip.duration
