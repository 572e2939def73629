"""What the readers of published files have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divid.data.text_files import OnError, stop
from divid.data.values import to_text
from divid.storage.versions import located

# A line of the published file, and the keys of a sample made from it; with "file", if the reader opens several.
Records = Iterator[tuple[int, dict[str, Any]]]


@contextmanager
def reading(path: Path, line: int, on_error: OnError = stop) -> Iterator[None]:
    """Turn what goes wrong with one record into a ValueError that names its line, and hand that to `on_error`.

    If `on_error` returns, the rest of the block is skipped, so a reader yields a record from inside the block.
    """
    try:
        with located(f"{path}:{line}"):
            try:
                yield
            except (TypeError, AttributeError, IndexError) as error:
                raise ValueError(f"not in this data set's layout ({error}); is it the right file?") from None
    except ValueError as error:
        on_error(error)


def whole(value: object) -> int:
    """A whole number, which is often part of a video's name."""
    text = to_text(value).removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(f"expected a whole number in plain digits, not {value!r:.60}; did a spreadsheet reformat it?")
    return int(text)


def video_name(value: object) -> str:
    """What a reader builds a video's path around. An empty one would still make a path, and a wrong one."""
    if not (name := to_text(value)):
        raise ValueError("the video's name is empty")
    return name
