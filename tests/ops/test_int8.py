"""The int8 tower. test_cpu_builds.py runs its core on the other instruction sets."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from divid.ops.diagnosis import describe_build
from divid.ops.int8 import Linear, misfit
from tests.ops.cases import Calls
from tests.ops.int8_cases import (
    ACTIVATIONS,
    FloatLayer,
    assert_close_to_float,
    check_int8,
    integer_case,
    linear_of,
    normal,
)


def test_the_widest_instruction_set_passes_the_common_check():
    check_int8()


@pytest.mark.parametrize(("rows", "blocks", "outputs"), [(2, 1, 12), (64, 24, 64), (129, 6, 133)])
def test_the_product_is_that_of_integers_even_at_the_edge_of_saturation(rows, blocks, outputs):
    x, weight, product = integer_case(rows, blocks, outputs)
    assert product.max() == 128 * 127 * 32 * 128 * blocks
    assert torch.equal(Linear(linear_of(weight))(x).long(), product)


@pytest.mark.parametrize("power", [1, 9])
def test_no_weights_can_saturate_16_bits(power):
    quads = Linear(linear_of(normal(256, 1024) ** power)).blocks[:, :, 2:]
    weights = quads.unflatten(2, (16, 2))[..., None].view(torch.int8).unflatten(-1, (2, 2)).int()
    for part in (weights.clamp(min=0), -weights.clamp(max=0)):
        assert 126 <= part.sum((3, 6)).max() <= 128


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_activation_and_residual_are_float(activation):
    bias, residual = torch.linspace(-12, 12, 1001).square() * torch.linspace(-1, 1, 1001), normal(3, 1001)
    bias[:2] = torch.tensor([1e30, -1e30])
    result = Linear(linear_of(torch.zeros(1001, 5), bias), activation=activation)(normal(3, 5), residual)
    expected = ACTIVATIONS[activation](bias.double()) + residual
    torch.testing.assert_close(result.double(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_a_few_large_features_cost_less_than_with_plain_blocks_of_8_bits(size):
    x, weight = normal(40, 768) * size, normal(50, 768)
    x[:, ::128] *= 30
    weight[:, 1::128] *= 30

    def rounded(factor):
        blocks = factor.double().unflatten(1, (-1, 128))
        step = blocks.abs().amax(2, keepdim=True) / 127
        return ((blocks / step).round() * step).flatten(1)

    exact = x.double() @ weight.double().T
    assert (Linear(linear_of(weight))(x) - exact).norm() < 0.6 * (rounded(x) @ rounded(weight).T - exact).norm()


def test_the_norm_is_applied_to_rows_far_from_zero():
    layer, x = FloatLayer(100, 60, 1), normal(2, 9, 100) + 300
    expected = layer.fc1(layer.norm2(x))
    assert (Linear(layer.fc1, norm=layer.norm2)(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("activation", ["linear", *ACTIVATIONS])
def test_what_is_not_finite_stays_so_and_stays_in_its_place(bad, activation):
    x, weight = normal(20, 200), normal(30, 200)
    x[3, 150], weight[4, 7], x[5] = bad, bad, 0
    spoilt = ~Linear(linear_of(weight), activation=activation)(x).isfinite()
    assert torch.equal(spoilt, (torch.arange(20) == 3)[:, None] | (torch.arange(30) == 4))


@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "heads", "activation", "joint"),
    [
        (256, 768, 3072, 12, "gelu_pytorch_tanh", False),  # SmolVLM and SigLIP
        (81, 1152, 4304, 16, "gelu_pytorch_tanh", False),  # SigLIP so400m
        (50, 256, 1024, 4, "quick_gelu", False),  # CLIP
        (257, 176, 768, 2, "gelu", True),  # EVA-CLIP's heads
        (1100, 32, 40, 1, "gelu", False),
        (65, 256, 64, 1, "gelu", False),
        (16, 16, 24, 2, "gelu", False),
        (1, 18, 21, 3, "gelu", False),
    ],
)
def test_a_block_follows_its_float_layer(tokens, width, hidden, heads, activation, joint):
    layer, x = FloatLayer(width, hidden, heads, activation, joint), normal(2, tokens, width)
    assert_close_to_float(layer, x, layer.quantized()(x))


@pytest.mark.parametrize("sharpness", [0, 1, 4])
def test_attention_alone_follows_float_whatever_all_keys_share(sharpness):
    layer, x = FloatLayer(128, 8, 2, joint=True), normal(1, 200, 128)
    layer.qkv[0].weight[:128] *= sharpness
    layer.qkv[0].bias[128:256] += 50
    layer.fc2.weight.zero_()
    layer.fc2.bias.zero_()
    layer.out.bias.zero_()
    change = layer(x) - x
    assert (layer.quantized()(x) - x - change).norm() < (0.03 + 0.015 * sharpness) * change.norm()


def test_neither_the_batch_nor_the_threads_change_a_bit(two_threads):
    layer, x = FloatLayer(72, 130, 3), normal(21, 75, 72)
    block, linear = layer.quantized(), Linear(layer.fc1, norm=layer.norm1, activation="gelu")
    frames, rows = block(x), linear(x)
    torch.set_num_threads(1)
    for index in (0, 9, 20):
        assert torch.equal(block(x[index : index + 1])[0], frames[index])
        assert torch.equal(linear(x[index, 50]), rows[index, 50])
    assert torch.equal(block(x.mT.contiguous().mT), frames)
    assert block(x[:0]).shape == (0, 75, 72)
    assert linear(x[:, :0]).shape == (21, 0, 130)


def test_a_block_is_a_snapshot_that_leaves_its_modules_alone():
    layer, x = FloatLayer(16, 24, 2).bfloat16(), normal(1, 4, 16)
    before, block = copy.deepcopy(layer), layer.quantized()
    assert all(map(torch.equal, layer.parameters(), before.parameters()))
    for parameter in layer.parameters():
        parameter.zero_()
    assert torch.equal(block(x), before.float().quantized()(x))


def test_a_block_is_one_operator_that_compiles_and_has_its_flops():
    layer, x = FloatLayer(16, 24, 2), normal(2, 5, 16)
    block = layer.quantized()
    with Calls() as calls:
        block(x)
    assert calls.names == ["divid::int8_block"]
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    with FlopCounterMode(display=False) as ours:
        block(x)
    with FlopCounterMode(display=False) as plain, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        layer(x)
    assert ours.get_total_flops() == plain.get_total_flops()


def test_what_cannot_be_served_is_refused():
    layer, x = FloatLayer(16, 24, 2), normal(2, 5, 16)
    assert "'relu' has no int8 kernel" in misfit("relu")
    assert (misfit("gelu") is None) == (describe_build()["cpu_isa"] != "baseline")
    for changes, message in [
        ({"activation": "relu"}, "'relu' has no int8 kernel"),
        ({"heads": 3}, "3 heads must cut a width of 16"),
        ({"qkv": layer.qkv[:2]}, "have shapes [[32, 16], "),
        ({"fc2": layer.out}, "they must be [[48, 16], [16, 16], [24, 16], [16, 24]]"),
        ({"norm2": nn.LayerNorm(8)}, "a norm's weight has shape [8]"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            layer.quantized(**changes)
    for bad, message in [(x[0], "shape"), (x[..., 1:], "shape"), (x.double(), "float64"), (x.to("meta"), "on meta")]:
        with pytest.raises((TypeError, ValueError), match=f"int8.Block: x .*{message}"):
            layer.quantized()(bad)
    with pytest.raises(RuntimeError, match="has no derivative"):
        layer.quantized()(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="has no derivative"):
        torch.func.jvp(layer.quantized(), (x,), (x,))
