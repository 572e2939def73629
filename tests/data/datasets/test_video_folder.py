"""A label is put on its own video or on none."""

import pytest

from divid.data.datasets.video_folder import VideoFolder


def folder_of(top, files, dataset=None):
    for name in files.split(", "):
        (top / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (top / "videos" / name).touch()
    return VideoFolder(top / "videos", dataset)


@pytest.mark.parametrize(
    ("name", "files"),  # The first file is the right one.
    [
        ("cam1/1.mp4", "day/cam1/1.mkv, cam2/1.mp4, 1.mp4"),
        ("cam1/1.mp4", "cam1/raw/1.mp4, cam2/1.mp4"),
        ("/home/ann/cam1/1.mp4", "cam1/1.mp4, cam2/1.mp4"),
        ("videos/1.mp4", "1.mp4"),
        ("cam1/1.mp4", "1.mp4, cam2/2.mp4"),
        ("harbour", "harbour/harbour.mp4, harbour/poster.jpg"),
        ("harbour", "harbour.mp4, harbour/1.jpg, harbour/2.jpg"),
        ("harbour", "old/harbour.mp4, harbour/notes.txt"),
        ("take", "card/take.MXF, card/take.srt"),
        ("a.mp4", "a.mkv, v_a.mkv"),
        ("x_1.0_3.264", "x_1.0_3.264.mp4, x_1.0_3.265.mp4"),
        ("caf\xe9 9 AM.mp4", "cafe\u0301  9\u202fAM.mp4"),
    ],
)
def test_the_video_is_found(tmp_path, name, files):
    assert folder_of(tmp_path, files).find(name, "here") == tmp_path / "videos" / files.split(", ")[0]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("cam1/1.mp4", "cam2/1.mp4"),
        ("cam1/1.mp4", "1.mp4, cam1/2.mp4"),
        ("cam1/1.mp4", "1.mp4, ../cam1/1.mp4"),
        ("north/cam/1.mp4", "south/cam/1.mp4"),
        ("harbour", "harbour/film.mp4, harbour/poster.jpg"),
        ("x_1.0_3.264.mp4", "x_1.0_3.265.mp4"),
    ],
)
def test_a_namesake_is_not_taken(tmp_path, name, files):
    with pytest.raises(FileNotFoundError, match="here: the video"):
        folder_of(tmp_path, files).find(name, "here")


def test_one_file_does_not_serve_for_two_folders(tmp_path):
    folder = folder_of(tmp_path, "1.mp4")
    folder.find("cam1/1.mp4", "here")
    with pytest.raises(ValueError, match=r"could be cam2/1\.mp4 or cam1/1\.mp4"):
        folder.find("cam2/1.mp4", "here")


def test_an_id_is_found_in_any_folder_and_frames_in_theirs(tmp_path):
    assert folder_of(tmp_path, "Golf/v_id.mp4", "hacs").find("Polo/v_id.mp4", "here").parent.name == "Golf"
    assert folder_of(tmp_path, "deep/walk/1.jpg").find("walk.mp4", "here").name == "walk"
