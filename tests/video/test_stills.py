"""Images, folders of frames, arrays and clips."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from divid.video import Clip, VideoInfo, probe, read_frames
from tests.video.clips import numbers, picture

FRAMES = np.stack([picture(number, (16, 24)) for number in range(12)])


@pytest.fixture
def folder(tmp_path):
    for number, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    (tmp_path / "._frame1.png").write_bytes(b"what macOS leaves beside a file")
    (tmp_path / "notes.txt").write_text("not a frame")
    return tmp_path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff"])
def test_an_image_is_one_upright_frame_in_every_form(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"photo{suffix}"
    Image.fromarray(np.rot90(picture(23, (32, 48)))).save(path, exif=exif)
    with Image.open(path) as image:
        for source in (path, str(path), path.read_bytes(), image, picture(23, (32, 48))):
            clip = read_frames(source, 8)
            assert (numbers(clip.frames).tolist(), clip.times.tolist()) == ([23], [0])
            assert probe(source) == VideoInfo(1.0, 1, 48, 32)


def test_deep_grey_and_transparency_look_as_in_a_viewer(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8080, np.uint16)).save(tmp_path / "deep.png")
    assert (read_frames(tmp_path / "deep.png", 1).frames == 128).all()
    assert (read_frames(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), 1).frames == 255).all()


@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_an_animated_image_is_a_video(tmp_path, suffix):
    first, *rest = map(Image.fromarray, FRAMES[:3])
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=rest, duration=[100, 300, 200], lossless=True)
    clip = read_frames(tmp_path / f"a{suffix}", 8)
    assert numbers(clip.frames).tolist() == [0, 1, 2]
    assert [*clip.times, clip.duration] == pytest.approx([0, 0.1, 0.4, 0.6])


def test_a_folder_with_no_times_warns_and_is_in_the_order_of_its_numbers(folder):
    with pytest.warns(UserWarning, match="one second apart.*times.json"):
        clip = read_frames(folder, 99)
    np.testing.assert_array_equal(clip.frames, FRAMES)
    assert clip.times.tolist() == list(range(12))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['{"fps": 4}', '{"version": 1, "fps": "4"}', f'{{"times": {[n / 4 for n in range(12)]}}}']
)
def test_a_folder_takes_its_times_from_times_json(folder, text, encoding):
    (folder / "times.json").write_text(text, encoding)
    clip = read_frames(folder, 3)
    assert (numbers(clip.frames).tolist(), clip.times.tolist(), clip.duration) == ([2, 6, 10], [0.5, 1.5, 2.5], 3)
    assert probe(folder, times=range(0, 24, 2)).duration == 24


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "fps": 4}', "of version 2 needs a newer Divid"),
        ('{"fps": 0}', "fps must be above 0"),
        ('{"times": [0, 1]}', "2 times for 12 frames"),
        ('{"fps": 4, "times": [0]}', "must hold either"),
        ("fps=4", "is not JSON"),
    ],
)
def test_a_bad_times_json_is_named(folder, text, message):
    (folder / "times.json").write_text(text)
    with pytest.raises(ValueError, match=rf"times\.json.*{message}"):
        probe(folder)


def test_an_array_is_sampled_by_its_times():
    clip = read_frames(FRAMES, 2, times=np.arange(12) / 2, start=2, size=(8, 8))
    assert (numbers(clip.frames).tolist(), clip.times.tolist(), clip.duration) == ([6, 10], [3, 5], 6)


@pytest.mark.parametrize(
    ("array", "times", "message"),
    [
        (FRAMES, None, "pass times="),
        (FRAMES[:2], [1, 1], "later than the one before"),
        (FRAMES[:2], [0, np.nan], "finite"),
        (FRAMES[0] / 255, None, "must be uint8"),
        (FRAMES.transpose(0, 3, 1, 2), range(12), "height, width, 3"),
    ],
)
def test_a_bad_array_is_refused(array, times, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_frames(array, 2, times=times)


def test_a_clip_from_a_window_is_read_again_whole_and_thinned_evenly():
    clip = Clip(FRAMES, 100 + np.arange(12) / 4, 900.0)
    again = read_frames(clip, 12)
    np.testing.assert_array_equal(again.frames, FRAMES)
    assert (again.times.tolist(), again.duration) == (clip.times.tolist(), 900)
    assert numbers(read_frames(clip, 3).frames).tolist() == [2, 6, 10]


def test_a_clip_from_a_window_keeps_its_frames_when_read_again():
    times = [0, 3, *np.arange(9, 19)]
    clip = read_frames(FRAMES, 6, times=times, start=2, end=18)
    assert clip.times[0] == 0
    assert read_frames(clip, 6, start=2, end=18).times.tolist() == clip.times.tolist()


def test_a_list_of_images_takes_times_and_warns_without_them(folder):
    paths = [folder / f"frame{number}.png" for number in (3, 1, 2)]
    clip = read_frames(paths, 9, times=[0, 0.25, 0.5])
    assert (numbers(clip.frames).tolist(), clip.times.tolist(), clip.duration) == ([3, 1, 2], [0, 0.25, 0.5], 0.75)
    with pytest.warns(UserWarning, match=r"frame3\.png and 2 more: the images have no times"):
        assert read_frames(paths, 9).times.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="2 times for 3 frames"):
        read_frames(paths, 9, times=[0, 1])
    with pytest.raises(ValueError, match="times is only for"):
        read_frames([{"path": paths[0], "end": 2}], 9, times=[0])


@pytest.mark.parametrize(
    "names",
    [
        [f"cam1.{number}" for number in range(1, 13)],
        ["1.8", "1.9", "1.10", "2.1", "2.2", "10.1"],
        ["a1.5", "a1.7", "a1.9", "a1.11", "a1.13"],
        ["0.25", "0.5", "0.75", "1.0", "1.25", "2"],
        ["0.04", "0.08", "0.12", "0.2", "0.24"],
        ["0.50", "0.75", "1.00", "10.25"],
        ["v1.10_0.25", "v1.10_0.5", "v1.10_1.0"],
        ["frame.9", "frame.10", "frame.11"],
    ],
)
def test_digits_after_a_dot_are_a_counter_or_decimals_as_the_folder_shows(tmp_path, names):
    for name, frame in zip(names, FRAMES, strict=False):
        Image.fromarray(frame).save(tmp_path / f"{name}.png")
    assert numbers(read_frames(tmp_path, 99, times=range(len(names))).frames).tolist() == list(range(len(names)))


def test_a_videos_own_folder_is_not_taken_for_its_poster(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "poster.jpg")
    (tmp_path / "film.mp4").touch()
    with pytest.raises(ValueError, match=r"name .*film\.mp4"):
        read_frames(tmp_path, 4)
