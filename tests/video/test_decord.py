"""decord gives the frames that PyAV does, or is refused."""

from fractions import Fraction

import numpy as np
import pytest

from divid.video import read_frames
from tests.video.clips import OPEN_GOP, encode, numbers, silence, steady

pytest.importorskip("decord")


def turned(degrees, mirrored=False):
    return {"setup": lambda _, stream: stream.set_display_rotation(degrees, hflip=mirrored)}


@pytest.mark.parametrize("size", [None, (40, 72)])
@pytest.mark.parametrize(
    ("name", "recipe"), [("v.mp4", {}), ("v.webm", {"codec": "libvpx-vp9"}), ("turned.mp4", turned(90))]
)
def test_decord_agrees_with_pyav(tmp_path, name, recipe, size):
    path = encode(tmp_path / name, steady(70), size=(48, 80), **recipe)
    ours = read_frames(path, 9, size=size, start=0.5)
    for source in (path, path.read_bytes()):
        theirs = read_frames(source, 9, size=size, start=0.5, reader="decord")
        assert theirs.frames.shape == ours.frames.shape
        np.testing.assert_array_equal(numbers(theirs.frames), numbers(ours.frames))
        np.testing.assert_array_equal(theirs.times, ours.times)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("open_gop.mp4", {"options": OPEN_GOP}),
        ("intra_refresh.mp4", {"options": {"x264-params": "intra-refresh=1", "bf": "0"}}),
        ("edit_list.mp4", {"offset": Fraction(-7, 25)}),
        ("late.mkv", {"offset": 1, "setup": silence(4)}),
        ("mirrored.mp4", turned(0, mirrored=True)),
        ("v.avi", {}),
    ],
)
def test_decord_is_refused_where_it_would_be_wrong(tmp_path, name, recipe):
    with pytest.raises(ValueError, match=f'{name}: cannot be read with decord: .*use reader="pyav"'):
        read_frames(encode(tmp_path / name, steady(70), **recipe), 9, reader="decord")
