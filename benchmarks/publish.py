"""`python -m benchmarks.publish` makes the manual's tables and chart of performance from benchmarks/results/."""

import json
import math
import re
from pathlib import Path

from divid.plots.figure import FAINT, SPATIAL, TEMPORAL, figure
from divid.storage.files import write_text
from divid.storage.versions import check_version, located
from divid.tables import markdown

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / name for name in ("internals/performance.md", "guides/serving.md", "guides/speech.md")]
CHART = ROOT / "docs/images/performance.svg"
RESULTS = ROOT / "benchmarks/results"
PLACE = re.compile(r"(<!-- table: (.*) -->\n)(?s:.*?)(<!-- end -->)")
PANELS = {  # a table's title: its column of seconds, and that of ratios
    "Latency of a first token": ("total (s)", "against lazy Divid"),
    "The 1.5B LLM alone": ("first token (s)", "against Divid"),
    "A training step of the 1.5B": ("step (s)", "against Divid"),
}


def read_machines(folder=RESULTS):
    """Each machine's tables, by its file's name."""
    machines = {}
    for path in sorted(folder.glob("*.json")):
        with located(str(path)):
            data = json.loads(path.read_text())
            check_version(data["format_version"], 1, "results")
            machines[path.stem] = data["tables"]
    return machines


def filled(page, machines):
    """`page`, with every machine's table between each pair of marks."""

    def fill(place):
        opening, title, closing = place.groups()
        found = {name: tables[title] for name, tables in machines.items() if title in tables}
        if title.startswith("Counted"):  # The same on every machine.
            parts = [markdown(table["rows"]) for table in found.values()][:1]
        else:
            parts = [f"*{caption(name, table)}*\n\n{markdown(table['rows'])}" for name, table in found.items()]
        return opening + "".join(f"\n{part}\n" for part in parts) + "\n" + closing

    return PLACE.sub(fill, page)


def caption(machine, table):
    return "{}: {device}, threads: {threads}, {dtype}, torch {torch}".format(machine, **table["setting"])


def draw(machines, path):
    """A panel for each of those tables that a machine has, three to a row."""
    found = [(title, name) for title in PANELS for name, tables in machines.items() if title in tables]
    with figure(path, 11, 2.6 * (rows := math.ceil(len(found) / 3))) as drawn:
        for place, (title, machine) in enumerate(found, 1):
            draw_panel(drawn.add_subplot(rows, 3, place), title, machines[machine][title]["rows"], machine)


def draw_panel(axes, title, rows, machine):
    (column, ratio), names = PANELS[title], [row["model"] for row in rows]
    seconds = [row[column] for row in rows]
    bars = axes.barh(names, seconds, color=[SPATIAL if name.startswith("Divid") else TEMPORAL for name in names])
    if "tower's layers (s)" in rows[0]:
        axes.barh(names, [row["tower's layers (s)"] for row in rows], color=FAINT)
        axes.text(0.02 * max(seconds), 0, "tower", va="center")
    axes.bar_label(bars, [f"{row[ratio]:.2f}x" for row in rows], padding=3)
    scaled = "tower's layers (s)" in rows[0] or rows[0].get("layers timed", 28) < 28
    depth = f", {rows[0]['layers']} layers" if "layers" in rows[0] else ", scaled to full depth" * scaled
    axes.set(title=title, xlabel=f"seconds on {machine}{depth}", xlim=(0, 1.2 * max(seconds)))
    axes.invert_yaxis()


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, filled(page.read_text(), read_machines()))
    draw(read_machines(), CHART)
