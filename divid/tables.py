"""Rows of results, as tables for people."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]  # A column's name carries its unit.


def markdown(rows: Sequence[Row]) -> str:
    """Aligned, so that it also reads well in a terminal."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *(len(line[index]) for line in lines)) for index in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Plain columns: labels on the left, and figures flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
