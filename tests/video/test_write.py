from fractions import Fraction

import av
import numpy as np
import pytest

from divid.video import read_frames
from divid.video.write import save_video, write_video
from tests.video.clips import assert_true_times, picture, steady


@pytest.mark.parametrize(
    ("name", "fps", "size"),
    [("v.mp4", 30000 / 1001, (32, 48)), ("odd.mov", 2.5, (33, 47)), ("v.mkv", 7, (32, 48)), ("v.webm", 25, (33, 47))],
)
def test_what_is_written_is_read_and_is_the_same_each_time(tmp_path, name, fps, size):
    for folder in ("one", "two"):
        write_video(tmp_path / folder / name, (picture(number, size) for number in range(30)), fps)
    assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()
    clip = read_frames(tmp_path / "one" / name, 30)
    assert clip.frames.shape == (30, *size, 3)
    assert clip.duration == pytest.approx(30 / fps, abs=2e-3)
    assert_true_times(clip, steady(30, Fraction(fps)))


def test_colours_survive_and_are_tagged(tmp_path):
    colour = np.array([30, 200, 90], np.uint8)
    write_video(tmp_path / "v.mp4", np.tile(colour, (2, 32, 32, 1)), 1)
    assert np.abs(read_frames(tmp_path / "v.mp4", 2).frames.astype(int) - colour).max() <= 2
    with av.open(str(tmp_path / "v.mp4")) as file:
        assert next(file.decode(video=0)).colorspace == 1


@pytest.mark.parametrize("frames", [[], [picture(0), picture(1, (32, 32))], [picture(0) / 255], [picture(0)[..., 0]]])
def test_a_failed_write_leaves_the_old_file(tmp_path, frames):
    (tmp_path / "v.mp4").write_bytes(b"old")
    with pytest.raises(ValueError, match=r"v\.mp4: "):
        write_video(tmp_path / "v.mp4", frames, 25)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_video_is_not_cut_over_itself(tmp_path):
    write_video(path := tmp_path / "v.mp4", map(picture, range(4)), 1)
    with pytest.raises(ValueError, match="is an input"):
        save_video(path, [{"path": path, "end": 2}])
    assert read_frames(path, 8).duration == 4
