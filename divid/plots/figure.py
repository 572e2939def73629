"""What all figures share: their colours, and how they are made and saved."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from divid.extras import require
from divid.storage.files import StrPath, atomic_file, check_not_an_input

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TEMPORAL = "#2b6cb0"
SPATIAL = "#dd6b20"
PREDICTED = "#c53030"
TRUE = "#2f855a"
FAINT = "#dbe7f5"

_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A dollar sign in a question is a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "divid",
}


def check_figure_path(path: StrPath, *inputs: StrPath) -> None:
    """Raise now what saving would raise after the work is done."""
    check_not_an_input(path, inputs)
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"{path}: a plot's name must end in .png or .svg")
    require("matplotlib", extra="plots", purpose="plotting")


@contextmanager
def figure(path: StrPath, width_in: float, height_in: float) -> Iterator["Figure"]:
    """Yield a matplotlib figure with constrained layout, and save it atomically. No window or pyplot state is made."""
    check_figure_path(path)
    import matplotlib
    from matplotlib.figure import Figure

    from divid.plots.fonts import add_fonts

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        drawn = Figure(figsize=(width_in, height_in), layout="constrained")
        yield drawn
        add_fonts(drawn, Path(path))
        with atomic_file(path, media=True) as partial, warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph .* missing from|Matplotlib currently does not support"
            )  # Told once.
            drawn.savefig(partial, dpi=110, metadata={"Date": None} if partial.suffix.lower() == ".svg" else None)
