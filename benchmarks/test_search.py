"""Search at the scale of hours, with the default encoder, which is downloaded.

The videos repeat two seconds at 30 frames a second, so the index encodes one frame a part. It still decodes, stores and
reads as much as for any video of that length.
"""

import subprocess
import sys

import pytest
import torch

from divid.searching.calibration import Calibrations
from divid.searching.encoder import Matcher
from divid.searching.index import Index
from divid.searching.searcher import Searcher
from divid.timing import model_clock
from tests.video.clips import encode, steady
from tests.video.test_memory import repeat

PEAK_KIB = """
import re, sys, divid
divid.search(sys.argv[1], "a red car drives by", check=False, device="cpu")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_ten_hours_need_the_memory_of_one_and_a_further_query_under_a_second(
    tmp_path, monkeypatch, small, race, report
):
    if small:
        pytest.skip("has no small size")
    monkeypatch.setenv("DIVID_CACHE", str(tmp_path / "cache"))
    two_seconds, matcher, rows = encode(tmp_path / "a.mp4", steady(60, 30)), Matcher(None, torch.device("cpu")), []
    for hours in (1, 10):
        video = repeat(two_seconds, tmp_path / f"{hours}.mp4", 1800 * hours)
        peak_kib = int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, video]))

        def shortlist(video=video, hours=hours):
            (result,) = Searcher(matcher, None, Calibrations()).find(Index(matcher, video), ["someone opens a door"])
            assert len(result.found.odds) == 1800 * hours

        seconds = race({"shortlist": shortlist}, model_clock(torch.device("cpu")))["shortlist"]
        rows.append({"hours": hours, "indexing's peak (MB)": peak_kib * 1.024e-3, "a further shortlist (s)": seconds})
        report("Search by length", rows[-1])
    assert rows[1]["a further shortlist (s)"] < 1
    assert rows[1]["indexing's peak (MB)"] < 1.2 * rows[0]["indexing's peak (MB)"]
