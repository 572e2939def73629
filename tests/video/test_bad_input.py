"""Bad input gives one clear error, at once."""

import os
import re
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from divid.video import probe, read_frames
from divid.video.fingerprint import fingerprint
from tests.video.clips import encode, packet_positions, silence, steady


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("video") / "v.mp4", steady(50))


@pytest.mark.parametrize("call", [probe, fingerprint, lambda path: read_frames(path, 4)])
def test_a_missing_or_empty_file_or_a_pipe_is_named(tmp_path, call):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4: no such file"):
        call(tmp_path / "gone.mp4")
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(ValueError, match=r"empty\.mp4: the file is empty"):
        call(tmp_path / "empty.mp4")
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(ValueError, match=r"pipe\.mp4: is a pipe"):
        call(tmp_path / "pipe.mp4")


@pytest.mark.parametrize("name", ["page.mp4", "notes.txt", "page.jpg", "page.h264", "page.gif", "page.ts", "page"])
def test_text_is_not_a_video_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_text("This link has expired.\n" * 500)
    with pytest.raises(ValueError, match=f"{name}: "):
        read_frames(tmp_path / name, 4)


def test_sound_alone_is_not_a_video(tmp_path):
    with av.open(str(tmp_path / "sound.mkv"), "w") as file:
        file.mux(silence(1)(file))
    with pytest.raises(ValueError, match=r"sound\.mkv: has no video stream"):
        read_frames(tmp_path / "sound.mkv", 4)


def test_a_download_that_stopped_before_the_index_is_refused(tmp_path, video):
    (tmp_path / "half.mp4").write_bytes(video.read_bytes()[: packet_positions(video)[30]])
    with pytest.raises(ValueError, match=r"half\.mp4: .*stopped before its index"):
        read_frames(tmp_path / "half.mp4", 4)


def test_a_url_is_refused_even_for_a_local_file(video):
    for source in (video.as_uri(), [video.as_uri()]):
        with pytest.raises(ValueError, match="is a URL"):
            read_frames(source, 4)
    with pytest.raises(FileNotFoundError):
        read_frames(f"concat:{video}|{video}", 4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile real.ts\n"),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, name, text):
    encode(tmp_path / "real.ts", steady(50))
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as file:
        assert next(file.decode(video=0))  # FFmpeg left to itself follows it.
    with pytest.raises(ValueError, match=f"{name}: .*playlist"):
        read_frames(tmp_path / name, 4)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"count": 0}, ValueError, "count must be at least 1, got 0"),
        ({"count": 2.5}, TypeError, "count must be a whole number, got 2.5"),
        ({"count": 10**9}, ValueError, "over the limit of 65,536"),
        ({"size": 224}, TypeError, "size must be (height, width)"),
        ({"size": (0, 5)}, ValueError, "height must be at least 1"),
        ({"size": (10**5, 10**5)}, ValueError, "over the limit of 134,217,728 pixels"),
        ({"count": 50, "size": (10**4, 10**4)}, ValueError, "50 frames of 10000x10000 are over the limit"),
        ({"start": -1}, ValueError, "start must be finite and not negative"),
        ({"start": float("nan")}, ValueError, "start must be finite"),
        ({"start": "1:05"}, TypeError, "start must be a number"),
        ({"start": 1, "end": 1}, ValueError, "end (1 s) must come after start (1 s)"),
        ({"start": 2}, ValueError, "v.mp4: start is 2 s, but the video ends at 2 s"),
        ({"times": [0.0]}, ValueError, "times is only for an array or a folder"),
        ({"reader": "opencv"}, ValueError, "reader must be one of"),
        ({"source": 7}, TypeError, "got int"),
        ({"source": b""}, ValueError, "empty"),
        ({"source": ""}, ValueError, "empty"),
    ],
)
def test_a_bad_argument_is_named(video, arguments, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        read_frames(**{"source": video, "count": 4, **arguments})


def test_a_header_that_claims_a_huge_picture_is_refused(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(64))
    (tmp_path / "huge.ppm").write_bytes(b"P6 16000 16000 255\n" + bytes(64))
    for name in ("huge.y4m", "huge.ppm"):
        with pytest.raises(ValueError, match=f"{name}: .*over the limit"):
            read_frames(tmp_path / name, 1, size=(8, 8))


def test_a_cut_image_is_refused(tmp_path):
    path = tmp_path / "photo.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(ValueError, match=r"photo\.jpg: the image is damaged"):
        read_frames(path, 1)


def test_arrays_are_read_without_pyav_or_torch(request):
    code = (
        "import sys; sys.modules['av'] = sys.modules['torch'] = None\n"
        "import numpy, divid.video, divid.video.fingerprint, divid.video.write\n"
        "assert divid.video.probe(numpy.zeros((4, 6, 3), 'uint8')).width == 6"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)


def test_a_heif_image_is_refused_and_not_read_as_one_of_its_tiles(tmp_path):
    path = encode(tmp_path / "photo.mp4", steady(1), muxer={"brand": "heic"})
    with pytest.raises(ValueError, match="HEIF images cannot be read"):
        read_frames(path, 1)
