"""Video-MME is read, asked and scored as its authors do."""

import json

import pytest

from divid.data import Prediction, read_predictions
from divid.evaluation import evaluate, load_benchmark, score
from tests.data.command import run
from tests.data.rows import write_rows
from tests.evaluation import releases
from tests.evaluation.runs import parrot, stand_in

PROMPT = """Select the best answer to the following multiple-choice question based on the video. \
Respond with only the letter (A, B, C, or D) of the correct option.
Why 1?
A. Rain.
B. Sun.
C. A. A. Milne.
D. 4.
The best answer is:"""
SUBTITLES = """1
00:00:02,500 --> 00:00:09,250
<font color="white" size=".72c">It is
warm.</font>

2
00:00:10,000 --> 00:00:10,400
Between two frames.
"""


@pytest.fixture
def release(tmp_path):
    return releases.videomme(tmp_path / "Video-MME")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The best answer is C.", "C"),
        ("Answer: C. Milne", "C"),
        ("Best answer: C", "B"),
        ("Because it is C", "B"),
        ("A man says C.", "A"),
        ("(c)", None),
    ],
)
def test_letters_are_read_as_its_scorer_reads_them(release, text, letter):
    given = [Prediction(name, text=text) for name in ("001-1", "001-2")]
    report = score(load_benchmark("videomme", release, "short"), given)
    assert report.by_question["Acc"].tolist() == [100 * (letter == right) for right in "BC"]
    assert report.counts["unparsable"] == 2 * (letter is None)


def test_its_own_results_file_scores_by_length_domain_and_task(release, capsys):
    responses = {"001": ["B", "C."], "002": ["B", "I do not know."], "003": ["D", "A"]}
    videos = [
        {"video_id": video}
        | {"questions": [{"question_id": f"{video}-{n}", "answer": "B", "response": x} for n, x in enumerate(own, 1)]}
        for video, own in responses.items()
    ]
    command = ["score", "videomme", "--annotations", release, "--predictions", write_rows(release / "r.json", videos)]
    result = run(capsys, *command, "--json")
    figures = json.loads(result.out)
    assert (figures["Acc"], figures["StrictAcc"], figures["unparsable"]) == (60, 50, 1)
    assert "the official Acc leaves out a text with no letter" in result.err
    expected = {"duration/medium": 100, "duration/long": 0, "domain/Knowledge": 100, "sub_category/Food": 0}
    expected |= {"task_type/Counting Problem": 50}
    assert {kind: figures["by_type"][kind]["Acc"] for kind in expected} == expected
    medium = json.loads(run(capsys, *command, "--json", "--split", "medium").out)
    assert (medium["questions"], medium["Acc"], medium["StrictAcc"]) == (2, 100, 50)
    write_rows(release / "r.json", videos[:1])
    figures = json.loads(run(capsys, *command, "--json").out)
    assert (figures["missing"], round(figures["Acc"])) == (4, 33)


def test_a_file_that_is_not_parquet_is_named(release):
    next(release.rglob("*.parquet")).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"00001\.parquet: cannot be read as Parquet"):
        load_benchmark("videomme", release)


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_it_is_asked_with_and_without_subtitles_and_a_run_keeps_its_setting(release):
    model, benchmark = parrot("B"), load_benchmark("videomme", release)
    for name in ("-a", "b", "c"):
        stand_in(release / f"data/{name}.mp4")

    seen, open_clip = [], model.open_clip

    def noted(*arguments, **options):
        seen.append(model.processor.tokenizer.decode((video := open_clip(*arguments, **options))._encoded.tokens))
        return video

    model.open_clip = noted

    def asked(out, **options):
        report = evaluate(benchmark, release / out, model, videos=release, frames=2, limit=2, plots=False, **options)
        assert report.metrics == {"Acc": 50, "StrictAcc": 50}
        assert {one.text for one in read_predictions(release / out / "predictions.jsonl")} == {"B"}
        results = [json.loads(file.read_text())["results"][0] for file in (release / out / "videos").iterdir()]
        return report.split, [result["question"] for result in sorted(results, key=lambda result: result["id"])]

    (subtitles := release / "subtitle").mkdir()
    with pytest.raises(FileNotFoundError, match=r"subtitle: holds no <videoID>\.srt"):
        asked("with", subtitles=subtitles)
    (subtitles / "-a.srt").write_text(SUBTITLES)
    assert asked("without") == ("test, first 2 videos", [PROMPT, PROMPT])
    assert asked("with", subtitles=subtitles) == (
        "test, first 2 videos, with subtitles",
        [PROMPT, PROMPT],
    )
    assert [text.partition("\nThis video's")[2] for text in seen[-2:]] == [
        " subtitles are listed below:\nIt is warm.\n",
        "",
    ]
    with pytest.raises(ValueError, match=r"made with official_prompts\.subtitles = True"):
        asked("with")
    with pytest.raises(ValueError, match="made with official_prompts"):
        asked("without", own_prompts=True)
