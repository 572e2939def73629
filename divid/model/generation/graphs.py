"""CUDA graphs of the decode step: captured once for a model and a bucket, and replayed for any question and video."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from divid.model.backbones.language import head_dim
from divid.model.context import ForwardContext
from divid.model.generation.decode import DecodePlan
from divid.model.generation.graph_buffers import Bucket, GraphBuffers
from divid.model.kv_cache import DividCache
from divid.model.running import adapters
from divid.ops.diagnosis import backend_for

if TYPE_CHECKING:
    from divid.model.modeling import DividForConditionalGeneration as Model

Step = Callable[[Tensor, ForwardContext], Tensor]

_MOST_GRAPHS = 8
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process.


@dataclass
class _Graph:
    buffers: GraphBuffers
    replay: Callable[[], Tensor]
    holders: object = (
        None  # whose step it ran last: weak references to `DecodePlan`s, and their caches' lengths after it
    )


class _OnDeviceAlone(TorchDispatchMode):
    """Raises at what a capture would fail on. A failure inside a capture is far harder to recover from."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
        moves = (
            operator is torch.ops.aten._to_copy.default
            and (kwargs or {}).get("device", args[0].device) != args[0].device
        )
        if reads or moves or operator is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{operator} needs the host")
        return operator(*args, **(kwargs or {}))


def _warn_of_no_graph(reason: str) -> None:
    warnings.warn(f"decoding runs without a CUDA graph, because {reason}", stacklevel=1)


def obstacle(model: "Model") -> str | None:
    """Why a replay would not do what the model's own step does; None if it would."""
    modules = _modules(model)
    if not on_gpu(model):
        return f"the model is on {model.device}, not on a GPU"
    if any(hasattr(module, "_hf_hook") for module in modules) or getattr(model, "hf_quantizer", None):
        return "the model is quantised, offloaded or spread over devices"
    if not model.method.can_be_captured:
        return f"framework {model.config.framework!r} slices its tokens in Python"
    if any(module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl for module in modules):
        return "a module of the decoder has a hook, or is compiled"
    if any(isinstance(module, nn.Dropout) and module.training and module.p for module in modules):
        return "dropout is on"
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    if backend_for(model.device, dtype, head_dim(model.config.text_config)) == "torch":
        return 'the "torch" back end slices its tokens in Python'
    return None


def on_gpu(model: "Model") -> bool:
    return bool(model.device.type == "cuda")


def capture(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """What replays `run`'s kernels, and gives the tensor that they write."""
    # A capture that fails leaves its own stream current.
    with _capturing, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Warms up the libraries. Writing a step's K and V twice changes nothing.
            run()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Graphs:
    """One model's graphs. The least recently used go first, and all go when the weights move or adapters switch."""

    def __init__(self) -> None:
        self._graphs: dict[object, _Graph] = {}
        self._weights: object = None
        self._failure: str | None = None  # of a capture with these weights
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()  # A copy of the model has other addresses.

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        with self._lock:
            self._graphs.clear()

    @torch.compiler.disable
    def replay(
        self, model: "Model", step: Step, caches: Sequence[DividCache], plans: Sequence[DecodePlan], tokens: Tensor
    ) -> Tensor | None:
        """The step's logits; or, with a warning, None if the step must run as it is written."""
        if all(plan.graph_key is False for plan in plans):
            return None
        with self._lock, torch.no_grad():
            graph, held = self._graphs.get(plans[0].graph_key), [weakref.ref(plan) for plan in plans]
            if graph is not None and graph.holders == (held, [cache.columns for cache in caches]):
                graph.holders = None  # Until this step has succeeded.
                graph.buffers.advance()
            elif (graph := self._load(model, step, caches, plans)) is None:
                for plan in plans:
                    plan.graph_key = False
                return None
            graph.buffers.tokens[: len(tokens)] = tokens
            logits, written = graph.replay()[: len(tokens)].clone(), graph.buffers.written(len(tokens))
            for cache, own in zip(caches, written.split([len(plan.sequences) for plan in plans], 1), strict=True):
                cache.unwritten.append(own)
            graph.holders = held, [cache.columns + 1 for cache in caches]
            return logits

    def _load(
        self, model: "Model", step: Step, caches: Sequence[DividCache], plans: Sequence[DecodePlan]
    ) -> _Graph | None:
        """The bucket's graph, captured if it is new, with the caches in its buffers."""
        kv = caches[0].kv
        assert kv is not None
        if not on_gpu(model):
            raise ValueError(f"cuda_graph=True needs the model on a GPU, not on {model.device}")
        if (weights := _addresses(model)) != self._weights:
            self._graphs, self._weights, self._failure = {}, weights, None
        if reason := obstacle(model) or self._failure:
            _warn_of_no_graph(reason)
            return None
        device, one_token = plans[0].context.plan.positions.device, next(iter(kv.layers.values()))[0][0]
        bucket, layers = Bucket.of(plans), len(model.model.layers)
        autocast: dict[str, Any] = {
            "enabled": torch.is_autocast_enabled(device.type),
            "dtype": torch.get_autocast_dtype(device.type),
        }
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        plans[0].graph_key = key = (bucket, one_token.dtype, stream, *autocast.values())
        if (graph := self._graphs.pop(key, None)) is not None:
            graph.holders = None
            graph.buffers.load(caches, plans)
        else:
            needed = 2 * one_token.nbytes * (len(kv.layers) * bucket.slots + layers * bucket.key_tokens)
            if not self._make_room(needed, device):
                _warn_of_no_graph("the GPU has no room for its copy of the cache")
                return None
            with torch.inference_mode(False):  # They outlive the caller's mode.
                buffers = GraphBuffers(bucket, plans[0], layers)
            buffers.load(caches, plans)
            # Autocast's cached casts of the weights are freed when it ends, so the graph must make its own.
            casting = torch.autocast(device.type, **autocast, cache_enabled=False)
            try:
                with torch.inference_mode(False), torch.no_grad(), casting:
                    with _OnDeviceAlone():
                        step(buffers.tokens, buffers.context)
                    graph = _Graph(buffers, capture(lambda: step(buffers.tokens, buffers.context), device))
            except RuntimeError as error:  # If the step itself is at fault, it fails again without a graph.
                self._failure = f"the step cannot be captured ({str(error).splitlines()[0]})"
                _warn_of_no_graph(self._failure)
                return None
        self._graphs[key] = graph
        return graph

    def _make_room(self, needed: int, device: torch.device) -> bool:
        """Whether new buffers take at most half of the free memory, once old ones have gone if need be."""
        while len(self._graphs) >= _MOST_GRAPHS or 2 * needed > _free_bytes(device):
            if not self._graphs:
                return False
            del self._graphs[next(iter(self._graphs))]
        return True


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _modules(model: "Model") -> list[nn.Module]:
    return [*model.model.modules(), *model.lm_head.modules()]


def _addresses(model: "Model") -> object:
    """All that a graph has built in. New values at the same addresses need no new capture."""
    modules = _modules(model)
    tensors = chain.from_iterable((*module._parameters.values(), *module._buffers.values()) for module in modules)
    merged = [list(vars(module).get("merged_adapters", ())) for module in modules]
    return [(x.data_ptr(), x.dtype) for x in tensors if x is not None], adapters(modules), merged
