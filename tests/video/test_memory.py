import subprocess
import sys
from pathlib import Path

import av
import pytest

from tests.video.clips import encode, steady

# getrusage would report the peak of the process that started this one.
PEAK_KIB = """
import re, sys
from divid.video import read_frames
assert len(read_frames(sys.argv[1], 128, size=(224, 224)).frames) == 128
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def repeat(source, path, times):
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        video = old.streams.video[0]
        stream = new.add_stream_from_template(video)
        packets = [(packet, packet.pts, packet.dts) for packet in old.demux() if packet.size]
        for shift in range(0, times * video.duration, video.duration):
            for packet, pts, dts in packets:
                packet.pts, packet.dts, packet.stream = pts + shift, dts + shift, stream
                new.mux(packet)
    return path


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from Linux's /proc")
def test_an_hour_needs_about_the_memory_of_a_minute(tmp_path, request):
    two_seconds = encode(tmp_path / "short.mp4", steady(60, 30), size=(180, 320))
    minute, hour = (
        int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, path], cwd=request.config.rootpath))
        for path in (repeat(two_seconds, tmp_path / f"{times}.mp4", times) for times in (30, 1800))
    )
    print(f"peak: {minute / 1024:.0f} MiB for a minute, {hour / 1024:.0f} MiB for an hour")
    assert hour < 1.25 * minute
