"""`divid bench` and `divid doctor`: how fast the kernels are on this machine, and whether they are right."""

from typing import Annotated

import typer

from divid.cli.options import AsJson, Device
from divid.storage.files import to_json


def bench(
    heads: Annotated[int, typer.Option(help="Query heads.")] = 12,
    kv_heads: Annotated[int, typer.Option(help="Heads of K and V.")] = 2,
    head_dim: Annotated[int, typer.Option(help="The size of a head.")] = 128,
    frames: Annotated[int, typer.Option(help="Frames of the video.")] = 128,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16; by default the device's.")] = None,
    device: Device = None,
    only: Annotated[str | None, typer.Option(help="kernels, model or, on a CPU, rates; by default all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time the kernels and the model beside their rivals on this machine, with random weights."""
    from divid.bench.command import measure
    from divid.bench.setting import Setting
    from divid.tables import markdown

    setting = Setting.of(device, dtype, heads=heads, kv_heads=kv_heads, head_dim=head_dim, frames=frames)
    tables = measure(setting, only)
    if not as_json:
        print(", ".join(f"{name}: {value}" for name, value in setting.describe().items()), flush=True)
    for name, caption, rows in tables:
        if as_json:
            for row in rows:
                print(to_json({"table": name, **row, "setting": setting.describe()}), flush=True)
        else:
            print(f"\n{caption}\n\n{markdown(list(rows))}", flush=True)


def doctor(as_json: AsJson = False) -> None:
    """Check each back end against float64 on this machine, and print what a bug report needs."""
    from divid.doctor import describe, examine

    report = examine()
    print(to_json(report) if as_json else describe(report))
    raise typer.Exit(0 if report["ok"] else 1)
