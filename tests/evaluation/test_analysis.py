import json
from pathlib import Path

import pytest
from PIL import Image

from divid.data import Sample
from divid.evaluation import Benchmark, evaluate, load_benchmark, score
from divid.evaluation.analysis import Case, keyframes_in_spans, router_words, worst_failures
from divid.evaluation.results import Result, VideoResults
from tests.evaluation.runs import parrot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIDEO = VideoResults(stamp="", duration=100, times=[10, 30, 50, 70, 90], results=[])


def result(id="a", text="", **evidence):
    return Result(id=id, question="?", text=text, truncated=False, **evidence)


def case(id, true, asks=None, **evidence):
    return Case(Sample(id=id, video="v.mp4", spans=true, **(asks or {"query": "q"})), result(id, **evidence), VIDEO)


def test_words_are_ranked_by_their_mean_gate_without_case_or_punctuation():
    first = [("When", 0.125), ("the", 0.5), ('"dog', 1.0), ("(A)", 1.0), ("12.5", 0.0), ("isn't", 0.625)]
    words = router_words([result(gates=first), result(gates=[("when?", 0.375), ("DOG.", 0.75)])])
    assert words == {
        "words": 4,
        "least_uses": 1,
        "mean_spatial_gate": 0.5625,
        "temporal": [{"word": "when", "weight": 0.75, "uses": 2}, {"word": "the", "weight": 0.5, "uses": 1}],
        "spatial": [{"word": "dog", "weight": 0.875, "uses": 2}, {"word": "isn't", "weight": 0.625, "uses": 1}],
    }
    many = router_words([result(gates=[("w" * n, n / 300) for n in range(1, 300)])])
    assert [len(word["word"]) for word in many["spatial"]] == list(range(299, 199, -1))


def test_a_rare_word_is_not_ranked_where_enough_are_common():
    common = result(gates=[("w" * n, n / 400) for n in range(1, 201)])
    words = router_words([common] * 9 + [result(gates=[("rare", 1.0)] * 4 + [("usual", 0.75)] * 5)])
    assert (words["least_uses"], words["words"], words["spatial"][0]["word"]) == (5, 201, "usual")


def test_a_router_with_no_preference_gets_no_ranking():
    words = router_words([result(gates=[("when", 0.1), ("dog", 0.1 + 1e-8)])])
    assert (words["temporal"], words["spatial"], words["mean_spatial_gate"]) == ([], [], pytest.approx(0.1))
    assert router_words([result()]) is None


def test_the_share_of_keyframes_in_the_true_spans():
    cases = [
        case("three frames", [[10, 30], [85, 95]], keyframes=[[0, 4], [1, 2], [2, 3]]),
        case("one frame", [[45, 55]], keyframes=[[1, 2], [0, 1], [3, 4]]),
        case("its span is in its prompt", [[0, 99]], {"caption": "c"}, keyframes=[[0, 1]] * 3),
    ]
    assert keyframes_in_spans(cases) == {"questions": 2, "by_layer": [75, 25, 0], "chance": 40, "best": 75}
    assert keyframes_in_spans([case("no spatial branch", [[0, 9]])]) is None


def test_failures_run_from_the_worst():
    choice = {"question": "q", "options": ["x", "y"], "answer": "A"}
    cases = [
        case("found", [[0, 10]], spans=[(0, 5)]),
        case("loose", [[0, 10]], spans=[(0, 4)]),
        case("near", [[0, 10], [80, 85]], spans=[(90, 95)]),
        case("far", [[0, 10]], spans=[(50, 60)]),
        case("no span", [[0, 10]]),
        case("wrong option", [[0, 10]], choice, spans=[(0, 10)], text="B"),
        case("right option", [], choice, text="A"),
    ]
    benchmark = Benchmark("samples", "all", Path(), [one.sample for one in cases])
    report = score(benchmark, [one.result.prediction(one.sample) for one in cases])
    failures = worst_failures(benchmark, {one.sample.id: one for one in cases}, report)
    assert [failure["id"] for failure in failures] == ["far", "near", "no span", "loose", "wrong option"]
    assert (failures[3]["IoU"], failures[4]["IoU"], failures[4]["right"]) == (40, 100, False)


def test_a_run_draws_its_analyses_and_leaves_no_stale_picture(run_eval, mixed, tmp_path):
    out = tmp_path / "out"
    assert run_eval(mixed, "--plots", "--failures", 2).status == 0
    analysis = json.loads((out / "analysis.json").read_text())
    assert (analysis["keyframes"]["questions"], len(analysis["keyframes"]["by_layer"])) == (4, 2)
    assert [failure["plot"] for failure in analysis["failures"]] == ["plots/failure_01.png", "plots/failure_02.png"]
    pictures = sorted((out / "plots").iterdir())
    assert [path.stem for path in pictures] == ["failure_01", "failure_02", "keyframes", "router_words"]
    assert all(len(Image.open(path).getcolors(1 << 24)) > 50 for path in pictures)
    run_eval(mixed)
    assert not (out / "plots").exists()


@pytest.mark.parametrize("framework", ["full", "slow_fast"])
def test_a_rival_with_no_keyframes_or_router_is_evaluated_too(mixed, tmp_path, framework):
    model = parrot("From 8 to 9 s.", framework=framework, writes_timestamps=True)
    evaluate(load_benchmark(mixed), tmp_path / "out", model, limit=1, failures=1)
    analysis = json.loads((tmp_path / "out/analysis.json").read_text())
    assert (analysis["router_words"], analysis["keyframes"]) == (None, None)
    assert [path.name for path in (tmp_path / "out/plots").iterdir()] == ["failure_01.png"]
