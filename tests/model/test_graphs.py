"""Decoding from captured steps. Without a GPU a recording stands in for the graph.

Like a graph, a recording keeps the very tensors, shapes and numbers that it saw, runs none of the Python again, and
cannot be made of a step that reads a value on the host.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from divid.inference import VideoModel
from divid.model import from_vlm
from divid.model.generation import graphs
from tests import tiny
from tests.model import qwen
from tests.model.promises import generate

pytestmark = pytest.mark.filterwarnings("error:decoding runs without a CUDA graph")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
        assert operator is not torch.ops.aten.lift_fresh.default, "a copy from the host"
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result


def record(run, device):
    run()
    with Recording() as recording:
        result = run()

    def replay():
        fresh = {}
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, old in recording.calls:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs))
                fresh.update(zip(map(id, tree_leaves(old)), tree_leaves(operator(*args, **kwargs)), strict=True))
        return fresh[id(result)]

    return replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "on_gpu", lambda model: True)
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    made, capture = [], record if device == "cpu" else graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: made.append(1) or capture(*args))
    return made


def build(device, **settings):
    model, processor = tiny.build(text={"head_dim": 64}, **settings)
    return model.to(device, torch.float16 if device == "cuda" else None), processor


def assert_replay_equals_eager(model, inputs, tokens=8, **options):
    """Both are fed the same tokens: in half precision, another split of the keys may break a near tie."""
    inputs = inputs.to(model.device)
    eager = generate(model, inputs, tokens, cuda_graph=False, **options)
    length = inputs["input_ids"].shape[1]
    force = {"prefix_allowed_tokens_fn": lambda row, ids: [int(eager.sequences[row, len(ids)])]}
    replayed = generate(model, inputs, tokens, **options, **force)
    assert replayed.sequences.shape[1] == length + tokens
    rough = model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
    torch.testing.assert_close(
        torch.stack(replayed.logits), torch.stack(eager.logits), atol=0.1 if rough else 2e-4, rtol=0
    )


@pytest.mark.parametrize(
    "settings",
    [{}, tiny.LAZY, {"framework": "full"}, {"fusion": "output"}, {"llm": "qwen3", "fusion": "head"}],
    ids=str,
)
def test_one_capture_serves_every_question_and_video(device, captures, settings):
    model, processor = build(device, **settings)
    for seed, question in enumerate(["Who?", "And where does that one go?", "Why?"]):
        assert_replay_equals_eager(model, processor(question, tiny.clip(seed, 6 - 2 * seed)))
    assert len(captures) == 1


def test_a_ragged_batch_replays_as_the_text_outgrows_its_block(device, captures):
    model, processor = build(device)
    inputs = processor(["Who?", "No video here.", "And why?"], [tiny.clip(), None, tiny.clip(1, 1)])
    assert_replay_equals_eager(model, inputs, 80)
    assert len(captures) == 1


@torch.no_grad()
def test_caches_that_take_turns_on_one_graph_and_leave_it_keep_their_rows(device, captures):
    model, processor = build(device)
    pairs = [
        [model(**processor("Who?", tiny.clip(seed)), use_cache=True).past_key_values for _ in "ab"] for seed in (0, 1)
    ]
    close = {"atol": 2e-4 if device == "cpu" else 0.05, "rtol": 0}
    for step, token in enumerate(torch.randint(10, tiny.VOCABULARY, (16, 1, 1), generator=torch.manual_seed(0))):
        pair = pairs[step // 3 % 2]
        pair[0] = copy.deepcopy(pair[0]) if step == 8 else pair[0]
        replayed = model(token, cache=pair[0], cuda_graph=step % 7 != 4).logits
        torch.testing.assert_close(replayed, model(token, cache=pair[1]).logits, **close)
    turn = {"input_ids": torch.tensor([[9, 10, 11]]), "voter_mask": torch.tensor([[0, 1, 1]])}
    for ours, plain in pairs:
        torch.testing.assert_close(model(**turn, cache=ours).logits, model(**turn, cache=plain).logits, **close)
    assert len(captures) == 1


def test_chats_and_beams_go_through_graphs(device, captures):
    video, texts = VideoModel(*build(device)).open(tiny.clip()), []
    for options in ({"cuda_graph": False}, {}):
        chat = video.chat()
        texts.append(
            [
                chat.ask(q, max_new_tokens=4, num_beams=beams, **options).text
                for q, beams in (("Who?", 1), ("Why?", 2), ("So?", 1))
            ]
        )
        assert bool(captures) != bool(options)
    assert texts[0] == texts[1]


def test_under_autocast_a_graph_reads_the_weights_and_not_an_old_cast_of_them(device, captures):
    model, processor = build(device)
    model.float()
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16 if device == "cpu" else torch.float16):
            assert_replay_equals_eager(model, processor("Who?", tiny.clip()))
        with torch.no_grad():
            model.model.layers[0].self_attn.o_proj.weight.neg_()
    assert len(captures) == 1


def test_moved_weights_and_switched_adapters_are_captured_anew(device, captures):
    peft = pytest.importorskip("peft")
    model, processor = build(device)
    inputs = processor("Who?", tiny.clip())
    assert_replay_equals_eager(model, inputs)
    model.lm_head.weight.data = -model.lm_head.weight.data
    assert_replay_equals_eager(model, inputs)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
    assert_replay_equals_eager(model, inputs)
    with tuned.disable_adapter():
        assert_replay_equals_eager(model, inputs)
    assert len(captures) == 4


def test_what_a_graph_would_get_wrong_runs_without_one(device, captures):
    literal, processor = build(device, framework="literal")
    inputs = processor("Who?", tiny.clip()).to(device)
    with pytest.warns(UserWarning, match="without a CUDA graph, because framework 'literal'"):
        asked = generate(literal, inputs, cuda_graph=True)
    assert torch.equal(asked.sequences, generate(literal, inputs).sequences)
    hooked, calls = build(device)[0], []
    hooked.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    generate(hooked, inputs, 8)
    assert (len(calls), len(captures)) == (8, 0)


def test_a_step_that_needs_the_host_runs_without_a_graph(device, captures):
    class Reading(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + x.isnan().any().item()

    model, processor = build(device)
    model.lm_head.__class__ = Reading
    with pytest.warns(UserWarning, match="cannot be captured .*needs the host"):
        assert_replay_equals_eager(model, processor("Who?", tiny.clip()))
    assert not captures


def test_a_graph_cannot_be_asked_of_a_cpu():
    model, processor = tiny.build()
    with pytest.raises(ValueError, match="needs the model on a GPU"):
        generate(model, processor("Who?", tiny.clip()), cuda_graph=True)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_videos_of_any_aspect_on_three_axes_share_a_graph(captures, tmp_path):
    qwen.save("qwen2_5_vl", tmp_path)
    model, processor = from_vlm(tmp_path, **qwen.SMALL)
    for video in (qwen.clip(), qwen.clip(1, 5, (7, 3))):
        assert_replay_equals_eager(model, processor("Who?", video), 3)
    assert len(captures) == 1
