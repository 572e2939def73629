"""Calls into the extension. Tensors become the structs of csrc/params.h, written as tuples in field order."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass(frozen=True)
class Kernels:
    """One native back end. Its methods take checked tensors and allocate the results.

    Attributes:
        module: What `bind_backend` of csrc/bindings.h made.
        workers: The threads or multiprocessors to plan for; None asks PyTorch.
    """

    module: Any
    workers: int | None = None

    def frame_scores(
        self, q: Tensor, k: Tensor, frame_of_row: Tensor, table: Tensor, bounds: Sequence[int], scale: float
    ) -> Tensor:
        q, k, frame_of_row = _aligned(q), _aligned(k), frame_of_row.contiguous()
        scores = q.new_empty((bounds[0], bounds[-1]), dtype=torch.float32)
        layout = (table.data_ptr(), *bounds)
        params = (layout, _shape(q, k, scale), _heads(q), _heads(k), frame_of_row.data_ptr(), scores.data_ptr())
        self._run(self.module.frame_scores, params, q.device)
        return scores

    def select_keyframes(
        self, scores: Tensor, features: Tensor, table: Tensor, bounds: Sequence[int], top_k: int, selected: int
    ) -> tuple[Tensor, Tensor]:
        scores = scores.float().contiguous()
        if not features[:1].is_contiguous():
            features = features.contiguous()
        indices = features.new_empty(selected, dtype=torch.int64)
        keyframes = features.new_empty((selected, *features.shape[1:]))
        frame_bytes, stride_bytes = (n * features.itemsize for n in (features.shape[1:].numel(), features.stride(0)))
        source = (scores.data_ptr(), features.data_ptr(), frame_bytes, stride_bytes)
        params = ((table.data_ptr(), *bounds), top_k, *source, selected, indices.data_ptr(), keyframes.data_ptr())
        self._run(self.module.select_keyframes, params, features.device)
        return indices, keyframes

    def select_keyframes_backward(self, keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
        grad = keyframes_grad.contiguous()
        features_grad = grad.new_empty((frames, *grad.shape[1:]))
        sizes = (_DTYPES[grad.dtype], frames, grad.shape[1:].numel(), len(indices))
        params = (*sizes, indices.data_ptr(), grad.data_ptr(), features_grad.data_ptr())
        self._run(self.module.select_keyframes_backward, params, grad.device)
        return features_grad

    def dual_attention(
        self, tensors: Sequence[Tensor], table: Tensor, bounds: Sequence[int], scale: float, for_backward: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`tensors` are q, k, v, key_k, key_v and router_logits. Returns the output and what the backward needs."""
        tensors = _prepared(tensors)
        q, branches = tensors[0], 2 if for_backward else 0
        out = q.new_empty(q.shape)
        branch_out = q.new_empty((branches, *q.shape), dtype=torch.float32)
        branch_lse = q.new_empty((branches, *q.shape[:2]), dtype=torch.float32)
        saved = (branch_out.data_ptr(), branch_lse.data_ptr()) if for_backward else (0, 0)
        self._run(
            self.module.dual_attention, (_inputs(tensors, table, bounds, scale), out.data_ptr(), *saved), q.device
        )
        return out, branch_out, branch_lse

    def dual_attention_backward(
        self,
        out_grad: Tensor,
        tensors: Sequence[Tensor],
        branch_out: Tensor,
        branch_lse: Tensor,
        table: Tensor,
        bounds: Sequence[int],
        scale: float,
    ) -> list[Tensor]:
        """The gradient of each of `tensors`; the router's is float32."""
        tensors, out_grad = _prepared(tensors), _aligned(out_grad)
        grads = [x.new_empty(x.shape) for x in tensors]
        pointers = (x.data_ptr() for x in (branch_out, branch_lse, *grads))
        params = (_inputs(tensors, table, bounds, scale), _heads(out_grad), *pointers)
        self._run(self.module.dual_attention_backward, params, out_grad.device)
        return grads

    def _run(self, kernel: Any, params: tuple[Any, ...], device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        with torch.cuda.device(device) if on_gpu else nullcontext():
            stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
            workers = self.workers or (
                torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else torch.get_num_threads()
            )
            workspace = torch.empty(kernel.workspace_bytes(params, workers), dtype=torch.uint8, device=device)
            kernel.run(params, (workspace.data_ptr(), stream, workers))


def _aligned(x: Tensor) -> Tensor:
    """`x` itself where the kernels can read it in place, else a copy that they can."""
    offsets = (x.data_ptr(), x.stride(0) * x.itemsize, x.stride(1) * x.itemsize)
    if x.stride(2) == 1 and not any(offset % 16 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _prepared(tensors: Sequence[Tensor]) -> list[Tensor]:
    *heads, router_logits = tensors
    return [*map(_aligned, heads), router_logits.float().contiguous()]


def _heads(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), x.shape[0], x.stride(0), x.stride(1)


def _shape(q: Tensor, k: Tensor, scale: float) -> tuple[float, ...]:
    return _DTYPES[q.dtype], q.shape[1], k.shape[1], q.shape[2], scale


def _inputs(tensors: Sequence[Tensor], table: Tensor, bounds: Sequence[int], scale: float) -> tuple[Any, ...]:
    *heads, router_logits = tensors
    shape = _shape(heads[0], heads[1], scale)
    return (table.data_ptr(), *bounds), shape, *map(_heads, heads), router_logits.data_ptr()
