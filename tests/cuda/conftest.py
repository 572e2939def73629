import pytest

from divid.ops.backends import EXTENSION
from divid.ops.native import Kernels
from tests.emulator import Emulator


class Emulated:
    device = "cpu"

    def kernels(self, workers=108, **options):
        return Emulator().kernels(workers, **options)


class Real:
    device = "cuda"

    def kernels(self, workers=None, **_):
        return Kernels(EXTENSION.cuda, workers)


@pytest.fixture(params=[pytest.param(Emulated, id="emulator"), pytest.param(Real, id="gpu", marks=pytest.mark.gpu)])
def target(request):
    return request.param()
