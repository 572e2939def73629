import pytest
import torch
from transformers import AutoModelForCausalLM

from divid.model import Evidence
from tests import tiny
from tests.model import paper, promises


@pytest.mark.parametrize("llm", ["qwen2", "llama", "qwen3"])
def test_logits_and_every_gradient_equal_the_paper(llm):
    promises.assert_equals_the_paper(*tiny.build(llm=llm), promises.two_turns())


@pytest.mark.parametrize("frames", [1, 2, 6])
def test_one_turn_equals_the_paper_with_fewer_frames_than_k_too(frames):
    model, processor = tiny.build(num_keyframes=3, temporal_grid=3)
    promises.assert_equals_the_paper(model, processor, tiny.chat(tiny.clip(1, frames), "Why?", "Because."))


@pytest.mark.parametrize("llm", ["qwen2", "llama", "qwen3"])
@torch.no_grad()
def test_a_fully_temporal_gate_gives_the_backbones_own_logits(llm):
    model, processor = tiny.build(llm=llm)
    for layer in model.model.layers:
        layer.router.weight.zero_()
        layer.router.bias.copy_(torch.tensor([0, -torch.inf]))
    backbone = AutoModelForCausalLM.from_config(tiny.text_config(llm)).eval()
    assert not backbone.load_state_dict(model.state_dict(), strict=False).missing_keys
    inputs = tiny.training_batch(processor, promises.two_turns())
    logits = model(**inputs, logits_to_keep=0).logits
    embeddings = paper.embed(model.double(), inputs)[2].float()
    torch.testing.assert_close(logits, backbone(inputs_embeds=embeddings[None]).logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_text_alone_is_the_backbone_whatever_the_gate():
    model, _ = tiny.build()
    backbone = AutoModelForCausalLM.from_config(tiny.text_config()).eval()
    backbone.load_state_dict(model.state_dict(), strict=False)
    tokens = torch.randint(tiny.VOCABULARY, (2, 17))
    ours, theirs = model(tokens, labels=tokens, logits_to_keep=0), backbone(tokens, labels=tokens)
    torch.testing.assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss), atol=1e-4, rtol=0)


def test_answer_tokens_never_change_the_keyframes():
    chosen = [promises.assert_answers_do_not_vote(*tiny.build(seed)) for seed in range(5)]
    assert all(len(keyframes) == 2 for keyframes in chosen)
    assert len({str(keyframes) for keyframes in chosen}) > 1


@torch.no_grad()
def test_evidence_holds_the_papers_scores_and_their_top_k():
    model, processor = tiny.build()
    inputs = processor("What is it?", tiny.clip())
    model(**inputs, evidence=(evidence := Evidence()))
    for layer, scores in enumerate(paper.run(model.double(), inputs)[1]):
        torch.testing.assert_close(evidence.scores[layer][0].double(), scores, atol=1e-5, rtol=0)
        assert evidence.keyframes[layer][0].tolist() == sorted(scores.topk(2).indices.tolist())
        assert len(evidence.spatial_gates[layer][0]) == inputs["voter_mask"].sum()


@torch.no_grad()
def test_new_weights_start_as_the_identity_and_the_configured_gate():
    model, processor = tiny.build(scramble=False, spatial_gate=0.1)
    model(**processor("What?", tiny.clip()), evidence=(evidence := Evidence()))
    for layer in model.model.layers:
        assert torch.equal(layer.keyframe_projector.weight, torch.eye(32))
        assert evidence.spatial_gates[layer.index][0].tolist() == pytest.approx(
            [0.1] * len(evidence.spatial_gates[0][0])
        )
