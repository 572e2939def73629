"""Sequences on different videos share a decode step, and join or leave between steps."""

import pytest
import torch

from divid.model.generation import graphs
from divid.model.generation.decode import decode
from tests import tiny
from tests.model.test_graphs import record

STEPS = [[0], [0, 1], [2, 0, 1], [2, 0, 1], [2, 1], [1], [0, 2]]  # the caches that take part in each


def prefilled(model, processor):
    asked = [(["Who?"], tiny.clip(0)), (["What is that?", "Why?"], tiny.clip(1, 3)), (["When?"], tiny.clip(2, 5))]
    return [model(**processor(texts, clip), use_cache=True).past_key_values for texts, clip in asked]


@pytest.mark.parametrize(
    ("settings", "captured"),
    [
        ({}, False),
        ({}, True),
        (tiny.JOINT, False),
        (tiny.JOINT, True),
        ({"fusion": "output"}, False),
        ({"framework": "literal"}, False),
        ({"framework": "aim"}, False),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_shared_step_gives_each_sequence_the_logits_that_it_has_alone(settings, captured, monkeypatch):
    monkeypatch.setattr(graphs, "on_gpu", lambda model: True)
    monkeypatch.setattr(graphs, "capture", record)
    model, processor = tiny.build(**settings)
    together, alone = prefilled(model, processor), prefilled(model, processor)
    for members in STEPS:
        tokens = [torch.randint(6, tiny.VOCABULARY, (len(alone[member].sequences),)) for member in members]
        shared = decode(model, [together[member] for member in members], torch.cat(tokens), captured)
        each = [
            model(own[:, None], cache=alone[member]).logits[:, 0] for member, own in zip(members, tokens, strict=True)
        ]
        torch.testing.assert_close(shared, torch.cat(each), atol=1e-4, rtol=0)
    assert bool(len(model.graphs)) == captured


@torch.no_grad()
def test_a_shared_step_reads_the_weights_once_and_each_video_in_place():
    model, processor = tiny.build()
    caches, batches = prefilled(model, processor), []
    places = [cache.kv.layers["0"][0].data_ptr() for cache in caches]
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    decode(model, caches, torch.tensor([7, 8, 9, 10]))
    assert batches == [4]
    assert places == [cache.kv.layers["0"][0].data_ptr() for cache in caches]
