import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.model.promises import gradients, two_turns


def conversations():
    video = tiny.clip(1)
    asked = [tiny.chat(video, f"What is thing {n}?", "A cup." * n) for n in range(1, 5)]
    return [*asked, two_turns(2, frames=3), tiny.chat(None, "Hello?", "Hi.")]


@pytest.mark.parametrize("selection", ["top_k", "weighted", "uniform", "segment", "debiased"])
def test_a_batch_that_shares_videos_has_the_gradients_of_its_samples_alone(selection):
    model, processor = tiny.build(selection=selection, num_keyframes=4)
    batch = tiny.training_batch(processor, *conversations())
    assert len(batch["pixel_values"]) == 6 + 3
    count = (batch["labels"] != -100).sum()
    alone = sum(model(**tiny.training_batch(processor, c), num_items_in_batch=count).loss for c in conversations())
    together = model(**batch).loss
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(gradients(model, together), gradients(model, alone), atol=2e-5, rtol=1e-4)


def test_optimizer_steps_through_the_native_backward_lower_the_loss(monkeypatch):
    monkeypatch.setenv("DIVID_BACKEND", "cpu")
    model, processor = tiny.build(scramble=False)
    batch, optimizer = tiny.training_batch(processor, *conversations()), torch.optim.AdamW(model.parameters(), 1e-2)
    losses = []
    for _ in range(15):
        losses.append(model.train()(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.6 * losses[0]
    assert not torch.equal(model.model.layers[0].keyframe_projector.weight, torch.eye(32))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"selection": "importance"}, {"fusion": "output"}, tiny.LAZY, tiny.JOINT], ids=str
)
def test_gradient_checkpointing_changes_no_gradient(reentrant, settings):
    runs = []
    for checkpointing in (False, True):
        model, processor = tiny.build(**settings)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        calls = []
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        model.train()(**tiny.training_batch(processor, *conversations())).loss.backward()
        passes = 2 if settings == tiny.LAZY else 1  # The keyframes have one of their own, and scouting has no gradient.
        assert len(calls) == passes * (1 + checkpointing) + passes - 1
        runs.append({name: weight.grad for name, weight in model.named_parameters()})
    torch.testing.assert_close(*runs)


def test_the_head_runs_only_where_there_is_a_label():
    model, processor = tiny.build()
    batch = tiny.training_batch(processor, *conversations())
    with FlopCounterMode(display=False) as counter:
        assert model(**batch).logits is None
    flops = sum(counter.get_flop_counts()["DividForConditionalGeneration.lm_head"].values())
    assert flops == 2 * 32 * tiny.VOCABULARY * (batch["labels"] != -100).sum()


@pytest.mark.parametrize("llm", ["qwen2", "qwen3"])
def test_autocast_and_bfloat16_weights_stay_near_float32(llm):
    model, processor = tiny.build(llm=llm, num_keyframes=6)  # With every frame chosen, rounding cannot change a choice.
    batch = tiny.training_batch(processor, *conversations())
    exact = model(**batch).loss
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(**batch).loss
    assert all(gradient.isfinite().all() for gradient in gradients(model, mixed).values())
    for loss in (mixed, model.bfloat16()(**batch).loss):
        assert loss.item() == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gpu_agrees_with_the_cpu(dtype):
    model, processor = tiny.build(text={"head_dim": 64}, num_keyframes=6)
    batch = tiny.training_batch(processor, *conversations())
    exact = gradients(model, model(**batch).loss)
    ours = gradients(model.to("cuda", dtype), model(**batch.to("cuda")).loss)
    exact, ours = (torch.cat([g.flatten().float().cpu() for g in run.values()]) for run in (exact, ours))
    assert (ours - exact).norm() < 0.1 * exact.norm()
