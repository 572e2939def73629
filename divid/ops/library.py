"""The native kernels as PyTorch operators: for each a schema, a kernel, a fake and, where it has one, a backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from divid.ops import flops
from divid.ops.backends import kernels_for
from divid.ops.dispatch import define
from divid.ops.native import branches, like

_LAYOUT = "Tensor table, SymInt[] bounds"
_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor key_k, Tensor key_v, Tensor router_logits"


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError('the native kernels have no second derivative; pass backend="torch"')


def _frame_scores(q: Tensor, *rest: Any) -> Tensor:
    return kernels_for(q).frame_scores(q, *rest)


def _frame_scores_fake(
    q: Tensor, k: Tensor, frame_of_row: Tensor, table: Tensor, bounds: Sequence[int], scale: float
) -> Tensor:
    return q.new_empty((bounds[0], bounds[-1]), dtype=torch.float32)


frame_scores = define(
    "frame_scores",
    f"(Tensor q, Tensor k, Tensor frame_of_row, {_LAYOUT}, float scale) -> Tensor",
    _frame_scores,
    _frame_scores_fake,
    flops=flops.frame_scores,
)


def _select_keyframes(scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    indices, keyframes = kernels_for(scores).select_keyframes(scores, *rest)
    return keyframes, indices  # opcheck cannot differentiate an operator whose first output is an integer.


def _select_keyframes_fake(
    scores: Tensor, features: Tensor, table: Tensor, bounds: Sequence[int], top_k: int, selected: int
) -> tuple[Tensor, Tensor]:
    return features.new_empty((selected, *features.shape[1:])), features.new_empty(selected, dtype=torch.int64)


def _select_keyframes_backward(keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
    return kernels_for(indices).select_keyframes_backward(keyframes_grad, indices, frames)


def _select_keyframes_backward_fake(keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
    return keyframes_grad.new_empty((frames, *keyframes_grad.shape[1:]))


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.frames = inputs[1].shape[0]


def _selection_grads(ctx: Any, keyframes_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return None, select_keyframes_backward(keyframes_grad, *ctx.saved_tensors, ctx.frames), None, None, None, None


select_keyframes = define(
    "select_keyframes",
    f"(Tensor scores, Tensor features, {_LAYOUT}, SymInt top_k, SymInt selected) -> (Tensor, Tensor)",
    _select_keyframes,
    _select_keyframes_fake,
    backward=_selection_grads,
    save=_save_selection,
)
select_keyframes_backward = define(
    "select_keyframes_backward",
    "(Tensor keyframes_grad, Tensor indices, SymInt frames) -> Tensor",
    _select_keyframes_backward,
    _select_keyframes_backward_fake,
    backward=_refuse_second_derivative,
)


def _attend(*args: Any) -> tuple[Tensor, ...]:
    return kernels_for(args[0]).dual_attention(args[:6], *args[6:])


def _dual_attention(*args: Any) -> tuple[Tensor, ...]:
    """A schema has a fixed number of results, so with no backward pass to come two of them are empty."""
    return _attend(*args) if args[-1] else (*_attend(*args), *branches(args[0], 0))


def _dual_attention_fake(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return like(q), *branches(q, 2 if rest[-1] else 0)


def _dual_attention_backward(out_grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(kernels_for(out_grad).dual_attention_backward(out_grad, args[:6], *args[6:]))


def _dual_attention_backward_fake(out_grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *map(like, args[:5]), args[5].new_empty(args[5].shape, dtype=torch.float32)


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


dual_attention = define(
    "dual_attention",
    f"({_ATTENTION}, {_LAYOUT}, float scale, bool for_backward) -> (Tensor, Tensor, Tensor)",
    _dual_attention,
    _dual_attention_fake,
    backward=_attention_grads,
    save=_save_attention,
    flops=flops.dual_attention,
    direct=_attend,
)
dual_attention_backward = define(
    "dual_attention_backward",
    f"(Tensor out_grad, {_ATTENTION}, Tensor branch_out, Tensor branch_lse, {_LAYOUT}, float scale)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _dual_attention_backward,
    _dual_attention_backward_fake,
    backward=_refuse_second_derivative,
    flops=flops.dual_attention_backward,
)
