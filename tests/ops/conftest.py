from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    """A back end, and tensors that it takes."""

    backend: str
    device: str
    dtype: torch.dtype

    @property
    def head_dims(self):
        return (64, 128) if self.backend == "cuda" else (16, 32, 48, 64, 128)

    def place(self, case):
        return case.to(self.device, self.dtype)


def _params(*targets):
    return [
        pytest.param(t, id=f"{t.backend}-{t.device}-{str(t.dtype)[6:]}", marks=[pytest.mark.gpu] * (t.device == "cuda"))
        for t in targets
    ]


_NATIVE = [Target("cpu", "cpu", torch.float32), Target("cuda", "cuda", torch.bfloat16)]
_REFERENCE = [Target("torch", "cpu", torch.float32), Target("torch", "cuda", torch.float32)]
_OTHER_DTYPES = [
    Target("cpu", "cpu", torch.bfloat16),
    Target("cuda", "cuda", torch.float16),
    Target("torch", "cpu", torch.float16),
    Target("torch", "cpu", torch.float64),
]


@pytest.fixture(params=_params(*_NATIVE))
def native(request):
    """Each native back end."""
    return request.param


@pytest.fixture(params=_params(*_NATIVE, *_REFERENCE))
def target(request):
    """Each back end."""
    return request.param


@pytest.fixture(params=_params(*_NATIVE, *_REFERENCE, *_OTHER_DTYPES))
def any_target(request):
    """Each back end, in several dtypes."""
    return request.param


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("DIVID_BACKEND", raising=False)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
