"""The LLM's products on a CPU. test_cpu_builds.py runs their core on the other instruction sets."""

import pytest
import torch
import torch.nn.functional as F

from divid.ops import float_products, int8_llm
from tests.ops.int8_cases import llm_weight, normal


@pytest.mark.parametrize(("inputs", "outputs"), [(576, 192), (40, 7), (960, 130)])
def test_a_product_is_close_to_float_also_with_outlier_channels(inputs, outputs):
    x, weight, bias, residual = normal(9, inputs), normal(outputs, inputs), normal(outputs), normal(9, outputs)
    x[:, 3] *= 100
    (out,), true = int8_llm.products(x, [llm_weight(weight, bias)], residual), x @ weight.T + bias + residual
    assert ((out - true).norm(dim=1) / true.norm(dim=1)).max() < 0.04


def test_threads_change_no_bit_and_nan_stays_in_its_token(two_threads):
    x, weight = normal(200, 512), llm_weight(normal(640, 512))
    x[5, 7] = torch.nan
    (both,) = int8_llm.products(x, [weight])
    torch.set_num_threads(1)
    torch.testing.assert_close(int8_llm.products(x, [weight])[0], both, atol=0, rtol=0, equal_nan=True)
    assert both.isnan().any(1).nonzero().tolist() == [[5]]


def test_a_routers_logits_are_float_and_do_not_depend_on_the_batch():
    x, weight, bias = normal(33, 100), normal(2, 100), normal(2)
    torch.testing.assert_close(logits := int8_llm.route(x, weight, bias), F.linear(x, weight, bias), atol=1e-4, rtol=0)
    assert torch.equal(int8_llm.route(x[7:8], weight, bias), logits[7:8])


def test_a_wrong_input_is_refused_before_any_native_code_runs():
    weight = llm_weight(normal(8, 16))
    with pytest.raises(ValueError, match="the layer's inputs"):
        int8_llm.products(normal(2, 17), [weight])
    with pytest.raises(TypeError, match="float32"):
        int8_llm.products(normal(2, 16).double(), [weight])


def test_the_float_product_through_onednn_has_pytorchs_result_and_gradients(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(float_products, "_onednn_is_faster", lambda: True)
    given = [x.requires_grad_() for x in (normal(3, 5, 256), normal(300, 256) / 16, normal(300))]
    assert float_products.suits_onednn(*given)
    ours, theirs = (linear(*given) for linear in (float_products.linear, F.linear))
    gradients = [torch.autograd.grad(out, given, normal(3, 5, 300)) for out in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-4, rtol=1e-4)
