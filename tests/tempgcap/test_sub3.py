import json
import runpy
from fractions import Fraction

import numpy as np
import pytest

from divid.tempgcap.candidates import FilterLog
from divid.tempgcap.sub3 import drop_repeated_captions
from divid.video import read_frames
from divid.video.read import frame_times, read_at
from tests.tempgcap.inputs import ANY_DISTRACTOR, Built, candidate, film, source
from tests.video.clips import encode, numbers, steady

WRITTEN = pytest.mark.parametrize("written", [{}, {"write_videos": True, "video_size": [48, 48]}], ids=["list", "file"])


def every_frame(sample):
    """All of a sample's frames, and which of them appear in its span."""
    clip = read_at(sample.source, frame_times(sample.source), size=(48, 48))
    ((start, end),) = sample.spans
    assert clip.duration == pytest.approx(sample.duration, abs=1e-3)
    margin = 1e-6 if isinstance(sample.video, str) else 0  # A file's clock is a whole number of ticks.
    return clip.frames, (start - margin <= clip.times) & (clip.times < end - margin)


@WRITTEN
def test_a_span_holds_all_of_the_target_and_nothing_else(tmp_path, models, written):
    shapes = [(25, (64, 64)), (Fraction(30000, 1001), (48, 96)), (7, (120, 64)), (60, (32, 32)), (12, (64, 80))]
    rows = []
    for index, (fps, size) in enumerate(shapes):
        encode(tmp_path / f"{index}.mp4", steady(23, fps), first=100 * index, size=size)
        rows.append({"video": f"{index}.mp4", "caption": f"Clip {index}."})
    rows[0]["spans"] = [0.21, 0.67]
    own = {index: range(100 * index, 100 * index + 23) for index in range(5)} | {0: range(5, 17)}

    built = Built(tmp_path, models=models, sub3={"sources": source(tmp_path, rows), **ANY_DISTRACTOR, **written})

    assert len(built.samples) == 5
    for index, sample in enumerate(built.samples):
        frames, inside = every_frame(sample)
        assert sample.caption == f"Clip {index}."
        assert numbers(frames[inside]).tolist() == list(own[index])
        assert index not in numbers(frames[~inside]) // 100
        assert 2 <= len(set(numbers(frames[~inside]) // 100)) <= 4
        sampled = read_frames(sample.source, 16, size=(48, 48), start=sample.spans[0][0], end=sample.spans[0][1])
        assert set(numbers(sampled.frames)) <= set(own[index])
    assert bool(list(built.folder.rglob("*.mp4"))) == bool(written)


@WRITTEN
def test_the_same_on_odd_files_whose_frames_show_their_own_times(tmp_path, models, shared, written):
    """Each file lends a stretch of time that no other lends, so a frame's stamp names its clip."""
    read_stamp = runpy.run_path(str(shared / "videos" / "stamp.py"))["read"]
    expected = json.loads((shared / "videos" / "expected.json").read_text())
    spans = {
        "odd_size.webm": (0.0, 0.45),
        "rotate_90.mp4": (0.71, 1.13),
        "animated.gif": (1.45, 1.95),
        "start_offset.ts": (2.25, 2.77),
        "hevc_10bit.mp4": (3.03, 3.5),
        "h264_bframes.mp4": (6.51, 7.2),
        "ntsc.mp4": (9.0, 9.6),
    }

    def stamps(name):
        shown, (start, end) = expected[name]["milliseconds"], spans[name]
        return shown[np.searchsorted(shown, 1000 * start, "right") - 1 : np.searchsorted(shown, 1000 * end)]

    rows = [{"id": name, "video": name, "spans": span, "caption": name} for name, span in spans.items()]
    own = source(tmp_path, rows, videos=str(shared / "videos" / "files"))
    built = Built(tmp_path, models=models, sub3={"sources": own, **ANY_DISTRACTOR, **written})

    assert list(built.kept) == list(spans)
    for name, sample in built.kept.items():
        frames, inside = every_frame(sample)
        seen = np.array([read_stamp(frame).milliseconds for frame in frames])
        assert seen[inside].tolist() == stamps(name)
        assert not set(seen[~inside]) & set(stamps(name))


def test_repeated_captions_and_clips_are_dropped(tmp_path, models):
    captions = ["A dog runs.", "a dog  RUNS", "A cat.", "A bird.", "A fish."]
    rows = [{"video": film(tmp_path / f"{n}.mp4", [n] * 5), "caption": text} for n, text in enumerate(captions)]
    settings = {"sources": source(tmp_path, [*rows, rows[2] | {"caption": "Again."}]), **ANY_DISTRACTOR}
    built = Built(tmp_path, models=models, sub3=settings)
    assert built.dropped == {"1": "repeated_caption", "5": "duplicate"}
    assert not any(part.path.endswith("/1.mp4") for sample in built.samples for part in sample.video)
    assert Built(tmp_path, "sub3.max_same_caption=2", models=models, sub3=settings).dropped == {"5": "duplicate"}


def test_clips_that_look_alike_are_not_stitched_and_sources_mix_only_when_told_to(tmp_path, models):
    def clips(name, scenes):
        videos = [film(tmp_path / f"{name}{n}.mp4", [scene] * (5 + n)) for n, scene in enumerate(scenes)]
        return source(tmp_path, [{"id": video, "video": video, "caption": video} for video in videos], name)

    settings = {"sources": [clips("same", [0, 0, 0]), clips("varied", [1, 2, 3])], "max_text_similarity": 1}
    settings["max_visual_similarity"] = 0.99
    built = Built(tmp_path, models=models, sub3=settings)
    assert built.dropped == {f"same{n}.mp4": "no_distractors" for n in range(3)}
    assert "2 too similar frames" in built.rows[0]["reason"]
    assert "sub3 has no samples from same: no_distractors dropped 3 of 3" in built.report["warnings"]

    mixed = Built(tmp_path, "sub3.mix_sources=true", models=models, sub3=settings)
    for n in range(3):
        assert sum("/same/" in clip for clip in mixed.kept[f"same{n}.mp4"].meta["clips"]) == 1


def test_captions_that_differ_in_a_vowel_sign_are_no_repeats():
    clips = [candidate(str(number), caption=caption) for number, caption in enumerate(["दिन", "दान", "दान!"])]
    assert [clip.id for clip in drop_repeated_captions(clips, 1, FilterLog())] == ["0", "1"]
