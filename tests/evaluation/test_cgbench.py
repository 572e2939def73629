"""CG-Bench is asked, and its letters are read, as its own code does."""

import json

import pytest

from divid.data import Prediction, read_predictions
from divid.evaluation import evaluate, load_benchmark, score
from divid.evaluation.official_prompts import CGBenchPrompts
from tests.data.rows import write_rows
from tests.evaluation.runs import parrot, stand_in

ROW = {"qid": 1, "video_uid": "v", "duration": 12, "question": "Why?", "choices": ["rain", "sun", "wind"]}
ROW |= {"right_answer": "B", "clue_intervals": [[2, 6]]}
SUBTITLES = """1
00:00:02,500 --> 00:00:09,250
It is warm.
太阳出来了

2
00:00:10,000 --> 00:00:10,400
Between two frames.
"""


@pytest.fixture
def clone(tmp_path):
    write_rows(tmp_path / "cgbench_mini.json", [ROW])
    for name, text in {
        "run/utils.py": 'import absent\nSYS = {"long_acc": ("Pick " "one.\\n"), "miou": "Find it.\\n"}\nabsent.run()',
        "cg_subtitles/v.srt": SUBTITLES,
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, encoding="utf-8")
    stand_in(tmp_path / "v.mp4")
    return tmp_path


def test_a_prompt_has_the_instruction_the_subtitles_on_screen_and_the_frames_times(clone):
    benchmark = load_benchmark("cgbench", clone)
    assert CGBenchPrompts.beside(benchmark).write("miou", benchmark.samples[0], [1 / 3, 3.0, 9.0, 11.0]) == (
        "Find it.\nThe subtitles of the video are as follows:\n\n[2.5, 9.25] It is warm. 太阳出来了\n\n"
        "A total of 4 frames are sampled. Their corresponding timestamps are:\n\n0.3333, 3.0, 9.0, 11.0\n\n"
        "Question: Why?\n\nA:rain\nB:sun\nC:wind\n\n"
    )


@pytest.mark.parametrize(("name", "result"), [("run/utils.py", "a paraphrase"), ("cg_subtitles/v.srt", "no subtitles")])
def test_a_lacking_file_gets_a_warning_and_a_broken_one_an_error(clone, name, result):
    benchmark = load_benchmark("cgbench", clone)
    (clone / name).write_text("Not found")
    with pytest.raises(ValueError, match=name):
        CGBenchPrompts.beside(benchmark)
    (clone / name).unlink()
    with pytest.warns(UserWarning, match=result):
        CGBenchPrompts.beside(benchmark)


def test_the_answer_and_the_clues_are_asked_apart_and_a_run_keeps_its_wording(clone):
    model, benchmark = parrot("B [[2, 4]]", writes_timestamps=True), load_benchmark("cgbench", clone)

    def asked(out, **options):
        report = evaluate(benchmark, clone / out, model, videos=clone, frames=2, plots=False, **options)
        assert (report.metrics["Acc"], report.metrics["mIoU"]) == (100, 50)
        assert score(benchmark, read_predictions(clone / out / "predictions.jsonl")) == report
        return json.loads(next((clone / out / "videos").iterdir()).read_text())["results"][0]["question"]

    assert asked("official").startswith("Pick one.\nThe subtitles")
    assert asked("own", own_prompts=True).startswith("Why?\n(A) rain")
    with pytest.warns(UserWarning, match="began in the model's own wording"):
        assert asked("own").startswith("Why?")
    with pytest.raises(ValueError, match="made with official_prompts"):
        asked("official", own_prompts=True)
    (clone / "cg_subtitles/v.srt").write_text(SUBTITLES.replace("warm", "hot"), encoding="utf-8")
    with pytest.raises(ValueError, match="subtitles_hash"):
        asked("official")


@pytest.mark.parametrize(
    ("text", "right", "differs"),
    [
        ('A man says so.\n```json\n{"result": "B"}\n```', True, False),
        ('```json\n{"result": B}\n```', True, False),
        ('Not B.\n```json\n{"result": "C"}\n```', False, False),
        ('```json\n{"result": "b"}\n```', False, True),
        ("B is wrong, so C.", True, True),
        ("sun", False, True),
    ],
)
def test_letters_are_read_as_its_scorer_reads_them(clone, recwarn, text, right, differs):
    report = score(load_benchmark("cgbench", clone), [Prediction("1", ((2, 6),), text=text)])
    assert report.metrics["Acc"] == 100 * right
    assert any("as the official scorer reads them" in str(warning.message) for warning in recwarn) == differs
