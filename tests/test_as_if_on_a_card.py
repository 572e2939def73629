"""Faults that would show only on a GPU: a device mix-up, a host sync in a captured step, a request to the network."""

import socket

import pytest
import torch

import divid
from divid.model import from_vlm
from divid.model.generation import graphs
from divid.video.write import write_video
from tests import tiny
from tests.card import CARD, Card, on_card
from tests.model import qwen
from tests.model.promises import two_turns
from tests.searching import colours

SHORT = {"max_new_tokens": 4}


@pytest.fixture
def card(monkeypatch):
    card = Card(monkeypatch)
    card.captures = 0

    def capture(run, device):
        def replay():
            before, result = card.syncs, run()
            assert card.syncs == before, "a host sync in a captured step"
            return result

        card.captures += 1
        return replay

    monkeypatch.setattr(graphs, "capture", capture)
    return card


@pytest.fixture(params=["plain", "converted", "qwen2_5_vl"])
def folder(request, tmp_path):
    if request.param.startswith("qwen"):
        qwen.save(request.param, tmp_path / "vlm")
        divid.model.loading.save_pretrained(*from_vlm(tmp_path / "vlm", **qwen.SMALL), tmp_path / "model")
        return tmp_path / "model"
    return tiny.save(tmp_path / "model", **(tiny.JOINT if request.param == "converted" else {}))


def test_the_stand_in_notices_each_kind_of_fault(card):
    with card:
        there = torch.ones(2, device=CARD)
        assert (there * 2).is_cuda and not there.cpu().is_cuda and card.syncs == 1
        with pytest.raises(RuntimeError, match="on the card and on the host"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
        with pytest.raises(AssertionError, match="a request to localhost"):
            socket.getaddrinfo("localhost", 80)


def test_asking_gives_the_answers_of_a_cpu(card, folder, tmp_path):
    def use(device):
        model = divid.load(folder, device=device, dtype="float32", int8_tower=False)
        video = model.open(tiny.clip(frames=12), cache=True)
        video.save(tmp_path / "clip.divid")
        chat = model.reopen(tmp_path / "clip.divid").chat()
        answers = [chat.ask("Who?", **SHORT), chat.ask("Why?", **SHORT), *video.ask_many(["Who?", "When?"], **SHORT)]
        return [answer.text for answer in answers], video.ground("a cat", **SHORT).spans

    on_the_cpu = use("cpu")
    with card:
        assert use(None) == on_the_cpu
    assert card.captures


def test_a_search_runs(card, folder, tmp_path):
    write_video(tmp_path / "clip.mp4", tiny.clip(frames=8).frames, 2)
    encoder = colours.save(tmp_path / "encoder", colours.untrained())
    with card:
        assert divid.search(tmp_path / "clip.mp4", "red", encoder=encoder, model=folder, min_score=0, top=1)


def test_a_training_step_reaches_every_weight_and_leaves_graphs_possible(card, folder):
    with card:
        loaded = divid.load(folder, dtype="float32")
        model, batch = loaded.model.train(), tiny.training_batch(loaded.processor, two_turns(), two_turns(1, 4))
        model.enable_input_require_grads()
        loss = model(**batch.to(CARD)).loss
        assert on_card(loss) and graphs.obstacle(model) is None
    loss.backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())
