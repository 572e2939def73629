"""No host sync, and one trace for every length."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from divid.model.generation.decode import begin_step, end_step, step
from tests import tiny
from tests.model.promises import assert_same_generation, generate, two_turns

ATTENTION = ("divid::frame_scores", "divid::select_keyframes", "divid::dual_attention")


class OwnOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [function.name()] * (function.name() in ATTENTION)
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:.*back end")
def test_forward_never_reads_a_value_from_the_models_device():
    """A meta tensor has no values, so any sync raises."""
    model, processor = tiny.build()
    batch, prompt = tiny.training_batch(processor, two_turns(), two_turns(1, 3)), processor("Who?", tiny.clip())
    for inputs in (batch, prompt):
        inputs["pixel_values"] = inputs["pixel_values"].to("meta")
    model.to("meta")(**batch).loss.backward()
    with torch.no_grad():
        cache = model(**prompt, use_cache=True).past_key_values
        for _ in range(2):
            logits = model(torch.zeros(1, 1, dtype=torch.long, device="meta"), cache=cache).logits
    assert logits.shape == (1, 1, tiny.VOCABULARY)


@pytest.mark.gpu
def test_forward_does_not_synchronise_the_gpu():
    model, processor = tiny.build(text={"head_dim": 64})
    model.to("cuda", torch.bfloat16)
    batch = tiny.training_batch(processor, two_turns(), two_turns(1, 3))
    batch["tower_features"] = model.tower(batch.pop("pixel_values"))
    model(**batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**batch).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@torch.no_grad()
def test_a_layer_calls_three_operators_for_a_prompt_and_one_for_a_token():
    model, processor = tiny.build()
    with OwnOperators() as prompt:
        cache = model(**processor(["Who?", "Why?"], tiny.clip()), use_cache=True).past_key_values
    with OwnOperators() as token:
        model(torch.tensor([[9], [10]]), cache=cache)
    assert (len(prompt.names), len(token.names)) == (3 * 2, 1 * 2)


def record(model, context, tokens):
    return make_fx(lambda ids: step(model, ids, context))(tokens)


@torch.no_grad()
def test_a_recorded_decode_step_replays_as_the_text_grows():
    """Like a CUDA graph, the recording keeps the tensors that it saw and runs none of the Python again."""
    model, processor = tiny.build()
    inputs = processor(["Who?", "And why is that?"], tiny.clip())
    replayed, plain = (model(**inputs, use_cache=True).past_key_values for _ in range(2))
    recording = None
    for tokens in torch.randint(tiny.VOCABULARY, (12, 2)):
        decoding = begin_step(model, replayed)
        recording = recording or record(model, decoding.context, tokens)
        torch.testing.assert_close(recording(tokens), model(tokens[:, None], cache=plain).logits[:, 0])
        end_step(replayed, decoding, tokens)


def test_the_decoder_compiles_whole_once_for_the_prompt_and_once_for_all_tokens():
    torch.compiler.reset()
    model, processor = tiny.build()
    inputs = processor("Who?", tiny.clip())
    eager = generate(model, inputs, 12)
    model.model.compile(fullgraph=True, backend=(counter := CompileCounter()), dynamic=False)
    assert_same_generation(generate(model, inputs, 12), eager)
    assert counter.frame_count == 2


def test_a_compiled_model_trains_like_the_eager_one():
    torch.compiler.reset()
    model, processor = tiny.build()
    batch = tiny.training_batch(processor, two_turns())
    with torch.no_grad():
        batch["tower_features"] = model.tower(batch.pop("pixel_values"))
    weights = [weight for name, weight in model.named_parameters() if not name.startswith("tower")]
    runs = [torch.autograd.grad(m(**batch).loss, weights) for m in (model, torch.compile(model, backend="aot_eager"))]
    torch.testing.assert_close(*runs)
