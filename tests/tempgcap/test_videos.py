import shutil

from tests.tempgcap.inputs import Built, film, source


def test_missing_corrupt_and_duplicate_videos_and_bad_spans_are_dropped(tmp_path):
    film(tmp_path / "good.mkv", range(60))
    data = (tmp_path / "good.mkv").read_bytes()
    (tmp_path / "cut.mkv").write_bytes(data[: len(data) // 2])
    (tmp_path / "page.mp4").write_text("<html>Video unavailable</html>")
    (tmp_path / "empty.mp4").touch()
    shutil.copy(tmp_path / "good.mkv", tmp_path / "copy.mkv")
    (tmp_path / "again").mkdir()
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "good.mkv", tmp_path / "again" / "v_good.mkv")
    cases = {
        "good": ("good.mkv", [1, 2], "a", None),
        "other words": ("good.mkv", [1, 2], "b", None),
        "other span": ("again/v_good.mkv", [2, 3], "a", None),
        "late": ("good.mkv", [5, 7], "a", None),
        "repeat": ("again/v_good.mkv", [1, 2], "a", "duplicate"),
        "copy": ("copy.mkv", [3, 4], "c", "duplicate"),
        "gone": ("gone.mp4", [1, 2], "a", "missing_video"),
        "namesake": ("other/good.mkv", [4, 5], "a", "missing_video"),
        "cut": ("cut.mkv", [1, 2], "a", "corrupt_video"),
        "page": ("page.mp4", [1, 2], "a", "corrupt_video"),
        "empty": ("empty.mp4", [1, 2], "a", "corrupt_video"),
        "outside": ("good.mkv", [6, 9], "a", "bad_span"),
        "reversed": ("good.mkv", [2, 1], "a", "bad_span"),
    }
    rows = [
        {"id": key, "video": video, "spans": span, "caption": text} for key, (video, span, text, _) in cases.items()
    ]

    built = Built(tmp_path, sub1={"sources": source(tmp_path, rows)})

    assert built.dropped == {key: case[3] for key, case in cases.items() if case[3]}
    assert list(built.kept) == [key for key, case in cases.items() if not case[3]]
    assert built.kept["late"].spans == ((5.0, 6.0),)


def test_a_video_that_is_downloaded_again_is_checked_again(tmp_path):
    rows = [{"id": name, "video": f"{name}.mp4", "spans": [0, 1], "caption": "c"} for name in "ab"]
    film(tmp_path / "a.mp4", [0] * 20)
    (tmp_path / "b.mp4").write_text("half a download")
    assert Built(tmp_path, sub1={"sources": source(tmp_path, rows)}).dropped == {"b": "corrupt_video"}
    film(tmp_path / "b.mp4", [1] * 20)
    assert Built(tmp_path, sub1={"sources": source(tmp_path, rows)}).dropped == {}


def test_damage_in_the_middle_of_a_file_is_found(tmp_path, shared):
    names = ["damaged_middle.mp4", "audio_only.mp4", "cut_no_moov.mp4", "h264_bframes.mp4"]
    rows = [{"id": name, "video": name, "spans": [0, 1], "caption": "c"} for name in names]
    own = source(tmp_path, rows, videos=str(shared / "videos" / "files"))
    assert Built(tmp_path, check_frames=32, sub1={"sources": own}).dropped == dict.fromkeys(names[:3], "corrupt_video")
