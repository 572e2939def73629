"""A list of clips plays as one video, in memory and once written."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from divid.video import VideoInfo, probe, read_frames
from divid.video.read import read_at
from divid.video.write import save_video
from tests.video.clips import MILLISECOND, encode, held_for, numbers, picture, silence, steady

JOINS = [0, 1.29, 3.29, 4.19, 6.19, 7.69]  # Part n's frames are numbered from 1000 n.


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    ntsc = encode(folder / "a.mp4", steady(90, Fraction(30000, 1001)))
    slow = encode(folder / "b.webm", steady(16, 8), "libvpx", first=1000, size=(96, 32))
    still = encode(folder / "c.mkv", held_for([40, 3000, 40, 40]), first=2000, tick=MILLISECOND)
    late = encode(folder / "d.mkv", steady(25), first=3000, offset=1, size=(48, 80), setup=silence(3))
    Image.fromarray(picture(4000)).save(folder / "e.png")
    return [
        {"path": ntsc, "start": 0.72, "end": 2.01},
        str(slow),
        {"path": still, "start": 2.22},
        {"path": late, "start": None, "end": None},
        {"path": folder / "e.png", "end": 1.5},
    ]


def assert_each_frame_is_in_its_own_span(clip, tolerance=1e-9):
    part = np.searchsorted(JOINS, clip.times + 1e-9, side="right") - 1
    np.testing.assert_array_equal(numbers(clip.frames) // 1000, part)
    assert clip.duration == pytest.approx(JOINS[-1], abs=tolerance)


@pytest.mark.parametrize("count", [7, 64, 5000])
def test_every_frame_in_a_span_comes_from_that_spans_part(parts, count):
    assert_each_frame_is_in_its_own_span(read_frames(parts, count))


def test_the_picture_changes_exactly_at_each_join(parts):
    joins = np.array(JOINS[1:-1])
    assert numbers(read_at(parts, joins - 1e-4).frames).tolist() == [60, 1015, 2003, 3024]
    after = read_at(parts, joins)
    assert numbers(after.frames).tolist() == [1000, 2001, 3000, 4000]
    np.testing.assert_allclose(after.times, joins)


def test_a_frame_keeps_its_distance_from_the_start_of_its_part(parts):
    clip = read_frames(parts, 5, start=0.1, end=1.2)
    np.testing.assert_allclose(clip.times + 0.72, numbers(clip.frames) * 1001 / 30000)
    assert probe(parts) == VideoInfo(pytest.approx(JOINS[-1]), 40 + 16 + 3 + 25 + 1, 64, 64)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
def test_a_written_file_plays_like_the_list(tmp_path, parts, suffix):
    save_video(tmp_path / f"joined{suffix}", parts, size=(32, 48))
    written, listed = read_frames(tmp_path / f"joined{suffix}", 5000), read_frames(parts, 5000)
    assert written.frames.shape[1:] == (32, 48, 3)
    np.testing.assert_array_equal(numbers(written.frames), numbers(listed.frames))
    np.testing.assert_allclose(written.times, listed.times, atol=1e-3)
    assert_each_frame_is_in_its_own_span(written, tolerance=1e-3)


def test_an_end_just_past_the_file_holds_its_last_frame_so_that_later_spans_stay_put(parts):
    assert read_at([{"path": parts[1], "end": 2.3}, parts[1]], [2.29, 2.3]).times == pytest.approx([1.875, 2.3])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"end": 9}, r"b\.webm: a part ends at 9 s"),
        ({"start": 3}, r"b\.webm: a part starts at 3 s"),
        ({"start": 1, "end": 0.5}, r"b\.webm \(part 1\): end"),
        ({"stop": 1}, "part 1: unknown key 'stop'"),
        ({"path": None}, "part 1: must be a path"),
    ],
)
def test_a_bad_part_is_named(parts, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        probe([parts[0], {"path": parts[1], **fields}])


@pytest.mark.parametrize("count", [0, 5000])
def test_no_parts_or_too_many_are_refused(parts, count):
    with pytest.raises(ValueError, match="1 to 4096"):
        probe([parts[1]] * count)
