"""`divid bench`."""

from typing import Annotated

from typer import Option

from divid.storage.files import to_json


def bench(
    heads: Annotated[int, Option(help="Query heads.")] = 12,
    kv_heads: Annotated[int, Option(help="Heads of K and V.")] = 2,
    head_dim: Annotated[int, Option(help="The size of a head.")] = 128,
    frames: Annotated[int, Option(help="Frames of the video.")] = 128,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16; by default bfloat16 on a GPU.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N; by default a GPU if there is one.")] = None,
    only: Annotated[str | None, Option(help="kernels or model; by default both.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each row.")] = False,
) -> None:
    """Time the kernels and the model beside their rivals on this machine, with random weights."""
    from divid.bench.command import measure
    from divid.bench.setting import Setting
    from divid.bench.tables import markdown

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
