import numpy as np
from PIL import Image

from divid.video import Clip
from divid.video.fingerprint import fingerprint
from tests.video.clips import picture


def test_the_content_counts_and_the_name_does_not(tmp_path):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).write_bytes(b"one")
    assert fingerprint(tmp_path / "a.mp4") == fingerprint(str(tmp_path / "b.mp4")) == fingerprint(b"one")
    assert fingerprint([tmp_path / "a.mp4"]) == fingerprint([{"path": tmp_path / "b.mp4", "start": 0}])
    (tmp_path / "a.mp4").write_bytes(b"two")
    assert fingerprint(tmp_path / "a.mp4") != fingerprint(tmp_path / "b.mp4")


def test_anything_that_changes_a_frame_or_a_time_changes_the_fingerprint(tmp_path):
    frames = np.stack([picture(1), picture(2)])
    one, two = tmp_path / "1.png", tmp_path / "2.png"
    for path, frame in zip((one, two), frames, strict=True):
        Image.fromarray(frame).save(path)
    prints = [
        *map(fingerprint, (one, two, [one, two], [two, one], [{"path": one, "end": 2}, two], tmp_path)),
        *map(fingerprint, (frames[0], frames[0].reshape(32, 128, 3), Image.fromarray(frames[1]))),
        *(fingerprint(Clip(frames, np.array([0, time]), end)) for time, end in ((1, 3), (2, 3), (1, 4))),
        *(fingerprint(source, times=[0, time]) for source in (frames, tmp_path) for time in (1, 2)),
    ]
    for rate in (2, 3):
        (tmp_path / "times.json").write_text(f'{{"fps": {rate}}}')
        prints.append(fingerprint(tmp_path))
    assert len(set(prints)) == len(prints)
