"""The native kernels as PyTorch operators: for each a schema, a kernel, a fake and, where it has one, a backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._backends import kernels

_LIBRARY = torch.library.Library("divid", "DEF")
_LAYOUT = "Tensor table, SymInt[] bounds"
_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor key_k, Tensor key_v, Tensor router_logits"


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    # torch.library.custom_op would do the same, at several times the cost of a call.
    _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    torch.library.register_fake(f"divid::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.divid, name).default


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError('the native kernels have no second derivative; pass backend="torch"')


def _frame_scores(q: Tensor, *rest: Any) -> Tensor:
    return kernels(q.device.type).frame_scores(q, *rest)


def _frame_scores_fake(
    q: Tensor, k: Tensor, frame_of_row: Tensor, table: Tensor, bounds: Sequence[int], scale: float
) -> Tensor:
    return q.new_empty((bounds[0], bounds[-1]), dtype=torch.float32)


frame_scores = _define(
    "frame_scores",
    f"(Tensor q, Tensor k, Tensor frame_of_row, {_LAYOUT}, float scale) -> Tensor",
    _frame_scores,
    _frame_scores_fake,
)


def _select_keyframes(scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    indices, keyframes = kernels(scores.device.type).select_keyframes(scores, *rest)
    return keyframes, indices  # opcheck cannot differentiate an operator whose first output is an integer.


def _select_keyframes_fake(
    scores: Tensor, features: Tensor, table: Tensor, bounds: Sequence[int], top_k: int, selected: int
) -> tuple[Tensor, Tensor]:
    return features.new_empty((selected, *features.shape[1:])), features.new_empty(selected, dtype=torch.int64)


def _select_keyframes_backward(keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
    return kernels(indices.device.type).select_keyframes_backward(keyframes_grad, indices, frames)


def _select_keyframes_backward_fake(keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
    return keyframes_grad.new_empty((frames, *keyframes_grad.shape[1:]))


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.frames = inputs[1].shape[0]


def _selection_grads(ctx: Any, keyframes_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return None, select_keyframes_backward(keyframes_grad, *ctx.saved_tensors, ctx.frames), None, None, None, None


select_keyframes = _define(
    "select_keyframes",
    f"(Tensor scores, Tensor features, {_LAYOUT}, SymInt top_k, SymInt selected) -> (Tensor, Tensor)",
    _select_keyframes,
    _select_keyframes_fake,
)
select_keyframes_backward = _define(
    "select_keyframes_backward",
    "(Tensor keyframes_grad, Tensor indices, SymInt frames) -> Tensor",
    _select_keyframes_backward,
    _select_keyframes_backward_fake,
)
torch.library.register_autograd(
    "divid::select_keyframes", _selection_grads, setup_context=_save_selection, lib=_LIBRARY
)


def _dual_attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return kernels(args[0].device.type).dual_attention(args[:6], *args[6:])


def _dual_attention_fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    branches = 2 if rest[-1] else 0
    branch_out = q.new_empty((branches, *q.shape), dtype=torch.float32)
    return q.new_empty(q.shape), branch_out, branch_out.new_empty(branch_out.shape[:-1])


def _dual_attention_backward(out_grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(kernels(out_grad.device.type).dual_attention_backward(out_grad, args[:6], *args[6:]))


def _dual_attention_backward_fake(out_grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in args[:5]), args[5].new_empty(args[5].shape, dtype=torch.float32)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, table, ctx.bounds, ctx.scale, for_backward = inputs
    if not for_backward:
        raise RuntimeError("divid::dual_attention needs for_backward=True when a tensor requires a gradient")
    ctx.save_for_backward(*tensors, *output[1:], table)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _attention_grads(ctx: Any, out_grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if out_grad is None:
        return (None,) * 10
    return *dual_attention_backward(out_grad, *ctx.saved_tensors, ctx.bounds, ctx.scale), None, None, None, None


dual_attention = _define(
    "dual_attention",
    f"({_ATTENTION}, {_LAYOUT}, float scale, bool for_backward) -> (Tensor, Tensor, Tensor)",
    _dual_attention,
    _dual_attention_fake,
)
dual_attention_backward = _define(
    "dual_attention_backward",
    f"(Tensor out_grad, {_ATTENTION}, Tensor branch_out, Tensor branch_lse, {_LAYOUT}, float scale)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _dual_attention_backward,
    _dual_attention_backward_fake,
)
torch.library.register_autograd("divid::dual_attention", _attention_grads, setup_context=_save_attention, lib=_LIBRARY)

for _name in ("select_keyframes_backward", "dual_attention_backward"):
    torch.library.register_autograd(f"divid::{_name}", _refuse_second_derivative, lib=_LIBRARY)
