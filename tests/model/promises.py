"""Checks that the default model and every variant must pass."""

import copy

import torch

from divid.model import Evidence
from tests import tiny
from tests.model import paper


def two_turns(seed=0, frames=6):
    return tiny.chat(tiny.clip(seed, frames), "What is it?", "A cat.", "And then, when?", "At 3.")


def gradients(model, loss):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))


def assert_equals_the_paper(model, processor, conversation):
    inputs = tiny.training_batch(processor, conversation)
    exact = copy.deepcopy(model).double()
    true_logits, true_loss = paper.logits_and_loss(exact, inputs)
    output = model(**inputs, logits_to_keep=0)
    torch.testing.assert_close(output.logits[0].double(), true_logits, atol=2e-4, rtol=0)
    # Without `logits_to_keep`, the last layer skips its video rows: the path that training takes.
    loss = model(**inputs).loss
    torch.testing.assert_close(loss.double(), true_loss, atol=2e-5, rtol=0)
    ours, true = gradients(model, loss), gradients(exact, true_loss)
    for name, gradient in true.items():
        error, size = (ours[name] - gradient).abs().max(), gradient.abs().max()
        assert error <= 2e-4 * size + 1e-6, f"{name}: error {error:.2g} in a gradient of {size:.2g}"


def generate(model, inputs, tokens=8, **options):
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return model.generate(**inputs, **lengths, output_logits=True, return_dict_in_generate=True, **options)


def assert_same_generation(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=2e-4, rtol=0)


def assert_cache_changes_nothing(model, processor, seed):
    inputs = processor(["What happens?", "When does the dog leave?"], [tiny.clip(seed), tiny.clip(seed + 1, 3)])
    assert_same_generation(generate(model, inputs), generate(model, inputs, use_cache=False))


@torch.no_grad()
def assert_answers_do_not_vote(model, processor):
    """Returns the keyframes of each layer."""
    video, seen = tiny.clip(), []
    for answer in ("A.", "The very last frame, at 5.0s, and no other one."):
        inputs = tiny.training_batch(processor, tiny.chat(video, "What is it?", answer))
        logits = model(**inputs, logits_to_keep=0, evidence=(evidence := Evidence())).logits
        keyframes = {layer: turns[0].tolist() for layer, turns in evidence.keyframes.items()}
        seen.append((keyframes, logits[inputs["voter_mask"].bool()]))
    assert seen[0][0] == seen[1][0]
    torch.testing.assert_close(seen[0][1], seen[1][1], atol=1e-4, rtol=0)
    return seen[0][0]
