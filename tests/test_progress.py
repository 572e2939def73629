import time

from divid import progress


def test_a_pipe_hears_of_slow_work_while_it_lasts_and_nothing_of_quick_work(capsys, monkeypatch):
    assert list(progress.track(range(3), "Counting")) == [0, 1, 2]
    monkeypatch.setattr(progress, "_FIRST_LINE_S", 0.05)
    monkeypatch.setattr(progress, "_NEXT_LINE_S", 0.05)
    said, deadline = "", time.monotonic() + 60
    with progress.progress("Training", 4) as advance, progress.progress("Encoding"):
        advance(1)
        while "Training: 25% after" not in said and time.monotonic() < deadline:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert "Training: 25% after" in said
    assert "Counting" not in said and "Encoding" not in said
