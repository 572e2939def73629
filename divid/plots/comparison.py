"""A comparison of methods: how well each answers, against how long it takes."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from divid.plots.figure import PREDICTED, SPATIAL, TEMPORAL, TRUE, figure
from divid.storage.files import StrPath

_COLOURS = {
    "Source": "black",
    "Source on fewer frames": "#b7791f",
    "Full": "grey",
    "Divid": TEMPORAL,
    "Slow-Fast": SPATIAL,
    "AKS": TRUE,
    "ToMe": "#805ad5",
    "AIM": PREDICTED,
}


def draw_comparison(rows: Sequence[Mapping[str, Any]], path: StrPath) -> None:
    """One point a row in each of two panels. A row's figures are [value, low, high]; a method keeps its colour."""
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    titles = {
        "right": f"Right answers, of {rows[0]['questions']:,}",
        "same_token": f"The source's next token, in {rows[0]['plain_questions']:,} answers",
    }
    columns = max(min(110 // max(len(row["method"]) for row in rows), 4), 1)
    with figure(path, 9, 3.8 + 0.2 * -(-len(rows) // columns)) as whole:
        for axes, (name, title) in zip(whole.subplots(1, 2), titles.items(), strict=True):
            markers = {family: cycle("os^DvP*X") for family in _COLOURS}
            for row in rows:
                (x, *wide), (y, *high), family = row["wait_s"], row[name], row["method"].partition(",")[0]
                axes.plot(wide, [y, y], [x, x], high, color=_COLOURS[family], linewidth=1, alpha=0.45)
                axes.plot(x, y, next(markers[family]), color=_COLOURS[family], label=row["method"], zorder=3)
            axes.set(xscale="log", xlabel="end-to-end latency (s)", ylabel="%", title=title)
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
            axes.grid(alpha=0.2)
        whole.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False)
