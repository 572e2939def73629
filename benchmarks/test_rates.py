"""Prefill and decode rates on a CPU, beside the machine's limits."""

import pytest

from divid.bench.rates import rates


def test_rates(setting, small, report):
    if setting.on_gpu or small:
        pytest.skip("times a model of a fixed size, on a CPU")
    for row in rates(setting):
        report("Prefill and decode", row, dtype="float32 and int8")
