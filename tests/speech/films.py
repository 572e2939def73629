"""Films with sound. The two sentences in voice/ are synthetic: Piper's en_US-ljspeech-medium voice says them."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tests.searching import colours

RATE = 16_000


def said(name):
    with av.open(str(Path(__file__).with_name("voice") / f"{name}.ogg")) as file:
        resampler = av.AudioResampler("fltp", "mono", RATE)
        return np.concatenate([part.to_ndarray()[0] for frame in file.decode() for part in resampler.resample(frame)])


def track(seconds, sentences=(), noise=0.0):
    """`sentences` are (name, start)."""
    samples = np.random.default_rng(0).normal(0, noise, round(seconds * RATE)).astype(np.float32)
    for name, start in sentences:
        voice = said(name)
        samples[round(start * RATE) :][: len(voice)] += voice
    return samples


def film(path, seconds, sound=None, sound_starts=0, cues=(), rate=2):
    """A grey picture, with `sound` from `sound_starts` on, and embedded `cues`: (start, end, text)."""
    with av.open(str(path), "w") as file:
        picture = file.add_stream("libx264", rate=rate, width=32, height=16)
        audio = None if sound is None else file.add_stream("aac", RATE, layout="mono")
        if cues:
            (srt := path.with_name("embedded.tmp")).write_text(subrip(cues))
            with av.open(str(srt), format="srt") as source:
                text = file.add_stream_from_template(source.streams[0])
                for packet in (packet for packet in source.demux() if packet.size):
                    packet.stream = text
                    file.mux(packet)
            srt.unlink()
        for second in range(seconds):
            for number in range(second * rate, (second + 1) * rate):
                frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), colours.GREY, np.uint8))
                frame.pts = number
                file.mux(picture.encode(frame))
            if audio and second >= sound_starts and len(piece := sound[(second - sound_starts) * RATE :][:RATE]):
                heard = av.AudioFrame.from_ndarray(piece[None], "fltp", "mono")
                heard.sample_rate, heard.time_base, heard.pts = RATE, Fraction(1, RATE), second * RATE
                file.mux(audio.encode(heard))
        file.mux(picture.encode() + (audio.encode() if audio else []))
    return path


def subrip(cues):
    def clock(seconds):
        return f"{int(seconds // 3600):02}:{int(seconds // 60 % 60):02}:{seconds % 60:06.3f}".replace(".", ",")

    return "".join(f"{n}\n{clock(a)} --> {clock(b)}\n{text}\n\n" for n, (a, b, text) in enumerate(cues, 1))
