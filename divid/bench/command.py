"""What `divid bench` runs."""

import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from divid.bench.llm import answering
from divid.bench.operators import compare, whole_step
from divid.bench.rates import rates
from divid.bench.setting import Setting
from divid.bench.shapes import PATCHES, videos_of
from divid.progress import progress, track
from divid.tables import Row
from divid.timing import has_its_cores


class Table(NamedTuple):
    name: str
    caption: str
    rows: Iterator[Row]  # measured as they are read


def measure(setting: Setting, only: str | None = None) -> list[Table]:
    """All tables, or `only` one."""
    needed = 4 * 10 * setting.frames * PATCHES * setting.hidden  # The long shape's frames, in float32.
    if 2 * needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"{setting.frames} frames at a width of {setting.hidden} need over {2 * needed / 1e9:,.0f} GB of memory, "
            f"and this machine has {memory / 1e9:,.0f}; give fewer frames or heads"
        )
    depth = "all of them timed" if setting.on_gpu else "scaled up from the layers that were timed"
    model = f"A Qwen2 of 28 layers, {setting.hidden} wide, from the tower's features on: {depth}."
    tables = [
        Table("kernels", "One layer's operators, beside the fastest composition of library calls.", _kernels(setting)),
        Table("model", model, _model(setting)),
    ]
    if not setting.on_gpu:
        caption = "An LLM of the default model's size on 32 frames, beside what this machine's memory and cores allow."
        tables.append(Table("rates", caption, _rates(setting)))
    if only not in (None, *(table.name for table in tables)):
        raise ValueError(f"only is {only!r}; choose from {', '.join(table.name for table in tables)}")
    if not setting.on_gpu and torch.get_num_threads() > 1 and not has_its_cores():
        warnings.warn("other programs are using the cores, so one thread is timed, by its CPU time", stacklevel=1)
        torch.set_num_threads(1)
    return [table for table in tables if only in (None, table.name)]


def _kernels(setting: Setting) -> Iterator[Row]:
    for shape in track(videos_of(), "Timing the kernels"):
        yield {"shape": shape, **compare(whole_step(shape), shape, setting, seconds=1, rounds=1 + setting.on_gpu)}


def _model(setting: Setting) -> Iterator[Row]:
    with progress("Timing the model"):
        rows = answering(setting, rounds=3 if setting.on_gpu else 1)
    yield from rows


def _rates(setting: Setting) -> Iterator[Row]:
    with progress("Timing prefill and decode"):
        rows = rates(setting)
    yield from rows
