import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from divid.lgmr import LGMR, Grounder, LGMRConfig
from divid.lgmr.blocks import Attention, Sequences
from divid.lgmr.features import collate, join_streams
from divid.lgmr.modeling import attention_loss, localization_loss
from tests.lgmr.small import build, example

MODEL = build()
SHAPES = st.tuples(st.integers(1, 23), st.lists(st.integers(1, 6), min_size=1, max_size=4))


def test_defaults_are_the_supplements():
    with torch.device("meta"):
        model = LGMR(LGMRConfig())
    assert model.encoder.projection.weight.shape == (512, 3840)
    assert model.extractor.projection.weight.shape == (512, 768)
    assert model.extractor.queries.weight.shape == (10, 512)
    assert (model.layers[0].ffn.up_proj.out_features, model.layers[0].to_video.heads) == (2048, 8)
    assert (model.config.localization_weight, model.config.attention_weight) == (1.0, 0.2)


def test_streams_are_pooled_to_the_first_ones_length():
    first, longer, shorter = torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0], [3.0], [5.0], [9.0]]), torch.ones(1, 2)
    assert join_streams([first, longer, shorter]).tolist() == [[1, 2, 1, 1], [2, 7, 1, 1]]


def test_attention_is_pytorchs_with_positions_on_queries_and_keys_only():
    ours = MODEL.layers[0].to_video
    theirs = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.q_proj.weight, ours.k_proj.weight, ours.v_proj.weight])
    theirs.in_proj_bias.data = torch.cat([ours.q_proj.bias, torch.zeros(16), ours.v_proj.bias])
    theirs.out_proj.load_state_dict(ours.o_proj.state_dict())
    (x, x_at), (y, y_at), mask = torch.randn(2, 2, 3, 16), torch.randn(2, 2, 7, 16), torch.rand(2, 7) > 0.3
    mask[:, 0] = True
    mixed, weights = theirs(ours.norm(x) + x_at, y + y_at, y, key_padding_mask=~mask)
    states, log_weights = ours(Sequences(x, x_at), Sequences(y, y_at, mask), reported=2)
    torch.testing.assert_close(states, x + mixed)
    torch.testing.assert_close(log_weights.exp(), weights[:, :2])
    normed = ours.norm(x)
    torch.testing.assert_close(
        Attention.forward(ours, Sequences(x, x_at)), x + theirs(normed + x_at, normed + x_at, normed)[0]
    )


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(SHAPES, min_size=2, max_size=3))
def test_padding_and_batching_change_no_result(shapes):
    examples = [example(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    batch = collate(examples)
    batch["video"][~batch["video_mask"]] = math.nan
    batch["text"][~batch["text_mask"]] = math.nan
    batch["labels"][~batch["text_mask"].any(-1)] = math.nan
    together, apart = MODEL(**batch), [MODEL(**collate([one])) for one in examples]
    for index, alone in enumerate(apart):
        for name in ("spans", "video_attention", "token_attention"):
            expected = alone[name][0]
            torch.testing.assert_close(together[name][index][tuple(map(slice, expected.shape))], expected)
    mean = sum(alone.loss for alone in apart) / len(apart)
    torch.testing.assert_close(together.loss, mean)
    gradients = [torch.autograd.grad(loss, list(MODEL.parameters())) for loss in (together.loss, mean)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("bias", [(0, 0), (-99, -99), (99, -99), (99, 99), (0, -200)])
def test_spans_lie_inside_the_video_with_start_before_end(anchored, bias):
    model = build(anchored=anchored, noise=5)
    model.predictor.out.bias.data = torch.tensor(bias, dtype=torch.float32)
    for steps, duration in [(1, 0.04), (40, 7201.3)]:
        one = example(steps, [1, 4])
        found = Grounder(model).ground_features(one.video.split([6, 4], 1), [t.features for t in one.texts], duration)
        assert all(0 <= start < end <= duration for start, end in found.spans)


def test_an_untrained_predictor_gives_the_span_that_even_attention_covers():
    predictor, weights = build(noise=0).predictor, torch.zeros(1, 1, 100)
    weights[..., 20:60] = 1 / 40
    span = predictor(torch.randn(1, 1, 16), weights.log(), (torch.arange(100)[None] + 0.5) / 100)
    torch.testing.assert_close(span, torch.tensor([[[0.2, 0.6]]]))


def test_local_attention_sees_one_window_and_global_attention_all():
    layer, steps, mask = MODEL.encoder.layers[0], torch.randn(1, 4, 5, 16), torch.ones(1, 4, 5, dtype=torch.bool)
    changed = steps.clone()
    changed[0, 1, 2] = torch.randn(16)

    def moved(part):
        return (part(steps, mask) != part(changed, mask)).any(-1)[0]

    assert moved(layer.within).tolist() == [[window == 1] * 5 for window in range(4)]
    assert moved(layer.across).all()


def test_local_attentions_work_is_linear_in_the_length():
    def flops(windows):
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as count,
        ):
            MODEL.encoder.layers[0].within(torch.randn(1, windows, 5, 16), torch.ones(1, windows, 5, dtype=torch.bool))
        return count.get_total_flops()

    assert flops(80) == 8 * flops(10) > 0


def test_a_paragraphs_span_depends_on_the_others_and_on_its_place():
    batch = collate([example(20, [3, 3, 3])])
    spans, other_text = MODEL(**batch).spans, batch["text"].clone()
    other_text[0, 2] *= -1
    assert not torch.allclose(MODEL(**batch | {"text": other_text}).spans[0, 0], spans[0, 0])
    assert not torch.allclose(MODEL(**batch | {"text": batch["text"].flip(1)}).spans.flip(1), spans)


@pytest.mark.parametrize(
    ("predicted", "true", "loss"),
    [
        ([0.2, 0.6], [[0.2, 0.6]], 0),
        ([0.2, 0.6], [[0.4, 0.8]], 0.4 + 1 - 1 / 3),
        ([0.0, 0.1], [[0.4, 0.5]], 0.8 + 1 + 0.3 / 0.5),
        ([0.0, 0.1], [[0.4, 0.5], [0.0, 0.2]], 0.1 + 1 - 0.5),
    ],
)
def test_localization_loss_is_l1_plus_giou(predicted, true, loss):
    assert localization_loss(torch.tensor(predicted), torch.tensor(true)).item() == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(
    ("true", "mass"),
    [([[0.25, 0.75]], 0.5), ([[0.125, 0.5]], 0.25), ([[0.8, 0.81]], 0.4), ([[0, 0.25], [0.75, 1]], 0.5), ([[0, 1]], 1)],
)
def test_attention_loss_is_minus_the_log_of_the_mass_inside(true, mass):
    weights = torch.tensor([[[0.1, 0.2, 0.3, 0.4, 1e-30]]])
    loss = attention_loss(weights.log(), torch.tensor([[true]], dtype=torch.float32), torch.tensor([4]))
    assert loss.item() == pytest.approx(-math.log(mass), abs=1e-5)


def test_every_layer_is_in_the_loss_and_the_last_one_answers():
    model, batch, calls = build(localization_weight=0.5, attention_weight=3), collate([example(20, [3, 2])]), []
    model.predictor.register_forward_hook(lambda module, inputs, spans: calls.append((spans, inputs[1])))
    output = model(**batch)
    where = sum(localization_loss(spans, batch["labels"]).mean() for spans, _ in calls)
    looked = sum(attention_loss(weights, batch["labels"], torch.tensor([20])).mean() for _, weights in calls)
    assert len(calls) == 3
    torch.testing.assert_close(output.loss, 0.5 * where + 3 * looked)
    torch.testing.assert_close(output.spans, calls[-1][0].clamp(0, 1))


def test_bfloat16_autocast_keeps_spans_in_float32_and_gradients_finite():
    model, batch = build(), collate([example(23, [3, 2]), example(2, [1])])
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**batch)
    output.loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    torch.testing.assert_close(output.spans[0], model(**batch).spans[0], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 7}, "multiple of heads"),
        ({"window": 0}, "window is 0"),
        ({"video_widths": []}, "one width a stream"),
        ({"attention_weight": -1}, "attention_weight is -1"),
        ({"steps_per_second": 0}, "steps_per_second is 0"),
        ({"format_version": 2}, "needs a newer Divid"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        LGMRConfig(**change)
