"""Calls into the extension. Tensors become the structs of csrc/params.h, written as tuples in field order."""

import functools
from collections.abc import Sequence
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
        copies: list[Tensor] = []
        frame_of_row = frame_of_row.contiguous()
        scores = q.new_empty((bounds[0], bounds[-1]), dtype=torch.float32)
        layout = (table.data_ptr(), *bounds)
        heads = (_heads(q, copies), _heads(k, copies))
        params = (layout, _shape(q, k, scale), *heads, _address(frame_of_row), scores.data_ptr())
        self._run(self.module.frame_scores, params, q.device)
        return scores

    def select_keyframes(
        self, scores: Tensor, features: Tensor, table: Tensor, bounds: Sequence[int], top_k: int, selected: int
    ) -> tuple[Tensor, Tensor]:
        scores = scores.float().contiguous()
        if not (features.is_contiguous() or features[:1].is_contiguous()):
            features = features.contiguous()
        indices = features.new_empty(selected, dtype=torch.int64)
        keyframes = features.new_empty((selected, *features.shape[1:]))
        frame_bytes, stride_bytes = (n * features.itemsize for n in (features.shape[1:].numel(), features.stride(0)))
        source = (_address(scores), _address(features), frame_bytes, stride_bytes)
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
        copies: list[Tensor] = []
        q, branches = tensors[0], 2 if for_backward else 0
        queries, heads, head_dim = q.shape
        device = q.device
        out = torch.empty(queries, heads, head_dim, dtype=q.dtype, device=device)
        branch_out = torch.empty(branches, queries, heads, head_dim, dtype=torch.float32, device=device)
        branch_lse = torch.empty(branches, queries, heads, dtype=torch.float32, device=device)
        saved = (branch_out.data_ptr(), branch_lse.data_ptr()) if for_backward else (0, 0)
        params = (_inputs(tensors, table, bounds, scale, copies), out.data_ptr(), *saved)
        self._run(self.module.dual_attention, params, device)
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
        copies: list[Tensor] = []
        grads = [x.new_empty(x.shape) for x in tensors[:5]]
        grads.append(out_grad.new_empty(tensors[5].shape, dtype=torch.float32))
        branch_out, branch_lse = branch_out.contiguous(), branch_lse.contiguous()  # An offloading hook may restride.
        pointers = [x.data_ptr() for x in (branch_out, branch_lse, *grads)]
        params = (_inputs(tensors, table, bounds, scale, copies), _heads(out_grad, copies), *pointers)
        self._run(self.module.dual_attention_backward, params, out_grad.device)
        return grads

    def _run(self, kernel: Any, params: tuple[Any, ...], device: torch.device) -> None:
        if device.type == "cpu":
            workers, stream = self.workers or torch.get_num_threads(), 0
        elif device.index == torch.cuda.current_device():
            workers, stream = self.workers or _multiprocessors(device), torch.cuda.current_stream(device).cuda_stream
        else:
            with torch.cuda.device(device):
                return self._run(kernel, params, device)
        workspace = torch.empty(kernel.workspace_bytes(params, workers), dtype=torch.uint8, device=device)
        kernel.run(params, (workspace.data_ptr(), stream, workers))


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _address(x: Tensor) -> int:
    if not x.untyped_storage().nbytes() and x.numel():
        raise ValueError(f"a tensor of shape {list(x.shape)} has no memory: its storage was freed, as sharding does")
    return x.data_ptr()


def _heads(x: Tensor, copies: list[Tensor]) -> tuple[int, ...]:
    """`x` in place if the kernels can read it there, or else a copy, which `copies` keeps alive."""
    address, (row_stride, head_stride, element_stride) = _address(x), x.stride()
    if element_stride == 1 and (address | (row_stride | head_stride) * x.itemsize) % 16 == 0:
        return address, x.shape[0], row_stride, head_stride
    copies.append(x.new_empty(x.shape).copy_(x))
    return copies[-1].data_ptr(), x.shape[0], *copies[-1].stride()[:2]


def _shape(q: Tensor, k: Tensor, scale: float) -> tuple[float, ...]:
    _, heads, head_dim = q.shape
    return _DTYPES[q.dtype], heads, k.shape[1], head_dim, scale


def _inputs(
    tensors: Sequence[Tensor], table: Tensor, bounds: Sequence[int], scale: float, copies: list[Tensor]
) -> tuple[Any, ...]:
    heads = [_heads(x, copies) for x in tensors[:5]]
    copies.append(tensors[5].float().contiguous())
    return (table.data_ptr(), *bounds), _shape(tensors[0], tensors[1], scale), *heads, _address(copies[-1])
