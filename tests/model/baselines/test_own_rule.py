from pathlib import Path

import numpy as np
import pytest
import torch

from divid.model import Evidence
from divid.model.variants import Selection, register_selection
from tests import tiny
from tests.model import promises

ROOT = Path(__file__).parents[3]


@torch.no_grad()
def test_the_documented_rule_chooses_the_keyframes():
    import examples.own_selection  # noqa: F401

    source = (ROOT / "examples/own_selection.py").read_text()
    assert len(source.splitlines()) < 20
    assert source.partition('"""\n\n')[2] in (ROOT / "docs/guides/comparing-methods.md").read_text()
    model, processor = tiny.build(selection="smoothed")
    model(**processor(["Who?", "Why?"], [tiny.clip(), tiny.clip(1, 4)]), evidence=(evidence := Evidence()))
    for layer, turns in evidence.scores.items():
        for scores, chosen in zip(turns, evidence.keyframes[layer], strict=True):
            assert chosen.tolist() == sorted(np.convolve(scores, [1, 2, 1], "same").argsort()[-2:])
    promises.assert_cache_changes_nothing(model, processor, seed=0)


def test_a_built_in_rule_cannot_be_replaced():
    with pytest.raises(ValueError, match="one of Divid's own"):
        register_selection("uniform")(type("Mine", (Selection,), {}))


def test_importance_draws_frames_in_proportion_to_their_attention():
    torch.manual_seed(0)
    rule = tiny.build(selection="importance")[0].model.layers[0].selection.train()
    first = rule.rank(torch.tensor([0.05, 0.15, 0.3]).expand(20_000, 3), torch.full((20_000, 1), 3)).argmax(1)
    assert (first.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.015)
