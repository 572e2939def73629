import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from divid.lgmr import Grounder, load
from divid.lgmr.dataset import Examples, Sources
from divid.lgmr.features import collate
from divid.lgmr.synopses import read_synopses, with_durations
from divid.plots import plot_synopsis
from tests.data.rows import grounding, write_rows
from tests.lgmr.small import build

GROUNDER = Grounder(build())
GOOD = {
    "streams": [np.sin(np.arange(72.0)).reshape(12, 6), np.cos(np.arange(20.0)).reshape(5, 4)],
    "paragraphs": [np.sin(np.arange(24.0)).reshape(3, 8), torch.arange(16.0).cos().reshape(2, 8)],
    "duration": 30,
}


def test_a_saved_model_grounds_the_same(tmp_path):
    GROUNDER.model.save_pretrained(tmp_path)
    found = load(tmp_path, device="cpu").ground_features(**GOOD)
    assert found.spans == GROUNDER.ground_features(**GOOD).spans
    assert (found.window, found.words, found.video_attention.shape) == ((0, 30), [["0", "1", "2"], ["0", "1"]], (2, 12))
    for weights in (found.video_attention, *found.word_attention):
        np.testing.assert_allclose(weights.sum(1), 1, rtol=1e-5)


def test_a_model_of_format_version_1_still_gives_its_spans():
    spans = load(Path(__file__).parent / "model_v1", device="cpu").ground_features(**GOOD).spans
    np.testing.assert_allclose(spans, [[14.1321, 20.0419], [21.481, 25.7955]], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streams": np.ones((12, 10))}, r"got 1, but the model takes 2, of widths \[6, 4\]"),
        ({"streams": GOOD["streams"][::-1]}, r"streams\[0\]: the features are 4 wide, but the model takes 6"),
        ({"streams": [np.ones((6, 12)), np.ones((5, 4))]}, "transpose them"),
        ({"streams": [np.ones((3, 6)), np.full((5, 4), math.nan)]}, r"streams\[1\]: step 0 holds NaN or infinity"),
        ({"streams": [np.full((3, 6), 1e300), np.ones((5, 4))]}, "holds NaN or infinity"),
        ({"streams": [np.full((3, 6), 3e38), np.ones((5, 4))]}, "far too large"),
        ({"streams": [np.ones((2**16 + 1, 6)), np.ones((5, 4))]}, "the limit is 65,536"),
        ({"paragraphs": [np.ones((3, 8)), np.ones((0, 8))]}, "paragraph 2: is empty"),
        ({"paragraphs": [np.ones((3, 9))]}, "paragraph 1: the features are 9 wide, but the model takes 8"),
        ({"paragraphs": [np.ones(8)]}, r"features are \[tokens, width\]"),
        ({"paragraphs": []}, "has 0 paragraphs"),
        ({"paragraphs": ["He runs."]}, "trained on files of text features"),
        ({"paragraphs": "He runs."}, "give a list"),
        ({"duration": math.nan}, "duration is nan"),
    ],
)
def test_bad_features_get_a_clear_error(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GROUNDER.ground_features(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "is not LGMR"),
        ({"format_version": 2}, "needs a newer Divid"),
        ({"decoder_layers": 2}, "do not fit its config"),
        ({"text_width": 9}, "do not fit its config"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, change, message):
    GROUNDER.model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def examples_of(folder, *rows):
    np.save(folder / "v.npy", np.arange(100.0).reshape(10, 10))
    (folder / "text").mkdir()
    np.savez(folder / "text/v.npz", a=np.ones((2, 8)))
    synopses = with_durations(read_synopses(write_rows(folder / "a.jsonl", *rows)), measure_all=False)
    return Examples(synopses, Sources([folder], folder / "text", 1))


def test_a_window_takes_its_own_steps_and_keeps_the_videos_times(tmp_path):
    example = examples_of(tmp_path, grounding(duration=20, start=10, end=18, spans=[12, 16]))[0]
    assert example.video[:, 0].tolist() == [50, 60, 70, 80]
    assert collate([example])["labels"].flatten().tolist() == [0.25, 0.75]
    ((start, end),) = GROUNDER._run([example])[0].spans
    assert 10 <= start < end <= 18


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([grounding()], 'a.jsonl:1: has no "duration"'),
        ([grounding(id=i, video=f"{i}/v.mp4", duration=9) for i in "ab"], "a.jsonl:2: .* share the feature files"),
    ],
)
def test_feature_files_need_a_duration_and_one_video_a_name(tmp_path, rows, message):
    with pytest.raises((ValueError, OSError), match=message):
        examples_of(tmp_path, *rows)[0]


def test_the_figure_has_spans_attention_and_words(tmp_path):
    found = GROUNDER.ground_features(**GOOD)
    found.words[1][:] = ["costs", "$5$"]
    plot_synopsis(found, tmp_path / "a.svg", true_spans=[[(1, 5), (7, 9)], [(10, 20)]])
    drawn = (tmp_path / "a.svg").read_text()
    assert all(f">{label}" in drawn for label in ("predicted", "true", "Q2", "Attention over time", "costs", "$5$"))
    with pytest.raises(ValueError, match="true_spans has 1 entries"):
        plot_synopsis(found, tmp_path / "a.svg", true_spans=[[(1, 5)]])
