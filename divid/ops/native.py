"""Calls into the extension. Tensors become the structs of csrc/params.h, written as tuples in field order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass(frozen=True)
class Kernels:
    """One native back end. Its methods take checked tensors and allocate the results.

    Attributes:
        module: What `bind_backend` of csrc/bindings.h made.
        workers: The threads or multiprocessors to plan for; None asks PyTorch.
        alignment: The bytes on which attention needs each row to start.
    """

    module: Any
    workers: int | None = None
    alignment: int = 16

    def frame_scores(
        self, q: Tensor, k: Tensor, frame_of_row: Tensor, table: Tensor, bounds: Sequence[int], scale: float
    ) -> Tensor:
        copies: list[Tensor] = []
        frame_of_row = frame_of_row.contiguous()
        scores = q.new_empty((bounds[0], bounds[-1]), dtype=torch.float32)
        layout = (table.data_ptr(), *bounds)
        heads = (self._heads(q, copies), self._heads(k, copies))
        params = (layout, _shape(q, k, scale), *heads, address(frame_of_row), scores.data_ptr())
        self.run(self.module.frame_scores, params, q)
        return scores

    def select_keyframes(
        self, scores: Tensor, features: Tensor, table: Tensor, bounds: Sequence[int], top_k: int, selected: int
    ) -> tuple[Tensor, Tensor]:
        scores = scores.float().contiguous()
        _, patches, hidden = features.shape
        if features.stride(2) != 1 and hidden > 1:
            features = features.contiguous()
        indices = features.new_empty(selected, dtype=torch.int64)
        keyframes = features.new_empty(selected, patches, hidden)
        (frame_stride, patch_stride, _), size = features.stride(), features.itemsize
        run, run_stride = (patches * hidden,) * 2 if patch_stride == hidden or patches == 1 else (hidden, patch_stride)
        frames = (patches * hidden * size, frame_stride * size, run * size, run_stride * size)
        source = (address(scores), address(features), *frames)
        params = ((table.data_ptr(), *bounds), top_k, *source, selected, indices.data_ptr(), keyframes.data_ptr())
        self.run(self.module.select_keyframes, params, features)
        return indices, keyframes

    def select_keyframes_backward(self, keyframes_grad: Tensor, indices: Tensor, frames: int) -> Tensor:
        grad = keyframes_grad.contiguous()
        features_grad = grad.new_empty((frames, *grad.shape[1:]))
        sizes = (DTYPES[grad.dtype], frames, grad.shape[1:].numel(), len(indices))
        params = (*sizes, indices.data_ptr(), grad.data_ptr(), features_grad.data_ptr())
        self.run(self.module.select_keyframes_backward, params, grad)
        return features_grad

    def dual_attention(
        self, tensors: Sequence[Tensor], table: Tensor, bounds: Sequence[int], scale: float, for_backward: bool
    ) -> tuple[Tensor, ...]:
        """`tensors` are q, k, v, key_k, key_v and router_logits. Returns the output, and what a backward needs."""
        copies: list[Tensor] = []
        q = tensors[0]
        out, saved = like(q), branches(q, 2) if for_backward else ()
        pointers = [x.data_ptr() for x in saved] if saved else (0, 0)
        params = (self._inputs(tensors, table, bounds, scale, copies), out.data_ptr(), *pointers)
        self.run(self.module.dual_attention, params, q)
        return out, *saved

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
        copies: list[Tensor] = []
        grads = [like(x) for x in tensors[:5]]
        grads.append(out_grad.new_empty(tensors[5].shape, dtype=torch.float32))
        branch_out, branch_lse = branch_out.contiguous(), branch_lse.contiguous()  # An offloading hook may restride.
        pointers = [x.data_ptr() for x in (branch_out, branch_lse, *grads)]
        params = (self._inputs(tensors, table, bounds, scale, copies), self._heads(out_grad, copies), *pointers)
        self.run(self.module.dual_attention_backward, params, out_grad)
        return grads

    def run(self, kernel: Any, params: tuple[Any, ...], beside: Tensor) -> None:
        """Start `kernel` on the device of `beside`."""

        def allocate(size: int) -> Tensor:
            return beside.new_empty(size, dtype=torch.uint8)

        index = beside.get_device()
        if index < 0:
            kernel(params, 0, self.workers or torch.get_num_threads(), allocate)
        elif index == torch._C._cuda_getDevice():
            # torch.cuda.current_stream would take longer than all the rest.
            stream = torch._C._cuda_getCurrentRawStream(index)
            kernel(params, stream, self.workers or _multiprocessors(index), allocate)
        else:
            with torch.cuda.device(index):
                self.run(kernel, params, beside)

    def _heads(self, x: Tensor, copies: list[Tensor]) -> tuple[int, ...]:
        """`x` in place if the kernels can read it there, or else a copy, which `copies` keeps alive."""
        start, (row_stride, head_stride, element_stride), (rows, heads, _) = address(x), x.stride(), x.shape
        row_stride, head_stride = row_stride * (rows > 1), head_stride * (heads > 1)
        if element_stride == 1 and (start | (row_stride | head_stride) * x.itemsize) % self.alignment == 0:
            return start, rows, row_stride, head_stride
        copies.append(like(x).copy_(x))
        return copies[-1].data_ptr(), rows, *copies[-1].stride()[:2]

    def _inputs(
        self, tensors: Sequence[Tensor], table: Tensor, bounds: Sequence[int], scale: float, copies: list[Tensor]
    ) -> tuple[Any, ...]:
        heads, router = [self._heads(x, copies) for x in tensors[:5]], tensors[5]
        if router.dtype is torch.float64:
            copies.append(router := router.float())
        logits = (address(router), DTYPES[router.dtype], *router.stride())
        return (table.data_ptr(), *bounds), _shape(tensors[0], tensors[1], scale), *heads, logits


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def like(x: Tensor, *_: object) -> Tensor:
    """A contiguous output."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def branches(q: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Room for the outputs and log-sum-exps of `count` branches."""
    branch_out = q.new_empty((count, *q.shape), dtype=torch.float32)
    return branch_out, branch_out.new_empty(branch_out.shape[:-1])


def address(x: Tensor) -> int:
    """Where the elements of `x` start."""
    start = x.data_ptr()
    if start <= 8 * x.storage_offset() and not x.untyped_storage().nbytes() and x.numel():
        raise ValueError(f"a tensor of shape {list(x.shape)} has no memory: its storage was freed, as sharding does")
    return start


def _shape(q: Tensor, k: Tensor, scale: float) -> tuple[float, ...]:
    _, heads, head_dim = q.shape
    return DTYPES[q.dtype], heads, k.shape[1], head_dim, scale
