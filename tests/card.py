"""Runs code as if on a CUDA card. Tensors stay on the CPU, and those that would be on the card say that they are.

It fails where a card would, on an operator that mixes devices. It counts the times that the host would wait for the
card, and refuses any use of the network. It says nothing of the CUDA kernels: the CPU's run in their place.
"""

import socket

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from divid.ops import backends

CARD = torch.device("cuda", 0)
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero"}
_MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_card", False)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _placed(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_card = True
    return result


class Card(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.syncs = 0
        cuda = {"is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0}
        cuda |= {"get_device_capability": lambda *_: (8, 0), "current_stream": lambda *_: None}
        cuda |= {"mem_get_info": lambda *_: (2**36, 2**36), "is_current_stream_capturing": lambda: False}
        for name, answer in cuda.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(backends, "misfit", lambda *_: None)
        monkeypatch.setattr(backends, "_resolve", backends._resolve.__wrapped__)
        monkeypatch.setattr(backends, "_has_fused_kernels", backends._has_fused_kernels.__wrapped__)
        monkeypatch.setattr(torch._C._nn, "_parse_to", _parse_to)
        monkeypatch.setattr(torch.UntypedStorage, "__getitem__", _part_of_storage)
        monkeypatch.setattr(socket, "getaddrinfo", _no_network)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        given = _tensors((args, kwargs))
        there = any(map(on_card, given))
        if name == "__get__":
            answers = {"device": CARD, "is_cuda": True, "is_cpu": False} if there else {}
            asked = getattr(function.__self__, "__name__", "")
            return answers[asked] if asked in answers else function(*args)
        if name in ("to", "cpu"):
            return self._moved(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        if name == "numpy" and there:
            raise TypeError("a tensor on the card cannot become a NumPy array")
        self.syncs += there and name in _READS
        if name in ("__getitem__", "__setitem__"):  # Indices may come from the host.
            if there and not on_card(args[0]):
                raise RuntimeError("a tensor on the host is indexed or filled from the card")
        elif there and name not in _MAY_MIX and any(x.ndim and not on_card(x) for x in given):
            raise RuntimeError(f"{name} got tensors on the card and on the host")
        if name == "_scaled_dot_product_flash_attention":
            return _placed([torch.nn.functional.scaled_dot_product_attention(*args, **kwargs, enable_gqa=True)])
        if (device := kwargs.get("device")) is not None:
            there = torch.device(device).type == "cuda"
            kwargs["device"] = "cpu" if there else device
        result = function(*args, **kwargs)
        return _placed(result) if there and name not in _MAY_MIX else result

    def _moved(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = CARD if on_card(args[0]) else "cpu", args[0].dtype, *args[1:]
        device, dtype, *_ = _parse_to(*args, **kwargs)
        if tensor.is_meta or (device is not None and device.type == "meta"):
            return tensor.to(device, dtype)
        there = on_card(tensor) if device is None else device.type == "cuda"
        self.syncs += on_card(tensor) and not there
        moved = tensor.to(dtype=dtype, copy=copy or there != on_card(tensor))
        return _placed(moved) if there else moved


def _parse_to(*args, memory_format=None, **kwargs):
    """PyTorch's own would start CUDA."""
    values = [*args, *kwargs.values()]
    device = next((torch.device(x) for x in values if isinstance(x, str | torch.device)), None)
    return device, next((x for x in values if isinstance(x, torch.dtype)), None), False, memory_format


def _part_of_storage(storage, index):
    part = torch._C.StorageBase.__getitem__(storage, index)
    if isinstance(index, slice):
        part.on_card = getattr(storage, "on_card", False)
    return part


def _no_network(host, *args, **kwargs):
    raise AssertionError(f"a request to {host}")
