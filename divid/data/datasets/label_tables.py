"""One's own labels as a table: a row for each span, caption or question."""

import re
import string
import warnings
from pathlib import Path
from typing import Any

from divid.data.datasets.records import Records, reading
from divid.data.text_files import OnError, read_csv, read_headers
from divid.data.values import to_seconds
from divid.storage.versions import located

_NAMES = {
    "video": "video file filename file_name path video_path video_file video_name video_id clip",
    "query": "query label text sentence description event action",
    "start": "start begin from",
    "end": "end stop to",
} | {key: key for key in ("caption", "question", "answer", "id", "type")}
_TEXTS = ("query", "caption", "question")
_UNIT = re.compile(r"(?<=.)_?(?:time)?(?:(?:_in)?_(?:s|secs?|seconds))?$")  # "Start time (s)"
_OPTION = re.compile(r"(?:(?:option|choice)_?)?([a-z])")
_DECIMAL_COMMA = re.compile(r"\d+,(?!\d{3}$)\d+")  # With three digits it may part thousands.
_GUARDED = re.compile(r"^'(?=\s*[=+\-@])")  # As `divid search` and spreadsheets keep a text from being a formula.


def label_table(path: Path, on_error: OnError) -> Records:
    """The header says which columns there are. A row's `video` is None if there is no such column."""
    header_line, names, columns = _header(path)
    options = [name for letter in string.ascii_lowercase for name in names if _option_letter(name) == letter]
    options = options if "question" in columns else []
    if [_option_letter(name) for name in options] != list(string.ascii_lowercase[: len(options)]):
        raise ValueError(f"{path}:{header_line}: the options {', '.join(options)} must be lettered from A, each once")
    if unused := [
        name for name in names if name and name not in (*columns.values(), *options, "score", "source", "words")
    ]:
        warnings.warn(f"{path}:{header_line}: these columns are not used: {', '.join(unused)}", stacklevel=1)
    for line, row in read_csv(path, [*columns.values(), *options], on_error):
        with reading(path, line, on_error):
            cells = {key: _GUARDED.sub("", row[name]) for key, name in columns.items()}
            cells |= {key: cells[key].replace("\xa0", " ") for key in _TEXTS if key in cells}  # Or equal texts differ.
            if cells.get("video") == "":
                raise ValueError(f"its {columns['video']} is empty; name the video in every row")
            fields: dict[str, Any] = {key: cell for key, cell in cells.items() if cell and key not in ("start", "end")}
            if cells.get("start") or cells.get("end"):
                fields["spans"] = [tuple(_seconds(cells[key], columns[key]) for key in ("start", "end"))]
            given = [row[name] for name in options]
            while given and not given[-1]:  # A question may have fewer than the others.
                given.pop()
            yield line, fields | ({"options": given} if given else {})


def _header(path: Path) -> tuple[int, list[str], dict[str, str]]:
    """The header's line, its names, and the name of each key's column."""
    seen: list[str] = []
    for line, _, names in read_headers(path):
        found = {key: _columns(key, names) for key in _NAMES}
        columns = {key: own[0] for key, own in found.items() if own}
        has_times = "start" in columns and "end" in columns
        if (has_times and columns.keys() & _TEXTS) or {"question", "answer"} <= columns.keys():
            if several := next((own for own in found.values() if len(own) > 1), None):
                raise ValueError(
                    f"{path}:{line}: {several[0]!r} and {several[1]!r} mean the same; rename or remove one"
                )
            if not has_times and (lone := columns.get("start") or columns.get("end")):
                raise ValueError(f"{path}:{line}: has the column {lone!r}; a span needs both start and end")
            return line, names, columns
        seen = seen if len(seen) > 1 else names
    raise ValueError(
        f"{path}:1: no header names the columns start, end and query (or caption), or question and answer; "
        f"this has {', '.join(seen) or 'none':.200}"
    )


def _columns(key: str, names: list[str]) -> list[str]:
    """The columns that may be `key`'s. One that has the very name wins."""
    words = {name: _UNIT.sub("", _word(name), count=1) if key in ("start", "end") else _word(name) for name in names}
    own = [name for name in names if words[name] == key]
    return own or [name for name in names if words[name] in _NAMES[key].split()]


def _word(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _option_letter(name: str) -> str | None:
    return match[1] if (match := _OPTION.fullmatch(_word(name))) else None


def _seconds(cell: str, column: str) -> float:
    with located(column):
        return to_seconds(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
