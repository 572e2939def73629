import shutil

import numpy as np
import pytest

from divid.tempgcap.sub2 import restore, settle
from tests.tempgcap.inputs import Built, candidate, film, source, tarsier_row

TIMES = np.arange(100) / 10


def settled(jumps, span, step_s=0.0, turn=1.0):
    """The embedding turns by `turn` radians at each frame of `jumps`."""
    angles = np.cumsum(turn * np.isin(np.arange(100), jumps))

    def embed(times):
        chosen = angles[np.rint(times * 10).astype(int)]
        return np.stack([np.cos(chosen), np.sin(chosen)], axis=1)

    ends = settle(TIMES, 10.0, span, embed, min_similarity=0.9, max_shift_s=1.5, step_s=step_s)
    return tuple(end.time for end in ends)


@pytest.mark.parametrize(
    ("jumps", "span", "expected"),
    [
        ([], (4.03, 6.07), (4.03, 6.07)),
        (range(41, 60), (4.0, 6.0), (4.0, 6.0)),  # Motion inside the span moves nothing.
        ([40], (4.0, 6.0), (3.9, 6.0)),
        ([60], (4.0, 6.0), (4.0, 6.1)),
        ([37, 39, 40, 60, 61, 62, 64], (4.0, 6.0), (3.8, 6.3)),  # It stops at the first steady pair.
        ([*range(26, 41), *range(60, 75)], (4.0, 6.0), (2.5, 7.5)),
        (range(25, 41), (4.0, 6.0), (None, 6.0)),
        (range(60, 76), (4.0, 6.0), (4.0, None)),
        (range(100), (0.0, 10.0), (0.0, 10.0)),
        (range(100), (1.5, 8.5), (0.0, 10.0)),
        (range(100), (1.6, 8.4), (None, None)),
    ],
)
def test_a_boundary_moves_outward_until_it_is_steady_by_at_most_the_cap(jumps, span, expected):
    assert settled(jumps, span) == expected


def test_the_threshold_is_a_cosine_of_nine_tenths():
    assert settled([40], (4.0, 6.0), turn=np.arccos(0.901)) == (4.0, 6.0)
    assert settled([40], (4.0, 6.0), turn=np.arccos(0.899)) == (3.9, 6.0)


def test_neighbours_may_be_a_step_apart():
    assert settled([37], (4.0, 6.0)) == (4.0, 6.0)
    assert settled([37], (4.0, 6.0), step_s=0.5) == (3.5, 6.0)


@pytest.mark.parametrize(
    ("video", "span", "in_clip", "expected"),
    [
        ("K/videos/FSPKtVyji6s_000074_000084.mp4", None, True, ("FSPKtVyji6s.mp4", (74, 84))),
        ("FSPKtVyji6s_000074_000084.mp4", (1, 3), True, ("FSPKtVyji6s.mp4", (75, 77))),
        ("FSPKtVyji6s_60.0_210.0.mp4", (1, 3), False, ("FSPKtVyji6s_60.0_210.0.mp4", (1, 3))),
        ("v_abcdef_1_23.mp4", (5, 9), True, ("v_abcdef_1_23.mp4", (5, 9))),
        ("my_film_1.5_3.mkv", None, False, ("my_film.mkv", (1.5, 3))),
    ],
)
def test_a_clip_goes_back_to_where_it_was_cut(video, span, in_clip, expected):
    restored = restore(candidate(video=video, span=span), span_is_in_clip=in_clip)
    assert (restored.video, restored.span) == expected


def test_each_filter_on_real_videos(tmp_path, models):
    film(tmp_path / "steadyvideo.mp4", [0] * 50)
    film(tmp_path / "flash_video.mp4", [1] * 18 + [2, 3] + [4] * 40)
    film(tmp_path / "noisy_video.mp4", range(10, 70))
    film(tmp_path / "short_video.mp4", [5] * 49)
    shutil.copy(tmp_path / "steadyvideo.mp4", tmp_path / "copy__video.mp4")
    names = ["steadyvideo", "flash_video", "noisy_video", "short_video", "copy__video"]
    rows = [tarsier_row(f"VATEX/videos/{name}_000002_000004.mp4", f"About {name}.") for name in names]
    rows += [tarsier_row("steadyvideo.mp4"), tarsier_row("v_steadyvideo.mp4", start_time=2, end_time=4)]
    settings = {"sources": source(tmp_path, rows, format="tarsier"), "min_similarity": 0.99}

    built = Built(tmp_path, models=models, sub2=settings)

    assert [(each.video, each.caption, each.detailed) for each in built.samples] == [
        (str(tmp_path / f"{name}.mp4"), f"About {name}.", True) for name in names[:2]
    ]
    assert [each.spans[0] for each in built.samples] == [(2, 4), pytest.approx((1.7, 4))]
    filters = ["unsettled_boundary", "short_video", "duplicate", "no_timestamps", "duplicate"]
    assert built.dropped == dict(zip("23456", filters, strict=True))
    (threshold,) = built.report["thresholds"]
    assert (threshold["rejected"], threshold["count"], threshold["warning"]) == (3, 6, None)
