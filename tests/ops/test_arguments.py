"""Bad input is refused in Python, and the right back end is chosen."""

import re
import warnings
from dataclasses import replace

import pytest
import torch

from divid.ops import Layout, Segment, backends, dual_attention, frame_scores, select_keyframes
from divid.ops.diagnosis import backend_for, check_backend, describe_build
from tests.ops.cases import Turn, Video, build_case, check, run

VIDEO = Video(lead=3, frames=9, stamp_rows=2, frame_rows=8, turns=[Turn(21, 13, 5)])
ARGUMENTS = {
    frame_scores: ("q", "k", "frame_of_row", "layout"),
    select_keyframes: ("scores", "features", "layout", "top_k"),
    dual_attention: ("q", "k", "v", "key_k", "key_v", "router_logits", "layout"),
}
FAULTS = [
    ("layout", lambda x: list(x.segments), TypeError, "layout must be a Layout, not list"),
    ("layout", lambda x: x.to("meta"), ValueError, "is on cpu and layout on meta"),
    ("q", lambda x: x.tolist(), TypeError, "q must be a tensor"),
    ("q", lambda x: x.to_sparse(), TypeError, "q is sparse"),
    ("q", lambda x: x.int(), TypeError, "q is torch.int32"),
    ("q", lambda x: x[1:], ValueError, "q has shape [12, 6, 64]; it must be [13, heads, head_dim]"),
    ("q", lambda x: x[None], ValueError, "q has shape [1, 13, 6, 64]"),
    ("q", lambda x: x[:, :0], ValueError, "q has shape [13, 0, 64]"),
    ("q", lambda x: x[:, :5], ValueError, "k has 2 heads; their number must divide the 5 of q"),
    ("k", lambda x: x[:-1], ValueError, "k has 119 rows; the layout, with its reserve, needs 120"),
    ("k", lambda x: x[..., :32], ValueError, "k has shape [120, 2, 32]"),
    ("k", lambda x: x.bfloat16(), TypeError, "k is torch.bfloat16; it must be torch.float32"),
    ("v", lambda x: x[:-1], ValueError, "v has shape [119, 2, 64]; it must be [120, 2, 64]"),
    ("key_k", lambda x: x[:-1], ValueError, "key_k has 61 rows"),
    ("key_k", lambda x: x[:, :1], ValueError, "key_k has 1 heads"),
    ("key_v", lambda x: x[:-1], ValueError, "key_v has shape [61, 2, 64]"),
    ("router_logits", lambda x: x.T, ValueError, "router_logits has shape [2, 13]; it must be [13, 2]"),
    ("router_logits", lambda x: x.long(), TypeError, "router_logits is torch.int64"),
    ("frame_of_row", lambda x: x.long(), TypeError, "frame_of_row is torch.int64; it must be torch.int32"),
    ("frame_of_row", lambda x: x[:50], ValueError, "frame_of_row has shape [50]; it must be [120]"),
    ("scores", lambda x: x[:, 1:], ValueError, "scores has shape [1, 8]; it must be [1, 9]"),
    ("scores", lambda x: x.long(), TypeError, "scores is torch.int64"),
    ("features", lambda x: x[1:], ValueError, "features has 8 rows"),
    ("features", lambda x: x[:, 0], ValueError, "features has shape [9, 20]"),
    ("top_k", lambda x: -1, ValueError, "top_k is -1"),
    ("top_k", lambda x: 2.0, TypeError, "top_k must be an int, not 2.0"),
]


@pytest.fixture
def case():
    return build_case([VIDEO], gap=2)


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())


@pytest.mark.parametrize(("name", "spoil", "error", "message"), FAULTS, ids=[fault[3] for fault in FAULTS])
def test_a_bad_argument_is_named(case, name, spoil, error, message):
    spoilt = replace(case, **{name: spoil(getattr(case, name))})
    for operator, names in ARGUMENTS.items():
        if name in names:
            with pytest.raises(error, match=f"{operator.__name__}: .*{re.escape(message)}"):
                operator(*(getattr(spoilt, name) for name in names))


@pytest.mark.parametrize("scale", [0, -1.0, float("nan"), float("inf"), 1e39, 1e-50, "1", torch.tensor(1.0)])
def test_a_bad_scale_is_refused(case, scale):
    with pytest.raises((TypeError, ValueError), match="dual_attention: scale"):
        dual_attention(*case.attention_inputs, case.layout, scale=scale)


def test_a_tensor_whose_memory_was_freed_is_refused(case):
    """Sharded training frees a tensor's storage and leaves its shape."""
    case.v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \[120, 2, 64\] has no memory"):
        dual_attention(*case.attention_inputs, case.layout)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": range(0)}, "text is range(0, 0); it needs at least one row"),
        ({"lead": (0, 3)}, "lead must be a range"),
        ({"video": range(0, 8, 2)}, "video is range(0, 8, 2)"),
        ({"keys": range(-1, 3)}, "keys is range(-1, 3)"),
        ({"frames": range(2**31)}, "frames is range(0, 2147483648)"),
        ({"queries": 5}, "queries is 5; it must be from 1 to 4"),
        ({"voters": 3}, "voters is 3; it must be from 0 to 2"),
    ],
)
def test_a_bad_segment_is_refused(fields, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        Segment(**{"text": range(4), "queries": 2, **fields})


def test_a_layout_and_its_copies_advance_together_up_to_the_reserve():
    layout = Layout([Segment(text=range(4), queries=1)], reserve=1)
    copy = layout.to("meta")
    copy.advance()
    assert layout.segments[0].text == range(5)
    with pytest.raises(ValueError, match="all 1 reserved rows are used"):
        layout.advance()
    with pytest.raises(ValueError, match="segments is empty"):
        Layout([])


def test_falling_back_warns_once_with_the_reason():
    case = build_case([VIDEO], head_dim=24)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(case, "torch")
        assert not caught
        check(case, None)
        check(case, None)
    assert ["head_dim 24 has no CPU kernel" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("backend", "dtype", "head_dim", "message"),
    [
        ("cpu", torch.float16, 64, "torch.float16 has no CPU kernel"),
        ("cpu", torch.float32, 272, "head_dim 272 has no CPU kernel"),
        ("cuda", torch.bfloat16, 64, "cannot read tensors on cpu"),
        ("triton", torch.float32, 64, "it must be one of 'cuda', 'cpu', 'torch'"),
    ],
)
def test_a_named_backend_that_does_not_fit_raises(backend, dtype, head_dim, message, monkeypatch):
    case = build_case([VIDEO], dtype, head_dim=head_dim)
    with pytest.raises(ValueError, match=f"backend is '{backend}'.*{message}"):
        run(case, backend)
    monkeypatch.setenv("DIVID_BACKEND", backend)
    with pytest.raises(ValueError, match=f"DIVID_BACKEND is '{backend}'.*{message}"):
        run(case, None)


@pytest.mark.parametrize(
    ("default", "named", "is_native"), [("", None, True), ("torch", None, False), ("torch", "cpu", True)]
)
def test_the_environment_sets_only_the_default(case, default, named, is_native, monkeypatch):
    monkeypatch.setenv("DIVID_BACKEND", default)
    out = dual_attention(case.q.requires_grad_(), *case.attention_inputs[1:], case.layout, backend=named)
    assert ("divid" in out.grad_fn.name()) == is_native
    assert backend_for("cpu", torch.float32, 64) == (default or "cpu")


def test_the_self_check_passes(any_target):
    assert check_backend(*any_target).passed
    assert describe_build()["load_error"] is None


@pytest.mark.parametrize("fault", [1.001, torch.nan])
def test_the_self_check_catches_a_wrong_gradient(fault, monkeypatch):
    right = backends.Kernels.dual_attention_backward
    monkeypatch.setattr(backends.Kernels, "dual_attention_backward", lambda *args: [x * fault for x in right(*args)])
    verdict = check_backend("cpu", "cpu", torch.float32)
    assert not verdict.passed
    assert verdict.errors["out"] < verdict.tolerance < verdict.errors["k_grad"]
