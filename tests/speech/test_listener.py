"""With the real whisper-tiny."""

import tracemalloc

import numpy as np
import pytest
import torch

from divid.speech.listener import Listener
from divid.speech.transcript import find_phrase
from divid.speech.whisper import RATE, windows
from divid.video.local import LocalFile
from divid.video.sound import sound
from divid.video.write import cut_clip
from tests.speech.films import film, subrip, track

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def listener():
    listener = Listener("openai/whisper-tiny", CPU)
    try:
        listener._whisper.transcribe(0, track(1, noise=0.1))
    except FileNotFoundError:
        pytest.skip("needs openai/whisper-tiny from the hub")
    return listener


def start_of(transcript, phrase):
    found = find_phrase(transcript, phrase)
    assert len(found) == 1, transcript
    ((cue, _),) = found
    return cue.start


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_words_have_the_pictures_clock_also_where_the_sound_starts_later(listener, tmp_path, name):
    video = film(tmp_path / name, 90, track(80, [("help", 3), ("password", 70)]), sound_starts=8)
    said = listener.transcript(video)
    assert (start_of(said, "help"), start_of(said, "secret password")) == pytest.approx((11, 78), abs=1)


def test_a_window_a_part_and_a_cut_clip_keep_their_own_clocks(listener, tmp_path):
    video = film(tmp_path / "a.mp4", 50, track(50, [("help", 3), ("password", 40)]))
    cut_clip(tmp_path / "cut.mp4", video, 38, 46)
    window, cut = listener.transcript(video, 30), listener.transcript(tmp_path / "cut.mp4")
    parts = listener.transcript([{"path": video, "start": 20, "end": 25}, {"path": video, "start": 30}])
    assert [start_of(said, "secret password") for said in (window, cut, parts)] == pytest.approx([40, 2, 15], abs=1)
    assert not find_phrase(window, "help me")


@pytest.mark.parametrize("kind", ["noise", "tune"])
def test_noise_and_music_give_no_words(listener, tmp_path, kind):
    times = np.arange(12 * RATE) / RATE
    pitch = 220 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 7, 9, 12], 48)[(times * 4).astype(int)] / 12)
    tune = (
        sum(np.sin(2 * np.pi * np.cumsum(pitch * k) / RATE) / k for k in (1, 2, 3)) * np.exp(-3 * (times * 4 % 1)) / 6
    )
    samples = track(12, noise=0.05) * (times % 1 < 0.3) if kind == "noise" else tune.astype(np.float32)
    assert listener.transcript(film(tmp_path / "a.mp4", 12, samples)) == ()


def test_it_is_made_once_and_damage_costs_a_warning_each_time(listener, tmp_path, monkeypatch):
    import av

    video = film(tmp_path / "a.mp4", 20, track(20, [("help", 12)], noise=0.002))
    with av.open(str(video)) as file:
        spoilt = [(packet.pos, packet.size) for packet in file.demux(audio=0) if packet.size][30:90]
    data = bytearray(video.read_bytes())
    for at, size in spoilt:
        data[at : at + size] = b"\xff" * size
    video.write_bytes(data)
    for _ in range(2):
        with pytest.warns(UserWarning, match="a.mp4: its sound track is damaged"):
            assert start_of(listener.transcript(video), "help") == pytest.approx(12, abs=1)
        monkeypatch.setattr(listener, "_transcribe", None)


def test_subtitles_steady_noise_and_no_sound_need_no_whisper(tmp_path):
    hear, cues = Listener("./absent", CPU).transcript, [(1.5, 3.0, "Good morning")]
    assert hear(film(tmp_path / "mute.mp4", 4)) == hear(film(tmp_path / "hiss.mp4", 4, track(4, noise=0.02))) == ()
    video = film(tmp_path / "a.mkv", 4, track(4, [("help", 0)]), cues=cues)
    assert hear(video) == hear(video.read_bytes()) == tuple(cues)
    (tmp_path / "a.srt").write_text(subrip([(0, 1, "Beside")]))
    (tmp_path / "given.srt").write_text(subrip([(0, 1, "Given")]))
    assert (hear(video)[0].text, hear(video, subtitles=tmp_path / "given.srt")[0].text) == ("Beside", "Given")
    (tmp_path / "a.srt").write_text("no cue")
    with pytest.warns(UserWarning, match=r"not used: .*a\.srt:1"):
        assert hear(video) == tuple(cues)


def test_a_machine_without_the_default_whisper_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr("divid.speech.whisper.DEFAULT_SPEECH_MODEL", "./absent")
    with pytest.warns(UserWarning, match="its sound is not heard: ./absent"):
        assert Listener(None, CPU).transcript(film(tmp_path / "a.mp4", 4, track(4, [("help", 0)]))) == ()


def test_windows_hold_every_sound_once_and_end_at_a_lull():
    samples = track(100, noise=0.1) * (np.arange(100 * RATE) // 4000 % 4 > 0)
    samples[27 * RATE : 28 * RATE] = samples[40 * RATE : 90 * RATE] = 0
    cut = list(windows(np.array_split(samples, 777)))
    assert 27 <= len(cut[0][1]) / RATE <= 28 and all(len(own) <= 30 * RATE for _, own in cut) and len(cut) == 3
    again = np.zeros_like(samples)
    for start, own in cut:
        again[round(start * RATE) :][: len(own)] += own
    np.testing.assert_array_equal(again, samples)


def test_memory_does_not_grow_with_the_length(tmp_path):
    file, peaks = (
        LocalFile.of(film(tmp_path / "a.mp4", 360, track(360, [("help", 4 * n) for n in range(89)]), rate=1)),
        [],
    )
    for end in (120, 360):
        tracemalloc.start()
        assert sum(len(own) for _, own in windows(x[0] for x in sound(file, RATE, [], 0, end))) > 0.8 * end * RATE
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
