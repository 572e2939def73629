"""The engine on made-up evidence, for which the right moments are known."""

import json

import numpy as np
import pytest

import divid
from divid.data import Sample, write_samples
from divid.searching.calibration import SHIPPED, Calibration, Calibrations, Weights
from divid.searching.encoder import brightened
from divid.searching.engine import Footage, Moment, described, find
from divid.searching.likeness import Belief, most_telling
from divid.searching.searcher import sharpened
from tests import tiny
from tests.data.command import run
from tests.searching import colours

BOTH = Calibration.read(SHIPPED / "smolvlm2-500m.json").both


def footage(scenes):
    """One frame a second. Frames of one scene look alike."""
    looks = 2 * np.eye(max(scenes) + 1)[scenes] + np.random.default_rng(0).normal(0, 0.02, (len(scenes), 1))
    return Footage(np.arange(len(scenes) + 1.0), looks.astype(np.float32))


def found(scenes, verdicts, logits=None, query="a cat", **options):
    """The spans, and how many frames the model was asked about. `verdicts` and `logits` go by scene."""
    video, own = footage(scenes), np.array(logits or [-8] * len(verdicts), np.float32)[scenes]
    result = find(query, video, own, lambda frame: verdicts[scenes[frame]], BOTH, **options)
    return [moment.span(video) for moment in result.moments], len(result.verdicts)


def test_three_times_best_first():
    scenes = [0] * 4 + [1] * 3 + [0] * 6 + [2] * 2 + [0] * 8 + [3] * 4 + [0] * 5
    assert found(scenes, [-4, 2, 3, 2.5], [-12, -5, -5, -5])[0] == [(13, 15), (23, 27), (4, 7)]


def test_never_but_for_the_best_guess():
    scenes, verdicts = [0] * 20 + [1] * 6 + [2] * 6, [-5, -2, -5]
    spans, asked = found(scenes, verdicts)
    assert spans == [] and asked <= 5
    assert found(scenes, verdicts, best_guess=True)[0] == [(20, 26)]


def test_the_models_yes_raises_a_score_and_its_no_lowers_one():
    assert found([0] * 16 + [1] * 16, [-4, 2.5], [-1, -11])[0] == [(16, 32)]


def test_what_stays_is_one_moment_and_costs_few_frames_even_in_an_hour():
    spans, asked = found([0] * 900 + [1] * 900, [2.5, 3.5], [-4, -3])
    assert spans == [(0, 1800)] and asked < 10


def test_a_plain_noun_lasts_while_it_is_likelier_than_not_and_a_longer_query_only_near_its_best():
    scenes, verdicts, logits = [0] * 12 + [1] * 6 + [0] * 8 + [2] * 6, [0.3, 2.2, -3], [-3, -2, -9]
    assert found(scenes, verdicts, logits, "a bottle")[0] == [(0, 26)]
    assert found(scenes, verdicts, logits, "a hand holds a bottle")[0] == [(12, 18)]


def test_only_dark_frames_are_brightened():
    frames = np.array([0, 1, 1, 4, 8, 16, 50, 100, 130], np.uint8).reshape(3, 1, 1, 3)
    assert brightened(frames).flatten().tolist() == [0, 16, 16, 32, 64, 128, 50, 100, 130]


def test_the_best_of_many_frames_must_be_better():
    assert (
        found([0] * 30 + [1] * 2, [-4, 0.5], [-12, -6])[0] and not found([0] * 1798 + [1] * 2, [-4, 0.5], [-12, -6])[0]
    )


@pytest.mark.parametrize("backwards", [False, True])
def test_sitting_down_is_not_standing_up_played_backwards(backwards):
    scenes = ([0] * 16 + [1] * 16)[:: -1 if backwards else 1]  # Someone stands, and then sits.
    sits, stands = found(scenes, [-3, 2], query="she sits down")[0], found(scenes, [2, -3], query="she stands up")[0]
    assert (sits, stands) == (([], [(15, 32)]) if backwards else ([(15, 32)], []))
    assert found(scenes, [-3, 2], query="she is sitting")[0] == [(0, 16) if backwards else (16, 32)]


def test_a_wobble_before_a_steep_fall_is_no_change_towards_that_state():
    scenes, verdicts = [0] * 3 + [1] * 8 + [2] * 21, [1.2, 2.3, -3]
    assert found(scenes, verdicts, [-6, -5, -10], "she sits down")[0] == []


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        ("When does a bird appear?", "a bird"),
        ("when is there a red car in the video", "a red car"),
        ("When can we see the sea?", "the sea"),
        ("When is the dog visible?", "the dog"),
        ("When does she sit down?", "she sit down"),
        ("text on the screen", "text on the screen"),
    ],
)
def test_a_question_counts_as_what_it_asks_for(query, shown):
    assert described(query) == shown


def test_a_brief_scene_is_among_the_most_telling_and_like_frames_get_like_verdicts():
    scenes = np.array([0] * 12 + [1] + [0] * 9 + [2] * 10)
    looks, truth = footage(scenes).looks, np.array([-2.0, 3.0, 0.0])[scenes]
    belief, asked = Belief(looks, np.zeros(32)), most_telling(looks, 3)
    for frame in asked:
        belief.learn(frame, truth[frame])
    assert sorted(scenes[asked]) == [0, 1, 2] and belief.mean == pytest.approx(truth, abs=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_sharpened_ends_are_within_a_quarter_of_a_second(seed):
    start, length = np.random.default_rng(seed).uniform([3, 2], [20, 9])

    def logits_at(moments):
        return np.where((start <= moments) & (moments < start + length), 2, -14).astype(np.float32)

    video = Footage(np.arange(0.0, 41, 2), np.zeros((20, 1)))
    (inside,) = np.nonzero((logits := logits_at(video.times)) > 0)
    moment = Moment(frames=range(inside[0], inside[-1] + 1), peak=inside[0], odds=5)
    assert sharpened(moment, video, logits, logits_at) == pytest.approx((start, start + length), abs=0.25)


def test_no_model_inherits_weights_that_were_fitted_for_another():
    shipped, known = Calibration.read(SHIPPED / "smolvlm2-500m.json"), Calibrations()
    model, encoder = shipped.model_ids[0], shipped.encoder_ids[0]
    assert [known.weights(*ids) for ids in ((model, encoder), (model, None))] == [shipped.both, shipped.model]
    other = known.weights("another", encoder)
    assert (other.verdict, other.logit, other.offset) == (1, shipped.encoder.logit, shipped.encoder.offset)
    assert known.weights(model, "another").logit == known.weights(None, "another").logit == 1
    assert isinstance(other, Weights)


def test_calibrating_on_ones_own_labels(tmp_path, options, capsys):
    samples = []
    for number, (shown, absent) in enumerate([("red", "blue"), ("blue", "green"), ("green", "red")] * 4):
        video = colours.film(tmp_path / f"{number}.mp4", 8, [(shown, number % 3, 4 + number % 4)])
        samples.append(Sample(id=f"{number}", video=video, query=shown, spans=[(number % 3, 4 + number % 4)]))
        samples.append(samples[-1].model_copy(update={"id": f"no {number}", "query": absent, "spans": ()}))
    write_samples(labels := tmp_path / "labels.jsonl", samples)
    words, out = [f"--{name}={value}" for name, value in options.items()], tmp_path / "own.json"
    both, _, alone = map(json.loads, run(capsys, "calibrate", labels, "--out", out, "--json", *words).out.splitlines())
    assert all(row["missed (%)"] == row["invented (%)"] == 0 and row["IoU"] > 0.8 for row in (both, alone))
    video = divid.load(options["model"]).open(samples[0].video, encoder=options["encoder"], calibration=out)
    assert [answer.spans for answer in video.ground_many(["red", "blue"])] == [[pytest.approx((0, 4), abs=0.3)], []]
    with pytest.raises(ValueError, match=r"own\.json: was fitted for another model"):
        divid.search(samples[0].video, "red", calibration=out, **options | {"model": tiny.save(tmp_path / "m", seed=1)})
    write_samples(labels, samples[::2])
    assert "these have 12, 12 and 0" in run(capsys, "calibrate", labels, "--out", out, *words).err
