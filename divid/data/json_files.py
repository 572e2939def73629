"""JSON and JSON Lines, with the line on which each row or entry starts."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from divid.data.text_files import MAX_FILE_BYTES, MAX_ROW_CHARACTERS, OnError, check_length, read_pieces, stop
from divid.storage.files import StrPath

MAX_NESTING = 64

Row = dict[str, Any]

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Joining files leaves their byte order marks in the middle.
_MAX_BROKEN_ROWS = 200  # So many in a row mean another format.
_QUICK_ROWS, _QUICK_CHARACTERS = 64, 1 << 16  # Of one call of `whole_lines`, and of one of its lines.
_LONGEST_TOKEN = 64  # Of those that are no text. So near the end of what has been read, a number or word may go on.


def read_rows(path: StrPath, on_error: OnError = stop) -> Iterator[tuple[int, Row]]:
    """Each object of a JSON Lines file or of a JSON array, with the line on which it starts, as a stream.

    A bad row goes to `on_error`, and reading goes on with the next. Broken JSON inside an array always raises.
    """
    json_file, broken, in_array = _JsonFile(path), 0, False
    while (opening := json_file.peek()) or in_array:
        if opening == ("]" if in_array else "["):
            in_array = json_file.take(opening) and not in_array
            continue
        if not in_array and (rows := json_file.whole_lines()):
            broken = 0
            yield from rows
            continue
        line = json_file.line
        try:
            if opening not in "{":  # At the end it is empty, and the decoder tells that the file is cut off.
                found = json_file.peek(40).partition("\n")[0]
                raise _BadValueError(f"{path}:{line}: each row must be a JSON object in braces, not {found!r}")
            row = json_file.value()
        except _BadValueError as error:
            if (broken := broken + 1) > _MAX_BROKEN_ROWS:
                raise ValueError(f"{error}; giving up after {_MAX_BROKEN_ROWS} such rows") from None
            if not json_file.skip_row(in_array):
                raise
            on_error(error)
        else:
            broken = 0
            yield line, row


def read_entries(path: StrPath, *, under: str | None = None) -> Iterator[tuple[int, str, Any]]:
    """The line, key and value of each entry of a file that is one JSON object, or of the object `under` a key."""
    json_file = _JsonFile(path)
    keys = json_file.keys()
    if under is not None:
        for _, key in keys:
            if key == under:
                break
            json_file.value()
        else:
            raise ValueError(f"{path}: has no key {under!r}; is it the right file?")
        keys = json_file.keys()
    for line, key in keys:
        yield line, key, json_file.value()
    if under is None and json_file.peek():
        raise ValueError(f"{path}:{json_file.line}: more follows the JSON object; this file should hold just one")


def read_json(path: StrPath) -> Any:
    """The one JSON value that a file holds."""
    json_file = _JsonFile(path)
    value = json_file.value(limit=MAX_FILE_BYTES)
    if json_file.peek():
        raise ValueError(f"{path}:{json_file.line}: more follows the JSON value; this file should hold just one")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} comes twice; remove one")
    return row


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0) if isinstance(value, dict | list) else 0


class _BadValueError(ValueError):
    """One value is bad. The file itself can be read further."""


class _JsonFile:
    """Steps through the outer levels of a JSON file, to learn each value's line. `json` decodes the values.

    It holds only a stretch of the text, which begins at or before the value that comes next.
    """

    def __init__(self, path: StrPath) -> None:
        self.path, self.line = path, 1
        self._pieces, self._text, self._position, self._column = read_pieces(path), "", 0, 0
        self._strict = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._move_past(0)
        self._is_empty = not self.peek()

    def peek(self, length: int = 1) -> str:
        return self._text[self._position : self._position + length]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move_past(self._position + 1)
        return found

    def value(self, limit: int = MAX_ROW_CHARACTERS, decoder: json.JSONDecoder | None = None) -> Any:
        while True:
            text, start = self._text, self._position
            try:
                value, end = (decoder or self._strict).raw_decode(text, start)
                many_brackets = text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING
                if many_brackets and _depth(value) > MAX_NESTING:
                    raise RecursionError
            except json.JSONDecodeError as error:
                rest = text[error.pos :].strip()
                cut = "\n" not in rest and (len(rest) < _LONGEST_TOKEN or error.msg.startswith("Unterminated"))
                if not (cut and self._read_more(limit)):
                    raise self._bad(self._explain(error, rest if cut else None)) from None
            except RecursionError:
                raise self._bad(f"nested deeper than the limit of {MAX_NESTING} levels") from None
            except ValueError as error:
                raise self._bad(str(error)) from None
            else:
                if len(text) - end > _LONGEST_TOKEN or not self._read_more(limit):
                    break
        if end - start > limit:
            check_length(end - start, f"{self.path}:{self.line}", limit)
        self._move_past(end)
        return value

    def whole_lines(self) -> list[tuple[int, Row]]:
        """The next rows, while each is good and fills one line. This is three times as fast as `value`."""
        from jiter import from_json

        text, start, rows = self._text, self._position, list[tuple[int, Row]]()
        for line in range(self.line, self.line + _QUICK_ROWS):
            end = text.find("\n", start, start + _QUICK_CHARACTERS)
            if end < 0 or text[start] != "{" or text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
                break
            try:
                rows.append((line, from_json(text[start:end].encode(), catch_duplicate_keys=True, cache_mode="keys")))
            except ValueError:
                break
            start = end + 1
        self._move_past(start)
        return rows

    def skip_row(self, in_array: bool) -> bool:
        """Go to the next row, if it can be found: the next item, line, or line that opens an object."""
        if in_array:
            try:
                self.value(decoder=json.JSONDecoder())
            except _BadValueError:
                return False
            return True
        mark = "\n{" if self.peek(2) == "{\n" else "\n"
        while (following := self._text.find(mark, self._position)) < 0 and self._read_more(MAX_ROW_CHARACTERS):
            pass
        self._move_past(len(self._text) if following < 0 else following)
        return True

    def keys(self) -> Iterator[tuple[int, str]]:
        """Each key of the object that starts here. The caller reads its value."""
        if not self.take("{"):
            raise ValueError(f"{self.path}:{self.line}: expected a JSON object in braces; is it the right file?")
        seen = set()
        while not self.take("}"):
            line, key = self.line, self.value()
            if not isinstance(key, str) or not (self.take(":") or not self.peek()):
                raise ValueError(f"{self.path}:{line}: not valid JSON: expected a key in quotes and a colon")
            if key in seen:
                raise ValueError(f"{self.path}:{line}: the key {key!r} comes twice; remove one")
            seen.add(key)
            yield line, key

    def _read_more(self, limit: int) -> bool:
        """Drop what was read and at least double the rest, so that decoding a long value again stays linear."""
        rest, more = self._text[self._position :], ""
        check_length(len(rest) - _LONGEST_TOKEN, f"{self.path}:{self.line}", limit)
        while len(more) <= len(rest) and (piece := next(self._pieces, None)) is not None:
            more += piece
        if more:
            self._column = self._column_of(self._position)
            self._text, self._position = rest + more, 0
        return bool(more)

    def _move_past(self, position: int) -> None:
        while True:
            end = _BETWEEN_ROWS.match(self._text, position).end()  # type: ignore[union-attr]
            self.line += self._text.count("\n", self._position, end)
            self._position = end
            if len(self._text) - end > _LONGEST_TOKEN or not self._read_more(MAX_ROW_CHARACTERS):
                return
            position = 0

    def _column_of(self, position: int) -> int:
        line_end = self._text.rfind("\n", 0, position)
        return self._column + position if line_end < 0 else position - line_end - 1

    def _bad(self, cause: str) -> _BadValueError:
        return _BadValueError(f"{self.path}:{self.line}: {cause}")

    def _explain(self, error: json.JSONDecodeError, last: str | None) -> str:
        """`last` is what follows the error, if that is near the end of the file."""
        if self._is_empty:
            return "the file is empty"
        if last is not None and (error.msg.startswith("Unterminated") or not last.endswith(("}", "]"))):
            return "the file is cut off in the middle of its last row; complete that row or remove it"
        line, column = self.line + self._text.count("\n", self._position, error.pos), self._column_of(error.pos) + 1
        return f"not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {column}"
